"""What the ranks of a large job read to restore, counted in requests to an object store."""

import collections
import concurrent.futures
import contextlib
import threading
from array import array

import pytest
import torch
from support.stores.mock_store import MockStore, use_endpoint

from stoker._native import checkpoint as native

RUN = "s3://bucket/run"
RANKS, SHARE = 12, 4


def writers():
    attempt = native.new_attempt()
    return [native.Writer(RUN, attempt=attempt, rank=r, world_size=RANKS) for r in range(RANKS)]


@pytest.fixture
def store(stack, tmp_path, monkeypatch):
    """It holds step 1, in which each rank's share of "w" is full of its number."""
    with MockStore() as store:
        use_endpoint(monkeypatch, tmp_path, store.endpoint)
        job, saves = writers(), []
        for rank, writer in enumerate(job):
            piece = {"shape": (RANKS * SHARE,), "offsets": (rank * SHARE,), "sizes": (SHARE,)}
            saves.append(writer.begin(1, native.Plan([native.Item("w", dtype="int64", **piece)])))
            share = torch.full((SHARE,), rank)
            saves[-1].copy(array("Q", [share.data_ptr()]))
            saves[-1].seal()
        for save, writer in zip(saves, job, strict=True):
            save.wait()
            writer.close()
        stack.cli("down")
        yield store
        stack.cli("down")


def restore_on_all_ranks(store):
    """Returns how often each object was read, and each prefix listed."""
    job, posted, barrier = writers(), [b""] * RANKS, threading.Barrier(RANKS)

    def restore(rank):
        share = torch.full((SHARE,), -1)

        def gather(own):
            posted[rank] = own
            barrier.wait()
            gathered = list(posted)
            barrier.wait()
            return gathered

        def fill(step):
            with contextlib.closing(native.Snapshot(step)) as snapshot:
                assert [entry.shape for entry in snapshot.entries(rank)] == [[RANKS * SHARE]]
                snapshot.read([("w", share.data_ptr(), (rank * SHARE,), (SHARE,), None)], rank)

        try:
            step, _ = job[rank].restore(None, False, gather, fill)
        except BaseException:
            barrier.abort()
            raise
        job[rank].close()
        return step, share.tolist()

    store.requests.clear()
    with concurrent.futures.ThreadPoolExecutor(RANKS) as pool:
        assert list(pool.map(restore, range(RANKS))) == [(1, [r] * SHARE) for r in range(RANKS)]
    reads = [request for request in store.requests if request.method == "GET"]
    return collections.Counter(request.query.get("prefix", request.key) for request in reads)


def index_reads(reads):
    return sum(n for key, n in reads.items() if key.endswith(".json") and key[-6].isdigit())


def test_one_rank_lists_and_each_reads_its_own_index_and_the_first(store):
    reads = restore_on_all_ranks(store)
    assert reads["run/"] == reads["run/step-1/"] == 1
    assert index_reads(reads) == 2 * RANKS - 1


def test_a_step_that_was_never_committed_is_committed_before_the_ranks_read_it(store):
    for key in [key for key in store.objects if key.endswith(("stoker.json", ".pieces"))]:
        del store.objects[key]
    assert index_reads(restore_on_all_ranks(store)) < 6 * RANKS
    assert "bucket/run/step-1/stoker.json" in store.objects


def test_a_step_of_an_earlier_release_has_no_map_and_is_read_whole(store):
    del store.objects[next(key for key in store.objects if key.endswith(".pieces"))]
    assert index_reads(restore_on_all_ranks(store)) == RANKS * RANKS
