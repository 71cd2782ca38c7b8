"""Tells each rank of a DCP save which attempt it belongs to.

The stagers commit a checkpoint once they have a part from every rank of one attempt, so the ranks
must agree on the attempt's id. Each rank puts its process's id in the plan that DCP gathers, and
the coordinator answers with an `Assignment` in the plan that DCP scatters. A save that does
without DCP's planning passes the same through the job's store.
"""

import functools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from stoker._checkpoint import exit_status
from stoker._native import checkpoint as native

from .path_writer import PathWriter
from .pending import pending


class Assignment(NamedTuple):
    """One rank's place in a save, as the coordinator sends it.

    A planner that caches plans drops what a writer added to them, or replays what it added for an
    earlier save. So the receiver does not read this from the plan. Instead, unpickling it stores it
    in `groups.received`.
    """

    group: str
    attempt: str
    rank: int
    size: int

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _deliver, tuple(self)


def _deliver(*fields: Any) -> None:
    groups.received.assignment = Assignment(*fields)


class SaveGroups:
    """The sets of processes that this one has saved with. Each keeps its slots between saves."""

    def __init__(self) -> None:
        self.process_id = native.new_attempt()
        self.received = threading.local()
        # The future of the last `stoker.dcp.async_save`, if there has been one.
        self.last_direct_save: list[Future[None]] = []
        # This holds each group's current attempt, and this process's writer in that attempt.
        self._writers: dict[str, tuple[str, PathWriter]] = {}
        # The rest is used only on a coordinator. Each list of members gets a group id, and a group
        # whose last save succeeded keeps its attempt, and so its slots, for the next save.
        self._group_ids: dict[tuple[str, ...], str] = {}
        self._reusable_attempts: dict[str, str] = {}
        self._last_members: tuple[str, ...] = ()

    def assign(self, process_ids: Sequence[str | None]) -> list[Assignment | None]:
        """On the coordinator: returns each rank's assignment, or None for a rank that saves alone.

        A cached plan has lost its process's id. The members are then those of the previous save.
        """
        if len(process_ids) == 1:
            return [None]
        if all(process_ids):
            self._last_members = tuple(map(str, process_ids))
        group = self._group_ids.setdefault(self._last_members, native.new_attempt())
        # After a failure the ranks may have counted different numbers of saves, so they start a new
        # attempt.
        attempt = self._reusable_attempts.pop(group, None) or native.new_attempt()
        return [
            Assignment(group, attempt, rank, len(process_ids)) for rank in range(len(process_ids))
        ]

    def writer(self, assignment: Assignment | None, timeout: float) -> PathWriter:
        """Returns this process's writer in the assigned attempt."""
        if assignment is None:
            return pending.writer()
        attempt, writer = self._writers.get(assignment.group, ("", None))
        if writer is None or attempt != assignment.attempt:
            if writer is None:
                exit_status.wait_at_exit(functools.partial(self._close_writer, assignment.group))
            else:
                writer.close_quietly()
            writer = PathWriter(assignment.attempt, assignment.rank, assignment.size, timeout)
            self._writers[assignment.group] = assignment.attempt, writer
        return writer

    def confirm(self, assignment: Assignment | None) -> None:
        """Notes that every rank wrote this save, so that the coordinator keeps its attempt."""
        if assignment is not None and assignment.rank == 0:
            self._reusable_attempts[assignment.group] = assignment.attempt

    def retract(self, assignment: Assignment | None) -> None:
        """Undoes a `confirm` that was made before the save turned out to fail."""
        if assignment is not None:
            self._reusable_attempts.pop(assignment.group, None)

    def _close_writer(self, group: str) -> None:
        self._reusable_attempts.pop(group, None)
        self._writers[group][1].close_quietly()


groups = SaveGroups()
os.register_at_fork(after_in_child=groups.__init__)  # type: ignore[misc]
