"""Checks at each save whether the tensors that should be equal on several ranks really are.

They are not under local SGD, for one, and a rank must know that before it leaves its copy out. So
the ranks compare digests through the job's key-value store. This is no collective: a rank waits
only briefly for the others, to share the writing with them, and is right whether or not they come.

For each set of ranks with replicas in common:

1. The first to arrive posts its digest, and then confirms that it is the reference.
2. If all arrive in time with that digest, each writes a share of the replicas.
3. Otherwise the reference writes them all. A rank with its digest then writes none, and any other
   writes a copy of its own.

No rank relies on one that has only posted, so a rank whose post gets no answer is free to write a
copy of its own. That is how saves go on when the store is gone.
"""

import contextlib
import hashlib
import threading
import time
from typing import Any

import torch.distributed as dist

from stoker import InvalidArgument, Unavailable

from .capture import Capture
from .layout import Form, RankSet, ReplicaWriters
from .replica_digests import Replicas, replica_sets

WAIT_SECONDS = 1.0
# If the ranks did not share the writing at the last save, they probably will not at this one.
SHORT_WAIT_SECONDS = 0.05
# How long the store may take to answer, beyond the wait for other ranks.
STORE_SECONDS = 3.0
_LONGEST_POLL_SECONDS = 0.005
_EVERYONE, _NOBODY = b"all", b"none"
_OWN_COPY = ReplicaWriters(writers=(), differs=True)


class _Comparison:
    """One rank's part in comparing one set of replicas at one save. Making it posts the digest."""

    def __init__(self, store: Any, prefix: str, ranks: RankSet, rank: int, digest: bytes) -> None:
        self._store = store
        self._ranks = ranks
        self._rank = rank
        names = "reference", "confirmed", "equal", "writers", "left"
        self._keys = [f"{prefix}/{name}" for name in names]
        reference, self._confirmed, self._equal, self._writers, self._left = self._keys
        posted = store.compare_set(reference, "", b"%d %s" % (rank, digest))
        self._reference, reference_digest = posted.split()
        self._differs = digest != reference_digest
        self._verdict: bytes | None = None

    def join(self) -> None:
        """Confirms this rank's digest. From here on, other ranks may rely on it to write."""
        if int(self._reference) == self._rank:
            self._store.set(self._confirmed, "")
        if not self._differs and self._store.add(self._equal, 1) == len(self._ranks):
            self._decide(_EVERYONE)

    def _decide(self, writers: bytes) -> None:
        """Proposes who writes. The first proposal that reaches the store holds for every rank."""
        self._verdict = self._store.compare_set(self._writers, "", writers)

    def outcome(self, deadline: float) -> ReplicaWriters:
        """Waits for the other ranks until `deadline`, and returns who writes."""
        pause = _LONGEST_POLL_SECONDS / 100
        while self._verdict is None:
            awaited = self._confirmed if self._differs else self._writers
            if self._store.check([awaited]) or (
                time.monotonic() > deadline and self._store.check([self._confirmed])
            ):
                self._decide(self._reference)
            elif time.monotonic() > deadline + STORE_SECONDS / 2:
                self._decide(_NOBODY)
            else:
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
        if self._verdict == _NOBODY:
            return _OWN_COPY
        writers = self._ranks if self._verdict == _EVERYONE else (int(self._verdict),)
        return ReplicaWriters(writers, self._differs)

    def leave(self) -> None:
        """Says that this rank is done. The last to leave deletes the keys from the store."""
        if self._store.add(self._left, 1) == len(self._ranks):
            for key in self._keys:
                self._store.delete_key(key)


class _Exchange(threading.Thread):
    """All the comparisons of one save, on a thread, since a call to a lost store may never end."""

    def __init__(
        self, store: Any, prefix: str, rank: int, digests: dict[RankSet, bytes], wait: float
    ) -> None:
        super().__init__(name="stoker-replicas", daemon=True)
        self._store = store
        self._prefix = prefix
        self._rank = rank
        self.digests = digests
        self._wait = wait
        # If this thread takes the lock first, the rank joins the others. If the saving thread has
        # given up and taken it, the rank writes its own copy.
        self._choice = threading.Lock()
        self._shares: dict[RankSet, ReplicaWriters] | None = None
        self._trouble = "it did not answer in time"

    def run(self) -> None:
        try:
            comparisons = {
                ranks: _Comparison(self._store, self._prefix_of(ranks), ranks, self._rank, digest)
                for ranks, digest in self.digests.items()
            }
            if self._choice.acquire(blocking=False):
                for each in comparisons.values():
                    each.join()
                deadline = time.monotonic() + self._wait
                self._shares = {ranks: c.outcome(deadline) for ranks, c in comparisons.items()}
                for each in comparisons.values():
                    each.leave()
        except RuntimeError as error:
            self._trouble = str(error)

    def _prefix_of(self, ranks: RankSet) -> str:
        return f"{self._prefix}/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"

    def result(self) -> dict[RankSet, ReplicaWriters]:
        """Waits for the thread. If that never started, this rank writes its own copy."""
        if self.ident is not None:
            self.join(self._wait + STORE_SECONDS)
        if self._choice.acquire(blocking=False):
            self._shares = dict.fromkeys(self.digests, _OWN_COPY)
        if self._shares is None:
            raise Unavailable(
                f"rank {self._rank} lost the job's store while the ranks were agreeing on who "
                f"writes the replicas: {self._trouble}; save again on every rank"
            )
        return self._shares


class ReplicaCheck:
    """The comparisons of one rank's saves. `attempt` is the same on all ranks of the job."""

    def __init__(self, attempt: str, rank: int, world_size: int) -> None:
        self._attempt = attempt
        self._rank = rank
        self._store = dist.distributed_c10d._get_default_store() if world_size > 1 else None
        self._form: Form | None = None
        self._sets: dict[RankSet, Replicas] = {}
        self._exchange: _Exchange | None = None  # Of the present save.
        self._last_started: _Exchange | None = None
        self._was_shared = True
        self._saves = 0
        self._unfinished_step: int | None = None

    def begin_save(self, step: int) -> None:
        """Counts saves as the writer does: one that is interrupted and made again counts once."""
        if step != self._unfinished_step:
            self._saves, self._exchange = self._saves + 1, None
        self._unfinished_step = step

    def end_save(self) -> None:
        """Notes that the writer has taken the save or failed it, so it cannot be made again."""
        self._unfinished_step = None

    def shares(self, capture: Capture, form: Form) -> dict[RankSet, ReplicaWriters]:
        """Who writes each set of replicas at this save."""
        if form is not self._form:
            self._form, self._sets = form, replica_sets(form)
        digests = {ranks: each.digest(capture.tensors) for ranks, each in self._sets.items()}
        if self._exchange is None:
            if not digests:
                return {}
            self._exchange = self._start_exchange(digests)
        elif self._exchange.digests != digests:
            # The save was interrupted and is being made again, and the others count on the digests.
            raise InvalidArgument(
                "the state changed after a save was interrupted on this rank, so this step cannot "
                "be joined with the other ranks'; save again on every rank"
            )
        shares = self._exchange.result()
        self._was_shared = all(share.writers == ranks for ranks, share in shares.items())
        return shares

    def _start_exchange(self, digests: dict[RankSet, bytes]) -> _Exchange:
        prefix = f"stoker/{self._attempt}/replicas/{self._saves}/{self._unfinished_step}"
        wait = WAIT_SECONDS if self._was_shared else SHORT_WAIT_SECONDS
        exchange = _Exchange(self._store, prefix, self._rank, digests, wait)
        # If an earlier exchange is still stuck on the store, this one would be too, so it is not
        # started and this rank writes its own copy.
        if self._last_started is None or not self._last_started.is_alive():
            with contextlib.suppress(RuntimeError):  # The system may refuse a thread.
                exchange.start()
                self._last_started = exchange
        return exchange
