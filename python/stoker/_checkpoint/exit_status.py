"""Waits for pending saves at exit, and fails the process if a save's error was never raised."""

import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable

from stoker._native import checkpoint as native
from stoker._patches import os_exit

# This priority runs after the finalizers of `multiprocessing`, which other threads may wait for.
_LAST = -1000


class _Exit:
    """What this process has to do at its end. A forked child starts with nothing."""

    def __init__(self) -> None:
        self.waits: dict[Callable[[], None], None] = {}
        self.unreported: dict[object, str] = {}
        self.finalizer: multiprocessing.util.Finalize | None = None
        self.is_running = False
        self.has_run = False

    def register(self) -> None:
        if self.finalizer is not None and self.finalizer.still_active():
            return
        if not multiprocessing.util.is_exiting():
            # Unlike `atexit`, this also runs at the end of a `multiprocessing` child.
            self.finalizer = multiprocessing.util.Finalize(None, self._run, exitpriority=_LAST)
        elif not self.is_running:
            self.has_run = True

    def _run(self) -> None:
        self.is_running = True
        try:
            # Only a child of `multiprocessing` gets here before its other threads have ended.
            threading._shutdown()  # type: ignore[attr-defined]
            while self.waits:
                self.waits.popitem()[0]()
        except BaseException as error:
            self.unreported[self] = f"the wait for the last saves was cut short by {error!r}"
        self.is_running, self.has_run = False, True
        self.report()

    def report(self) -> None:
        if not self.unreported:
            return
        _fail()
        for message in dict.fromkeys(self.unreported.values()):
            print(f"stoker: {message}", file=sys.stderr, flush=True)
        self.unreported.clear()


def _fail() -> None:
    """Turns an exit status of 0 into 1, which Python lets no exit handler do."""
    native.fail_at_exit()
    if multiprocessing.parent_process() is not None:
        os_exit.turn_success_into_failure()


_exit = _Exit()
os.register_at_fork(after_in_child=_exit.__init__)  # type: ignore[misc]


def wait_at_exit(wait: Callable[[], None]) -> None:
    """Has `wait` called once when this process ends. It passes its failures to `note`."""
    _exit.waits[wait] = None
    _exit.register()


def has_waited() -> bool:
    """Whether the waits at exit are over, so that a save made now must wait for itself."""
    return _exit.has_run


def note(key: object, failure: BaseException) -> None:
    """Has `failure` printed at exit and the process fail, unless `key` is forgotten by then."""
    _exit.unreported[key] = str(failure)
    _exit.register()
    if _exit.has_run:
        _exit.report()


def forget(key: object) -> None:
    """Undoes `note` for a failure that is being raised, since the script can now deal with it."""
    _exit.unreported.pop(key, None)
