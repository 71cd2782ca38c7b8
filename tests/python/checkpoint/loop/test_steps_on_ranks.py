"""`Checkpointer.steps` on several ranks, which must all save the same steps."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.checkpoint.jobs import run_job
from support.checkpoint.loops import committed, run_ranks
from support.private_stack import eventually

import stoker

ENDLESS = 1 << 40


def restored_counts(directory, size):
    return run_job(size, restore_count, directory)


def restore_count(_rank, directory):
    state = {"count": torch.zeros(1)}
    return stoker.Checkpointer(directory).restore(state), state["count"].item()


def train_until_three_saves(rank, directory):
    checkpoints, saved = stoker.Checkpointer(directory), []
    save = checkpoints.save

    def note_and_save(step, state):
        saved.append(step)
        return save(step, state)

    checkpoints.save = note_and_save
    for step in checkpoints.steps({"count": torch.zeros(1)}, ENDLESS):
        if len(saved) == 3:
            break
        if step % 10 == 0:
            dist.barrier()
        time.sleep(0.001 + 0.004 * rank)
    return saved


def test_ranks_that_run_at_their_own_pace_save_the_same_steps(tmp_path):
    first, second = run_job(2, train_until_three_saves, tmp_path)
    assert first == second == committed(tmp_path)


def signalled(rank, directory, number, signalled_ranks, has_collective):
    state = {"count": torch.zeros(1)}
    checkpoints = stoker.Checkpointer(directory, storage_every=100)
    for step in checkpoints.steps(state, ENDLESS, every=ENDLESS):
        if step == 5 and rank in signalled_ranks:
            signal.raise_signal(number)
        if has_collective:
            dist.barrier()
        time.sleep(0.001 + 0.002 * rank)
        state["count"] += 1


@pytest.mark.parametrize(
    ("number", "signalled_ranks", "has_collective"),
    [(signal.SIGTERM, [0, 1, 2], True), (signal.SIGUSR1, [1], True), (signal.SIGTERM, [2], False)],
    ids=["all ranks", "one rank", "the rank that lags"],
)
def test_a_signal_has_every_rank_store_one_step(tmp_path, number, signalled_ranks, has_collective):
    statuses = run_ranks(3, signalled, tmp_path, number, signalled_ranks, has_collective)
    assert statuses == [128 + number] * 3
    first, last = committed(tmp_path)
    assert first == 0
    assert last >= 5
    assert restored_counts(tmp_path, 3) == [(last, last + 1)] * 3


def signalled_in_a_collective(rank, directory):
    state = {"count": torch.zeros(1)}
    for step in stoker.Checkpointer(directory).steps(state, ENDLESS, every=ENDLESS):
        if (step, rank) == (3, 0):
            (directory / "draft").write_text(str(os.getpid()))
            (directory / "draft").rename(directory / "waiting")
        if (step, rank) == (3, 1):
            eventually((directory / "waiting").exists)
            os.kill(int((directory / "waiting").read_text()), signal.SIGTERM)
            time.sleep(5)  # A step may take longer than the ranks have to agree.
        dist.barrier()
        state["count"] += 1


@pytest.mark.full
def test_a_rank_that_waits_for_a_slow_one_still_saves(tmp_path):
    assert run_ranks(2, signalled_in_a_collective, tmp_path) == [143, 143]
    assert restored_counts(tmp_path, 2) == [(3, 4)] * 2


def signalled_after_a_death(rank, directory):
    state = {"count": torch.zeros(1)}
    for step in stoker.Checkpointer(directory).steps(state, ENDLESS, every=ENDLESS):
        if step == 3:
            eventually(lambda: committed(directory))
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(RuntimeError):
                dist.barrier()
            signal.raise_signal(signal.SIGTERM)
            threading.Event().wait()  # As NCCL would, in a collective with the dead rank.


def test_a_rank_whose_peer_has_died_exits_without_saving(tmp_path):
    assert run_ranks(2, signalled_after_a_death, tmp_path) == [143, -signal.SIGKILL]
    assert committed(tmp_path) == [0]
