"""Checkpoints of each release stay readable, and those of a later one are refused by version."""

import collections
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.checkpoint.exactness import assert_same, round_trip
from support.checkpoint.frozen_weights import assert_restores, tuned_state
from support.private_stack import REPOSITORY

import stoker
from stoker._checkpoint.save import layout

RELEASES = Path(__file__).with_name("checkpoints")

# The stored checkpoints name this class by its module, so this file must keep its name.
Pair = collections.namedtuple("Pair", "left right")


def release_state(value):
    """What each folder of checkpoints/ holds as step 0, with a `value` of 1. Never change it."""
    model = torch.nn.Linear(2, 2)
    for param in model.parameters():
        torch.nn.init.constant_(param, value)
        param.grad = torch.full_like(param, value)
    optim = torch.optim.SGD(model.parameters(), lr=value / 2, momentum=0.5)
    optim.step()
    base = torch.arange(6).view(2, 3) * value
    return {
        "model": model,
        "optim": optim,
        "nested": [{"pair": Pair(base, base.t()), (1, 2): np.arange(3) * value}, {}, (value, "é")],
        "sparse": (torch.eye(2) * value).to_sparse(),
    }


def comparable(state):
    return state | {key: state[key].state_dict() for key in ("model", "optim")}


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASES.iterdir()))
def test_a_checkpoint_of_each_release_loads(tmp_path, release):
    shutil.copytree(RELEASES / release, tmp_path / "run")
    state = release_state(2)
    with stoker.Checkpointer(tmp_path / "run") as checkpoints:
        assert checkpoints.restore(state) == 0
    assert_same(comparable(state), comparable(release_state(1)))


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASES.iterdir()))
def test_a_directory_may_hold_an_old_step_beside_ones_that_share_files(tmp_path, release):
    shutil.copytree(RELEASES / release, run := tmp_path / "run")
    with stoker.Checkpointer(run, overwrite=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, tuned_state(step)).wait()
    assert len(list(run.glob("step-2/*.distcp"))) > 1
    assert_restores(run, 2, tuned_state(2))
    with stoker.Checkpointer(run) as checkpoints:
        checkpoints.restore(state := release_state(2), step=0)
    assert_same(comparable(state), comparable(release_state(1)))


def test_a_newer_state_tree_is_refused_by_version(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "TREE_VERSION", 99)
    with pytest.raises(stoker.Unsupported, match="version 99"):
        round_trip(tmp_path, {"epoch": 1}, {})


def test_a_newer_manifest_is_refused_by_version(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"epoch": 0})
        checkpoints.save(1, {"epoch": 1})
    manifest = tmp_path / "step-1" / "stoker.json"
    manifest.write_text(re.sub(r'"version": ?1', '"version":99', manifest.read_text(), count=1))
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(stoker.Unsupported, match="version 99"):
            checkpoints.restore({})
        assert checkpoints.restore({}, step=0) == 0


def test_cxx_and_python_carry_on_from_each_others_checkpoints(tmp_path, shared_stack):
    example = REPOSITORY / "build/release/bin/checkpoint-example"
    shared_stack.run(example, tmp_path, 2)
    model = torch.nn.Linear(3, 2, bias=False)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore({"model": model}) == 1
        assert model.weight.tolist() == [[20, 21, 22], [23, 24, 25]]
        model.weight.data.neg_()
        checkpoints.save(2, {"model": model, "note": "C++ ignores this"})

    shared_stack.run(example, tmp_path, 4)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(flat := {}, step=3)
    assert_same(flat, {"model.weight": model.weight.detach() + 10})
