"""Runs that a seed builds resume as they do through `torch.save`. A failure names its recipe."""

import io
import math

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
