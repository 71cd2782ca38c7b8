"""With overlap, the copy runs beside the next step and still holds only the saved one."""

import copy
import threading

import pytest
import torch
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import KILLED, die, run_job
from support.checkpoint.page_watching import needs_page_watch
from support.checkpoint.training import new_run, train
from torch import nn

import stoker
from stoker._checkpoint.save.staging import Staging


def large_run(seed):
    """Its weight is large enough for the copy to be worth putting off."""
    torch.manual_seed(seed)
    model = nn.Linear(256, 256)
    return {"model": model, "optim": torch.optim.SGD(model.parameters())}


@pytest.fixture
def release(monkeypatch):
    """Holds the overlapped copy back until it is set, or until something waits for the copy."""
    event = threading.Event()
    finish, fence = Staging._finish, Staging.fence

    def held_finish(*arguments):
        assert event.wait(60)
        finish(*arguments)

    def releasing_fence(staging):
        if staging._thread is not None:
            event.set()
        fence(staging)

    monkeypatch.setattr(Staging, "_finish", held_finish)
    monkeypatch.setattr(Staging, "fence", releasing_fence)
    return event


@needs_page_watch
def test_forward_runs_before_the_copy_and_step_waits_for_it(tmp_path, release):
    def build():
        model = nn.Sequential(
            nn.Embedding(5, 4, max_norm=0.1), nn.Linear(4, 8192), nn.BatchNorm1d(8192)
        )
        return {"model": model, "optim": torch.optim.Adam(model.parameters(), fused=True)}

    state = build()
    model, optim = state["model"], state["optim"]
    model(torch.tensor([0, 1])).square().sum().backward()
    optim.step()
    expected = copy.deepcopy({key: value.state_dict() for key, value in state.items()})
    with stoker.Checkpointer(tmp_path, overlap=optim) as checkpoints:
        handle = checkpoints.save(0, state)
        model(torch.tensor([2, 3, 4])).square().sum().backward()
        assert not release.is_set()
        assert not handle.done()
        optim.step()
        handle.wait()
        checkpoints.restore(fresh := build())
    assert not torch.equal(model[1].weight, expected["model"]["1.weight"])
    assert_same({key: value.state_dict() for key, value in fresh.items()}, expected)
    assert not optim._optimizer_step_pre_hooks


@needs_page_watch
def test_a_parameter_changed_before_the_fence_fails_the_save(tmp_path, release):
    state = large_run(1)
    with stoker.Checkpointer(tmp_path, overlap=state["optim"]) as checkpoints:
        handle = checkpoints.save(0, state)
        with torch.no_grad():
            state["model"].weight.clamp_(0, 1)
        with pytest.raises(stoker.InvalidArgument, match=r"model\.weight changed"):
            handle.wait()
        assert checkpoints.restore(large_run(2)) is None
        checkpoints.save(1, state).wait()


def test_a_parameter_given_other_memory_is_saved_from_the_old(tmp_path, release):
    model = nn.Linear(1024, 1024)
    expected = model.weight.detach().clone()
    optim = torch.optim.SGD(model.parameters())
    with stoker.Checkpointer(tmp_path, overlap=[optim]) as checkpoints:
        checkpoints.save(0, {"model": model})
        model.weight.data = torch.zeros(1024, 1024)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore({"model": model})
    assert torch.equal(model.weight, expected)


def test_a_dropped_checkpointer_lets_go_of_its_optimizer_and_directory(tmp_path, release):
    state = large_run(1)
    stoker.Checkpointer(tmp_path, overlap=state["optim"]).save(0, state)
    assert not state["optim"]._optimizer_step_pre_hooks
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(state) == 0
        checkpoints.save(1, state)


def overlap_and_die(rank, directory):
    state = new_run(1)
    checkpoints = stoker.Checkpointer(directory, overlap=state["optim"])
    for step in range(4):
        checkpoints.save(step, state)
        train(state, 1)
    die()


def test_an_overlapped_step_is_protected_once_the_optimizer_has_stepped(tmp_path):
    assert run_job(1, overlap_and_die, tmp_path) == [KILLED]
    expected = train(new_run(1), 6)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(state := new_run(2)) == 3
    assert train(state, 3) == expected
