"""How the ranks of a DCP save come to write one attempt, with no collective but DCP's own."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker._checkpoint import exit_status
from stoker._native import checkpoint as native

from .path_writer import PathWriter
from .pending import pending


class Ticket(NamedTuple):
    """A rank's place in a save, as the coordinator sends it.

    A planner that caches plans drops what a writer adds to them, or replays an earlier save's. So
    a ticket is not read from the plan that carried it, but delivers itself when it is unpickled.
    """

    team: str
    attempt: str
    rank: int
    size: int

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _deliver, tuple(self)


def _deliver(*fields: Any) -> None:
    teams.inbox.ticket = Ticket(*fields)


class Teams:
    """The groups of processes that this one has saved with. Each keeps its slots between saves."""

    def __init__(self) -> None:
        self.name = native.new_attempt()
        self.inbox = threading.local()
        self._writers: dict[str, tuple[str, PathWriter]] = {}
        # On a coordinator: a name for each list of members, and the attempts that are in step.
        self._teams: dict[tuple[str, ...], str] = {}
        self._in_step: dict[str, str] = {}
        self._last_members: tuple[str, ...] = ()

    def issue(self, names: Sequence[str | None]) -> list[Ticket | None]:
        """On the coordinator, given each rank's `name`, which a cached plan has lost."""
        if len(names) == 1:
            return [None]
        if all(names):
            self._last_members = tuple(map(str, names))
        team = self._teams.setdefault(self._last_members, native.new_attempt())
        # After a failure the ranks may have counted different numbers of saves.
        attempt = self._in_step.pop(team, None) or native.new_attempt()
        return [Ticket(team, attempt, rank, len(names)) for rank in range(len(names))]

    def writer(self, timeout: float) -> PathWriter:
        """For the ticket that this thread has just been sent; with none, it saves alone."""
        ticket: Ticket | None = self.inbox.ticket
        if ticket is None:
            return pending.writer()
        attempt, writer = self._writers.get(ticket.team, ("", None))
        if writer is None or attempt != ticket.attempt:
            if writer is None:
                exit_status.wait_at_exit(functools.partial(self._leave, ticket.team))
            else:
                writer.close_quietly()
            writer = PathWriter(ticket.attempt, ticket.rank, ticket.size, timeout)
            self._writers[ticket.team] = ticket.attempt, writer
        return writer

    def confirm(self) -> None:
        """On the coordinator, once every rank has written this thread's save."""
        if (ticket := self.inbox.ticket) is not None:
            self._in_step[ticket.team] = ticket.attempt

    def _leave(self, team: str) -> None:
        self._in_step.pop(team, None)
        self._writers[team][1].close_quietly()


teams = Teams()
os.register_at_fork(after_in_child=teams.__init__)  # type: ignore[misc]
