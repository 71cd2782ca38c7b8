"""Training goes on while the stager has yet to write a byte of what was saved."""

import copy

import pytest
import torch
from support.checkpoint.exactness import assert_same
from torch import nn

import stoker


def new_state():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
    return {"model": model, "optim": torch.optim.Adam(model.parameters()), "ones": torch.ones(1000)}


def advance(state):
    state["optim"].zero_grad()
    state["model"](torch.randn(4, 64)).pow(3).sum().backward()
    state["optim"].step()
    state["ones"] += 1


def contents(state):
    return copy.deepcopy([state["model"].state_dict(), state["optim"].state_dict(), state["ones"]])


@pytest.mark.parametrize("overlap", [False, True])
def test_each_waiting_step_keeps_its_own_weights_and_counters(tmp_path, storage, overlap):
    state, expected = new_state(), []
    addresses = [weight.data_ptr() for weight in state["model"].parameters()]
    advance(state)
    storage.hold_creation(".distcp")
    with stoker.Checkpointer(tmp_path, overlap=state["optim"] if overlap else None) as checkpoints:
        try:
            for step in range(2):
                expected.append(contents(state))
                checkpoints.save(step, state)
                advance(state)
            storage.await_fault()
            assert not list(tmp_path.glob("step-*/*.distcp"))
        finally:
            storage.release()
    assert [weight.data_ptr() for weight in state["model"].parameters()] == addresses
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in range(2):
            checkpoints.restore(fresh := new_state(), step=step)
            assert checkpoints.restored_from == "storage"
            assert_same(contents(fresh), expected[step])
