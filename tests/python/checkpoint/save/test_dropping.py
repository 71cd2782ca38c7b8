"""A checkpointer that the script can no longer reach is closed."""

import gc

import pytest
import torch
from support.checkpoint.jobs import run_job
from support.private_stack import eventually

import stoker
from stoker._checkpoint.save import auto_close

STATE = {"w": torch.ones(4)}


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_cell_that_is_run_again_saves_while_the_old_handles_live(tmp_path, in_a_cycle):
    handles = []
    gc.disable()
    try:
        for step in range(3):
            checkpoints = stoker.Checkpointer(tmp_path, storage_every=10)
            if in_a_cycle:
                checkpoints.itself = checkpoints
            assert checkpoints.restore(dict(STATE)) == (step - 1 if step else None)
            handles.append(checkpoints.save(step, STATE))
    finally:
        gc.enable()
    checkpoints.close()
    for step, handle in enumerate(handles):
        handle.wait()
        assert (tmp_path / f"step-{step}/stoker.json").exists()


def test_a_dropped_checkpointers_handle_gives_its_failure(tmp_path):
    (tmp_path / "step-1").touch()
    with pytest.warns(RuntimeWarning, match="step-1 was not saved"):
        handle = stoker.Checkpointer(tmp_path).save(1, STATE)
    assert handle.done()
    with pytest.raises(stoker.Error, match="step-1 was not saved"):
        handle.wait()


def test_a_dropped_checkpointer_frees_its_slots(tmp_path):
    checkpoints = stoker.Checkpointer(tmp_path)
    handle = checkpoints.save(1, STATE)
    del checkpoints
    with stoker.Checkpointer(tmp_path) as later:
        assert (later.restore(dict(STATE)), later.restored_from) == (handle.step, "storage")


def test_a_second_live_checkpointer_is_refused(tmp_path):
    with stoker.Checkpointer(tmp_path) as first, stoker.Checkpointer(tmp_path) as second:
        first.save(1, STATE).wait()
        second.restore(dict(STATE))
        with pytest.raises(stoker.AlreadyExists):
            second.save(2, STATE)
        first.save(2, STATE).wait()


def drop_before_the_other_rank_saves(rank, directory):
    auto_close._GRACE_SECONDS = 0.1
    checkpoints = stoker.Checkpointer(directory / "run")
    if rank == 1:
        eventually((directory / "dropped").exists)
    handle = checkpoints.save(1, STATE)
    del checkpoints
    (directory / "dropped").touch()
    handle.wait()


def test_a_rank_that_drops_its_checkpointer_neither_waits_for_a_slow_one_nor_fails(tmp_path):
    assert run_job(2, drop_before_the_other_rank_saves, tmp_path) == [None, None]
