"""Mistakes that someone makes on moving a script to a Checkpointer."""

import queue
import warnings

import pytest
import torch
import torch.distributed as dist
from support.checkpoint.jobs import run_job

import stoker
from stoker._checkpoint import usage_checks

pytestmark = pytest.mark.filterwarnings("ignore:.*ulimit -l")


def test_an_optimizers_state_dict_that_was_taken_once_is_warned_of(tmp_path, recwarn):
    optimizer = torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in range(2):
            checkpoints.save(step, {"optim": optimizer.state_dict()})
        assert not [each for each in recwarn if "optimizer itself" in str(each.message)]
        stale = {"optim": optimizer.state_dict()}
        for step in range(2, 5):
            checkpoints.save(step, stale)
    assert [each.filename for each in recwarn if "optimizer itself" in str(each.message)] == [
        __file__
    ]


def test_the_class_of_the_generators_state_is_refused(tmp_path):
    with pytest.raises(
        stoker.InvalidArgument, match=r"rng is the class; write stoker.RngState\(\)"
    ):
        stoker.Checkpointer(tmp_path).save(0, {"rng": stoker.RngState})


def test_starting_afresh_beside_an_older_format_is_warned_of(tmp_path):
    torch.save({}, tmp_path / "latest.pt")
    with pytest.warns(UserWarning, match=r"starting afresh.*latest\.pt.*stoker\.load"):
        assert stoker.Checkpointer(tmp_path).restore({}) is None


def test_loading_a_directory_as_a_file_names_the_right_call(tmp_path):
    with pytest.raises(stoker.InvalidArgument, match=r"Checkpointer\(directory\)\.restore"):
        stoker.load(tmp_path)


def rank_zero_goes_first(rank, directory):
    """Rank 1 makes each call only once rank 0 has been told that it is waiting."""
    usage_checks._WARN_AFTER_SECONDS = 0.2
    heard = queue.SimpleQueue()
    warnings.simplefilter("always")

    def let_rank_one_go(message, *_):
        if rank == 0 and str(message).startswith(f"{awaited} has waited"):
            heard.put(str(message))
            dist.send(torch.zeros(1), 1)

    def in_turn(call, action):
        nonlocal awaited
        awaited = call
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        return action()

    awaited = None
    warnings.showwarning = let_rank_one_go
    checkpoints = in_turn("Checkpointer()", lambda: stoker.Checkpointer(directory))
    in_turn("restore", lambda: checkpoints.restore({}))
    in_turn("close", lambda: (checkpoints.save(0, {}), checkpoints.close()))
    return [heard.get() for _ in range(heard.qsize())]


def test_a_rank_that_is_left_alone_says_what_to_check(tmp_path):
    told, _ = run_job(2, rank_zero_goes_first, tmp_path)
    assert [text.split()[0] for text in told] == ["Checkpointer()", "restore", "close"]
    assert "every rank makes the same Checkpointer calls" in told[0]
