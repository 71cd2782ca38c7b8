"""Lets ranks agree through the job's c10d store, so that they need no process group of their own.

A store may outlive a job's restart, so the ranks first find an id under which nothing is stored:

1. Every rank but the first takes a ticket, from a counter that only grows.
2. Rank 0 keeps posting a random id, with the highest ticket that it has seen.
3. A rank takes the id once that covers its ticket, which no earlier meeting's can.

Then, in each round, the ranks post their values, rank 0 posts the result, and each rank deletes its
value when it has read that. Rank 0 leaves last, since its process may be the store's server.
"""

import contextlib
import pickle
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

import stoker
from stoker._native import checkpoint as native

_T = TypeVar("_T")
_R = TypeVar("_R")

_SHORTEST_POLL_SECONDS = 0.0002
_LONGEST_POLL_SECONDS = 0.02
_POLLS_A_SECOND = 4000  # Of all ranks together, in a job so large that this is the lower rate.
_RANKS_NAMED = 16


def job_store(prefix: str) -> Any:
    """The part of the job's key-value store that is under `prefix`."""
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


class Meeting:
    """One rank's place among several that make the same calls. Making one is such a call.

    Once a call has failed on one rank, every rank's next call raises.

    Args:
        name: The call that it serves, and after a slash, which ranks meet if not all do. Meetings
            of one name must follow each other.
        timeout: Seconds to wait for the others, on top of the timeout of `init_process_group`.
        while_waiting: Is called again and again, with the seconds for which this rank has waited.
    """

    def __init__(
        self,
        name: str,
        rank: int,
        size: int,
        timeout: float,
        while_waiting: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._name = name
        self._rank = rank
        self._size = size
        self._timeout = timeout + job_store(name).timeout.total_seconds()
        self._while_waiting = while_waiting
        self._id = native.new_attempt() if rank == 0 else ""
        self._round = 0
        self._failure: tuple[str, str] | None = None
        # The process of each other rank on this host, so that its death ends a wait at once.
        self._neighbours: dict[int, tuple[str, str]] = {}
        own = _identify("self")
        boot = own[1].split()[0] if own else ""
        for other, process in enumerate(self.gather(own)):
            is_near = process and other != rank and process[1].startswith(boot)
            if process and is_near and _identify(process[0]) == process:
                self._neighbours[other] = process

    def gather(self, value: _T) -> list[_T]:
        """Returns every rank's value, in order of rank."""
        return self.decide(value, list)

    def decide(self, value: _T, combine: Callable[[list[_T]], _R]) -> _R:
        """Returns, on every rank, what `combine` makes of all the values on rank 0."""
        if self._failure is not None:
            self._raise(*self._failure)
        self._round += 1
        try:
            own = _encode(value)
            result: _R = _decode(self._lead(own, combine) if self._rank == 0 else self._follow(own))
        except BaseException as error:
            if self._failure is not None:
                raise
            if isinstance(error, RuntimeError):
                reason = f"rank {self._rank} lost the job's store: {error!r}"
                self._end("Unavailable", reason)
                raise stoker.Unavailable(reason) from error
            self._end("Cancelled", f"rank {self._rank} was interrupted by {error!r}")
            raise
        return result

    @property
    def _store(self) -> Any:
        # It is not kept, since that would keep its server running after `destroy_process_group`.
        return job_store(f"stoker/{self._id}/meeting")

    def _value_key(self, rank: int) -> str:
        return f"{self._round}/{rank}"

    def _lead(self, own: bytes, combine: Callable[[list[Any]], Any]) -> bytes:
        store, others = self._store, range(1, self._size)
        keys = [self._value_key(rank) for rank in others]

        def have_all_come() -> bool:
            lobby = job_store(f"stoker/{self._name}")
            # The counter is read first. A rank that has ended this meeting, and then taken a ticket
            # for the next, is thus never called back to this one.
            highest = lobby.add("tickets", 0) if self._round == 1 else None
            if store.check(["failure"]):
                return False
            if highest is not None:
                lobby.set("call", f"{highest} {self._id}")
            return bool(store.check(keys))

        self._wait(have_all_come)
        # Equal values become one object, which a pickle holds only once.
        posted = [own, *store.multi_get(keys)]
        values = {text: _decode(text) for text in set(posted)}
        result = _encode(combine([values[text] for text in posted]))
        store.set(result_key := f"{self._round}/result", result)
        unread = list(others)

        def have_all_read() -> bool:
            while unread and not store.check([self._value_key(unread[-1])]):
                unread.pop()
            return not unread

        self._wait(have_all_read, lambda: unread[-1:])
        store.delete_key(result_key)
        return result

    def _follow(self, own: bytes) -> bytes:
        if not self._id:
            self._find_id()
        store, result_key = self._store, f"{self._round}/result"
        store.set(self._value_key(self._rank), own)
        self._wait(lambda: store.check([result_key]))
        result: bytes = store.get(result_key)
        store.delete_key(self._value_key(self._rank))
        return result

    def _find_id(self) -> None:
        lobby = job_store(f"stoker/{self._name}")
        ticket = lobby.add("tickets", 1)

        def is_called() -> bool:
            highest, called = lobby.compare_set("call", "", "0 nobody").decode().split()
            self._id = called if int(highest) >= ticket else ""
            return bool(self._id)

        self._wait(is_called, lambda: [0])

    def _wait(
        self, is_over: Callable[[], bool], awaited: Callable[[], list[int]] | None = None
    ) -> None:
        """Polls, since a store's own wait would keep this process's other threads from using it.

        `awaited` gives the ranks that are holding this one up. By default, any rank may be.
        """
        began = time.monotonic()
        longest_pause = max(_LONGEST_POLL_SECONDS, self._size / _POLLS_A_SECOND)
        while True:
            # Trouble is looked for first, since a rank may do its part and then end or fail.
            waited = time.monotonic() - began
            has_failed = self._id and self._store.check(["failure"])
            dead = self._dead_ranks() if waited > _LONGEST_POLL_SECONDS else []
            if is_over():
                return
            if has_failed:
                self._failure = _decode(self._store.get("failure"))
            elif dead := [rank for rank in dead if awaited is None or rank in awaited()]:
                self._end("Unavailable", f"{_name(dead)} died before the ranks had agreed")
            elif waited > self._timeout:
                missing = _name((awaited or self._missing_ranks)())
                self._end("Timeout", f"{missing} did not come within {self._timeout:g} s")
            if self._failure is not None:
                self._raise(*self._failure)
            self._while_waiting(waited)
            time.sleep(min(max(waited / 16, _SHORTEST_POLL_SECONDS), longest_pause))

    def _dead_ranks(self) -> list[int]:
        return [rank for rank, was in self._neighbours.items() if _identify(was[0]) != was]

    def _missing_ranks(self) -> list[int]:
        """The ranks that have posted no value. If there are none, rank 0 owes the result."""
        store, others = self._store, range(1, self._size)
        return [rank for rank in others if not store.check([self._value_key(rank)])] or [0]

    def _end(self, kind: str, reason: str) -> None:
        """Fails the meeting on every rank. The first reason to reach the store holds for all."""
        self._failure = kind, reason
        if self._id:
            with contextlib.suppress(RuntimeError):
                posted = self._store.compare_set("failure", "", _encode(self._failure))
                self._failure = _decode(posted)

    def _raise(self, kind: str, reason: str) -> NoReturn:
        calls = self._name.partition("/")[0]
        raise getattr(stoker, kind)(f"{reason}; every rank must make the same {calls} calls")


def _encode(value: object) -> bytes:
    # A TCPStore refuses a value of more than 8 MiB.
    return zlib.compress(pickle.dumps(value), 1)


def _decode(text: bytes) -> Any:
    return pickle.loads(zlib.decompress(text))


def _name(ranks: list[int]) -> str:
    named = ", ".join(map(str, ranks[:_RANKS_NAMED]))
    return f"rank{'s' * (len(ranks) > 1)} {named}{' and more' * (len(ranks) > _RANKS_NAMED)}"


def _identify(pid: str) -> tuple[str, str] | None:
    """Returns a live process's id, and what tells it from others with that id on any host."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    state, *fields = stat.rpartition(")")[2].split()
    return None if state in "ZX" else (stat.split()[0], f"{boot} {fields[18]}")
