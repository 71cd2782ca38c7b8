"""States that are mostly frozen, so that their steps share files."""

import torch
import torch.distributed.checkpoint as dcp

import stoker

MIB = 1 << 20


def random_floats(seed, size):
    return torch.rand(size // 4, generator=torch.Generator().manual_seed(seed))


def tuned_state(step, frozen=2 * MIB, trained=MIB // 16):
    """Two frozen tensors of `frozen` bytes each, around one that differs in every step."""
    return {
        "first": random_floats(1001, frozen),
        "trained": random_floats(step, trained),
        "last": random_floats(1002, frozen),
        "step": step,
    }


def save_tuned(directory, steps, sizes=(), **options):
    with stoker.Checkpointer(directory, **options) as checkpoints:
        checkpoints.restore({})
        for step in steps:
            checkpoints.save(step, tuned_state(step, *sizes)).wait()


def blank_like(state):
    return {key: torch.zeros_like(it) if torch.is_tensor(it) else -1 for key, it in state.items()}


def assert_equal(found, wanted):
    for key, value in wanted.items():
        assert torch.equal(found[key], value) if torch.is_tensor(value) else found[key] == value


def assert_restores(directory, step, wanted):
    """Checks that Stoker reads that state from the step's files."""
    found = blank_like(wanted)
    with stoker.Checkpointer(directory) as checkpoints:
        assert checkpoints.restore(found, step=step) == step
    assert checkpoints.restored_from == "storage"
    assert_equal(found, wanted)


def assert_stock_loads(folder, wanted):
    dcp.load(found := blank_like(wanted), checkpoint_id=folder)
    assert_equal(found, wanted)
