"""The ranks agree through the job's store, whatever process groups the job has."""

import contextlib
import datetime
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support.checkpoint.jobs import KILLED, die, run_job
from support.checkpoint.no_collectives import forbid_collectives
from support.checkpoint.numbered_steps import state_of
from support.cuda_runtime.launch import run_job_on_double
from support.private_stack import eventually

import stoker
from stoker._checkpoint import meeting
from stoker._checkpoint.meeting import Meeting

PATIENT = 100


@pytest.fixture(params=["tcp", "file"])
def store(request, tmp_path, monkeypatch):
    """A store in which threads meet as ranks."""
    if request.param == "tcp":
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    else:
        store = dist.FileStore(str(tmp_path / "store"))
    store.set_timeout(datetime.timedelta(seconds=PATIENT))
    monkeypatch.setattr(meeting, "job_store", lambda prefix: dist.PrefixStore(prefix, store))
    return store


def on_ranks(ranks, work):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(work, ranks))


def test_meetings_follow_each_other_and_leave_no_more_keys_than_the_first(store):
    def meet(rank):
        meetings = [Meeting("test", rank, 3, PATIENT) for _ in range(2)]
        return [meetings[turn % 2].gather((turn, rank)) for turn in range(4)]

    for _ in range(2):
        assert on_ranks(range(3), meet) == [[[(t, r) for r in range(3)] for t in range(4)]] * 3
        assert store.num_keys() <= 3


@pytest.mark.parametrize("first", [0, 1])
def test_a_restart_takes_nothing_from_a_meeting_that_was_cut_short(store, first):
    class Killed(BaseException):
        pass

    def kill(_waited):
        raise Killed

    for rank in (0, 1, 0):
        with contextlib.suppress(Killed):
            Meeting("test", rank, 3, PATIENT, kill)
    is_waiting = threading.Event()

    def meet(rank):
        assert rank == first or is_waiting.wait(PATIENT)
        return Meeting("test", rank, 3, PATIENT, lambda _: is_waiting.set()).gather(rank)

    assert on_ranks(range(3), meet) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(("absent", "named"), [({1, 3}, "ranks 1, 3"), ({0}, "rank 0")])
def test_a_timeout_names_the_missing_ranks_to_all_even_those(store, absent, named):
    meetings = on_ranks(range(4), lambda rank: Meeting("test", rank, 4, PATIENT))
    present = sorted(set(range(4)) - absent)
    # The last of them gives up as soon as it waits, by when the others have posted their values.
    posted = threading.Barrier(len(present))

    def gather(rank):
        def wait_once_for_all(_waited):
            meetings[rank]._while_waiting = lambda _: None
            posted.wait(PATIENT)
            if rank == present[-1]:
                meetings[rank]._timeout = 0

        meetings[rank]._while_waiting = wait_once_for_all
        with pytest.raises(stoker.Timeout, match=f"^{named} did not come"):
            meetings[rank].gather(None)

    on_ranks(present, gather)
    for rank in absent:
        with pytest.raises(stoker.Timeout, match=f"^{named} did not come"):
            meetings[rank].gather(None)


def train_without_collectives(_rank, directory):
    store = dist.distributed_c10d._get_default_store()
    forbid_collectives()
    taken = []
    for stop in (2, 4):
        checkpoints, state = stoker.Checkpointer(directory), state_of(-1)
        for step in checkpoints.steps(state, stop, every=1):
            taken.append((step, state["w"][0].item()))
            state["w"].copy_(state_of(step)["w"])

    def left_in_store():
        return sorted(key.rpartition("/")[2] for key in store.list_keys() if "stoker/" in key)

    eventually(lambda: left_in_store() == ["call", "tickets"])
    return taken


def test_a_job_trains_and_resumes_with_no_collective_and_no_group_of_stokers(tmp_path):
    taken = run_job(2, train_without_collectives, tmp_path)
    assert taken == [[(0, -10_000), (1, 0), (2, 10_000), (3, 20_000)]] * 2


def open_alone(rank, directory):
    if rank == 1:
        return None
    dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(milliseconds=100))
    with pytest.raises(stoker.Timeout) as raised:
        stoker.Checkpointer(directory, timeout=0.1)
    return str(raised.value)


def test_a_checkpointer_that_one_rank_never_makes_names_that_rank(tmp_path):
    assert run_job(2, open_alone, tmp_path)[0].startswith("rank 1 did not come within 0.2 s")


def restore_without_rank(rank, directory, lost):
    checkpoints = stoker.Checkpointer(directory)
    dist.barrier()
    if rank == lost:
        die()
    with pytest.raises(stoker.Unavailable) as raised:
        checkpoints.restore({"w": torch.zeros(1)})
    return str(raised.value).partition(" before")[0]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_rank_that_dies_on_this_host_is_named_without_a_timeout(tmp_path, lost):
    told = run_job(2, restore_without_rank, tmp_path, lost)
    assert (told[lost], told[1 - lost]) == (KILLED, f"rank {lost} died")


def save_and_resume_with_nccl_alone(_rank, directory):
    for step in (1, 2):
        with stoker.Checkpointer(directory / "run") as checkpoints:
            last = checkpoints.restore(state_of(0))
            checkpoints.save(step, state_of(step))
    stoker.dcp.async_save(state_of(3), directory / "latest").result()
    return last, [dist.get_backend(group) for group in dist.distributed_c10d._world.pg_map]


def test_a_job_that_has_only_nccl_gets_no_other_group(tmp_path):
    ended = run_job_on_double(2, save_and_resume_with_nccl_alone, tmp_path, backend="nccl")
    assert ended == [(1, ["nccl"])] * 2
