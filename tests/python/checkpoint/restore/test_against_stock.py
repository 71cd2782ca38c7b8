"""Runs that a seed builds resume as they do through `torch.save`. A failure names its recipe."""

import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from support.checkpoint.generated_runs import (
    LAYERS,
    OPTIMIZERS,
    PARALLELISMS,
    SCHEDULERS,
    Recipe,
    Run,
)
from support.checkpoint.jobs import run_job
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import stoker

pytestmark = pytest.mark.filterwarnings("ignore")

# Enough consecutive seeds to meet every optimizer, scheduler and layer.
ONE_OF_EACH = max(map(len, (OPTIMIZERS, SCHEDULERS, LAYERS)))


def stock_save(state):
    saved = {}
    for key, value in state.items():
        if isinstance(value, torch.Generator):
            saved[key] = value.get_state()
        elif hasattr(value, "consolidate_state_dict"):
            for rank in range(dist.get_world_size()):
                value.consolidate_state_dict(to=rank)
                if rank == dist.get_rank():
                    saved[key] = value.state_dict()
        else:
            saved[key] = value.state_dict()
    torch.save(saved, file := io.BytesIO())
    return file.getvalue()


def stock_load(state, data):
    for key, saved in torch.load(io.BytesIO(data), weights_only=False).items():
        value = state[key]
        (value.set_state if isinstance(value, torch.Generator) else value.load_state_dict)(saved)


def agree(outcome):
    """Whether `outcome` holds on every rank."""
    if not dist.is_initialized():
        return outcome
    dist.all_gather_object(outcomes := [None] * dist.get_world_size(), outcome)
    return all(outcomes)


def compare(directory, recipe):
    unbroken = Run(recipe, 1).train()
    assert all(math.isfinite(number) for result in unbroken for number in result), recipe

    with stoker.Checkpointer(directory) as checkpoints:
        run = Run(recipe, 1)
        assert checkpoints.restore(run.state) is None
        assert run.train(lambda state: checkpoints.save(0, state)) == unbroken, recipe
    with stoker.Checkpointer(directory) as checkpoints:
        run = Run(recipe, 2)
        assert checkpoints.restore(run.state) == 0
    resumed = run.train()

    # Stoker may differ from stock only by being exact where stock is not, as with a loader.
    if agree(resumed == unbroken[recipe.saved_at :]):
        return
    assert recipe.leaves_something_out, recipe
    files = []
    Run(recipe, 1).train(lambda state: files.append(stock_save(state)))
    run = Run(recipe, 2)
    stock_load(run.state, files[0])
    assert resumed == run.train(), recipe


def compare_in_a_job(rank, directory, seeds):
    for seed in seeds:
        compare(directory / str(seed), Recipe.of(seed, parallel=True))


def seeds(sample, everything):
    return [*sample, *(pytest.param(each, marks=pytest.mark.full) for each in everything)]


@pytest.mark.parametrize("seed", seeds(range(ONE_OF_EACH), range(ONE_OF_EACH, 300)))
def test_one_process_resumes_as_through_stock(tmp_path, seed):
    compare(tmp_path, Recipe.of(seed))


@pytest.mark.parametrize("first", seeds([0], range(8, 128, 8)))
def test_a_job_resumes_as_through_stock(tmp_path, first):
    run_job(2, compare_in_a_job, tmp_path, range(first, first + len(PARALLELISMS)))


def resume_with_power_sgd(rank, directory):
    """PyTorch's recipe pickles the hook's state, and registers the copy with the new model."""

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))
        model = nn.parallel.DistributedDataParallel(model)
        hook = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}, hook

    def train(state, steps):
        for step in steps:
            inputs = torch.rand(4, 16, generator=torch.Generator().manual_seed(2 * step + rank))
            state["model"](inputs).square().mean().backward()
            state["optim"].step()
            state["optim"].zero_grad()
        return [param.tolist() for param in state["model"].parameters()]

    def resumed(load):
        state, hook = build()
        state["model"].register_comm_hook(load(state, hook), powerSGD_hook.powerSGD_hook)
        return train(state, range(5, 9))

    def through_stock(state, _):
        stock_load(state, stock_file)
        return pickle.loads(hook_file)

    def through_stoker(state, hook):
        with stoker.Checkpointer(directory) as checkpoints:
            assert checkpoints.restore(state | {"hook": hook}) == 0
        return hook

    def without_the_hooks_state(state, hook):
        stock_load(state, stock_file)
        return hook

    state, hook = build()
    state["model"].register_comm_hook(hook, powerSGD_hook.powerSGD_hook)
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.restore(state | {"hook": hook})
        train(state, range(5))
        checkpoints.save(0, state | {"hook": hook})
    stock_file, hook_file = stock_save(state), pickle.dumps(hook)
    assert resumed(through_stoker) == resumed(through_stock) != resumed(without_the_hooks_state)


def test_power_sgd_resumes_with_its_state_as_through_stock(tmp_path):
    run_job(2, resume_with_power_sgd, tmp_path)
