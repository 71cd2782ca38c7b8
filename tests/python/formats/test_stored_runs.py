"""A whole run of each release opens: two ranks, shared files, large values, metrics, a rewind."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import run_job
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import stoker

RUNS = Path(__file__).with_name("runs")
STEPS, REWOUND_TO, BEST = 40, 37, 3


def run_state(step):
    """What each archive of runs/ holds at this step. Never change it."""
    return {
        "frozen": (torch.arange(2**20) % 251).float().view(1024, 1024),
        "trained": torch.full((4, 4), float(step)),
        "buffer": np.full(2**16, step, np.int32),
        "log": [{"step": row, "loss": step / 2} for row in range(120)],
    }


def store_run(_, directory):
    mesh = init_device_mesh("cpu", (2,))
    with stoker.Checkpointer(directory, keep=STEPS) as checkpoints:
        for step in range(STEPS):
            state = run_state(step)
            for key in ("frozen", "trained"):
                state[key] = distribute_tensor(state[key], mesh, [Shard(0)])
            checkpoints.save(step, state, metrics={"loss": abs(step - BEST)}).wait()


@pytest.fixture(params=sorted(path.name for path in RUNS.glob("*.tar.xz")))
def run(request, tmp_path):
    with tarfile.open(RUNS / request.param) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.2 has none.
        archive.extractall(tmp_path / "run")
    return tmp_path / "run"


def restored(directory, **options):
    state = run_state(-1)
    state["frozen"].zero_()
    with stoker.Checkpointer(directory, metric="loss") as checkpoints:
        return checkpoints.restore(state, **options), state


def restored_shard(rank, directory):
    frozen = distribute_tensor(torch.zeros(1024, 1024), init_device_mesh("cpu", (2,)), [Shard(0)])
    with stoker.Checkpointer(directory) as checkpoints:
        step = checkpoints.restore({"frozen": frozen}, partial=True)
    return step, torch.equal(frozen.to_local(), run_state(step)["frozen"].chunk(2)[rank])


def test_this_release_has_stored_a_run():
    assert (RUNS / f"{stoker.__version__}.tar.xz").exists(), "run make_release.py"


def test_the_run_has_every_kind_of_file_and_all_are_sound(run, shared_stack):
    for name in (".stoker/rewinds.json", ".stoker/settled.json", "*/*.pieces", "*/*-of-*.distcp"):
        assert list(run.glob(name)), name
    shared_stack.cli("checkpoint", "verify", run)


@pytest.mark.parametrize(("asked", "step"), [(None, REWOUND_TO), ("best", BEST), (0, 0)])
def test_one_rank_restores_it(run, asked, step):
    found, state = restored(run, step=asked)
    assert found == step
    assert_same(state, run_state(step))


def test_two_ranks_restore_their_shards(run):
    assert run_job(2, restored_shard, run) == [(REWOUND_TO, True)] * 2
