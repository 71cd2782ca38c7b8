"""Keeps one writer's saves in the order of their calls, from threads and signal handlers too."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from stoker._checkpoint.signals import Hold, Interrupted
from stoker._native import checkpoint as native


class _Request:
    def __init__(
        self, begin: Callable[[], native.Save], fill: Callable[[native.Save], None]
    ) -> None:
        self.begin = begin
        self.fill = fill
        self.outcome: native.Save | BaseException | None = None


class SaveOrder:
    """Lets signal handlers run while a save waits for its slot, but not while it fills it.

    A handler that then saves or closes first completes the save that it interrupted, so that steps
    keep their order and every rank counts the same saves.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: _Request | None = None

    @contextlib.contextmanager
    def turn(self, hold: Hold) -> Iterator[None]:
        """Waits for other threads' turns, and completes the save that a handler interrupted."""
        if not self._lock.acquire(blocking=False):
            hold.wait(self._lock.acquire)
        try:
            self._serve(hold)
            yield
        finally:
            self._lock.release()

    def run(
        self, hold: Hold, begin: Callable[[], native.Save], fill: Callable[[native.Save], None]
    ) -> native.Save:
        """In a turn, calls `fill` with what `begin` returns, which is a partial of `Writer.begin`.

        If a handler raises before a slot is granted, nothing has been saved.
        """
        request = self._waiting = _Request(begin, fill)
        try:
            self._serve(hold)
        finally:
            self._waiting = None
        if isinstance(request.outcome, BaseException):
            raise request.outcome
        assert request.outcome is not None
        return request.outcome

    def _serve(self, hold: Hold) -> None:
        while (request := self._waiting) is not None:
            try:
                save = hold.attempt(request.begin)
                self._waiting = None
                if save.state != "skipped":
                    request.fill(save)
                request.outcome = save
                return
            except Interrupted:
                pass
            except BaseException as error:
                # It is raised by the call that asked for the save, which may not be this one.
                self._waiting, request.outcome = None, error
                return
            hold.run_handlers()
