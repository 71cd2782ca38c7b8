"""States at and past each limit, with the trainer and the stager short of memory."""

import pickle
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.faults.memory_cap import capped, write_sparse_file

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*(lock|torch.distributed)")

KINDS = ("master", "exp_avg", "exp_avg_sq", "step")
WRAPPERS = {
    "dict": lambda inner: {"a": inner},
    "list": lambda inner: [inner],
    "object": lambda inner: types.SimpleNamespace(a=inner),
}


def nested(levels, wrap, leaf):
    for _ in range(levels - 1):
        leaf = wrap(leaf)
    return {"top": leaf}


def assert_refused(directory, state, message):
    with stoker.Checkpointer(directory) as checkpoints:
        with pytest.raises(stoker.InvalidArgument, match=message):
            checkpoints.save(0, state)
        checkpoints.save(1, {"epoch": 1}).wait()
    assert [step.name for step in directory.glob("step-*")] == ["step-1"]


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_state_may_be_a_hundred_levels_deep_and_no_more(capped_stack, tmp_path, wrap):
    with stoker.Checkpointer(tmp_path / "within") as checkpoints:
        checkpoints.save(0, nested(100, wrap, torch.ones(2)))
        checkpoints.restore(nested(100, wrap, leaf := torch.zeros(2)))
    assert leaf.tolist() == [1, 1]
    assert_refused(tmp_path, nested(101, wrap, leaf), r"^top.* nested more than 100 levels")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"k" * 16385: 0}, "starts 'kkk.*16384 bytes or fewer"),
        (lambda: {"w": torch.ones([1] * 65)}, "'w'.*64 dimensions"),
        (lambda: {"w": torch.ones(1).expand(1 << 50)}, "'w'.*1 PiB"),
        (lambda: dict.fromkeys(range(500_000)), "limit of 500000 .* at the state"),
        (lambda: {"all": [torch.ones(1)] * 500_000}, "limit of 500000 .* at all"),
        (lambda: {f"{n:16000}": 0 for n in range(2000)}, "2000 tensors .* limit of 60 MiB"),
        (lambda: {"deep": nested(100_000, WRAPPERS["list"], 0)}, r"deep\.top .*cannot be pickled"),
    ],
    ids=["key", "dimensions", "bytes", "values", "tensors", "names", "pickle"],
)
def test_a_state_past_a_limit_is_refused_and_the_next_is_saved(
    capped_stack, tmp_path, make, message
):
    assert_refused(tmp_path, make(), message)


@pytest.mark.full
def test_a_small_state_that_unfolds_into_a_huge_tree_is_refused(capped_stack, tmp_path):
    state = nested(40, lambda inner: {"a": inner, "b": inner}, torch.ones(1))
    assert_refused(tmp_path, state, "limit of 500000")


def test_plain_data_that_would_unfold_into_a_huge_tree_is_one_pickle(capped_stack, tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, nested(40, lambda inner: {"a": inner, "b": inner}, {}))
        checkpoints.restore(restored := {})
    assert restored["top"]["a"] is restored["top"]["b"]


def test_a_state_beyond_memory_and_disk_is_refused_whatever_the_budget(stack, tmp_path):
    stack.configure('[stager]\nmemory_budget = "500 TiB"\n')
    stack.cli("up")
    with (
        capped(),
        capped(stack.pid("stager")),
        stoker.Checkpointer(tmp_path) as checkpoints,
    ):
        with pytest.raises(stoker.StorageError, match="step-0 was not saved"):
            checkpoints.save(0, {"w": torch.ones(1).expand(1 << 46)})
        checkpoints.save(1, {"epoch": 1}).wait()


def test_names_just_within_their_limit_reach_the_stager(capped_stack, tmp_path):
    state = {f"{n:16000}": n for n in range(1950)}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, state).wait()
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(restored := {})
    assert restored == state


@pytest.mark.full
def test_a_rank_may_have_a_hundred_thousand_tensors_with_long_names(stack, tmp_path):
    def state_over(memory):
        names = (f"model.layers.{n // 999}.mlp.experts.{n % 999}.up.weight" for n in range(25_000))
        parts = iter(memory.unbind())
        return {"optim": {"state": {name: {k: next(parts) for k in KINDS} for name in names}}}

    saved, restored = torch.randn(100_000, 2, 2), torch.zeros(100_000, 2, 2)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, state_over(saved)).wait()
        checkpoints.restore(state_over(restored))
    assert torch.equal(restored, saved)


def test_a_stock_checkpoint_that_is_too_deep_or_too_large_is_refused(capped_stack, tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "step-1")
    file = tmp_path / "step-1/.metadata"
    metadata = pickle.loads(file.read_bytes())
    metadata.planner_data["w"] = ("w",) * 100_000
    file.write_bytes(pickle.dumps(metadata))
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(stoker.Unsupported, match="nested more than 100 levels"):
            checkpoints.restore({})
        write_sparse_file(file, 8 << 30)
        with pytest.raises(stoker.Corrupt, match=r"\.metadata is over the limit of 4096 MiB"):
            checkpoints.restore({})
