"""Closes the checkpointers that a script does not: once they are dropped, or else at exit."""

import contextlib
import gc
import os
import sys
import threading
import warnings
import weakref

from stoker._checkpoint import exit_status, usage_checks
from stoker._checkpoint.accelerator.threads import THREAD_NAME

from .saver import Saver

# How long a checkpointer that was dropped waits for the other ranks' parts.
_GRACE_SECONDS = 5.0

_open: dict["AutoCloser", None] = {}
os.register_at_fork(after_in_child=_open.clear)


class AutoCloser:
    """Owns a checkpointer's saver, and outlives the checkpointer until the saver is closed."""

    def __init__(self, owner: object, saver: Saver, directory: str, ranks: int) -> None:
        self._saver = saver
        self._directory = directory if "://" in directory else os.path.realpath(directory)
        self._ranks = ranks
        self._owner = weakref.ref(owner, self._dropped)
        self.arm()

    def arm(self) -> None:
        """Makes sure that the process waits at exit for what is saved from now on."""
        _open[self] = None
        exit_status.wait_at_exit(_close_all)

    def close(self, keep_snapshot: bool) -> Exception | None:
        while True:
            failure = self._saver.close(keep_snapshot)
            _open.pop(self, None)
            if self._saver.is_closed:  # Or else a signal handler has just saved again.
                return failure
            self.arm()

    def close_and_warn(self, keep_snapshot: bool) -> None:
        """Closes where a failure cannot be raised, or would hide the script's own exception."""
        if (failure := self.close(keep_snapshot)) is not None:
            warnings.warn(f"a checkpoint failed: {failure}", RuntimeWarning, stacklevel=3)

    def _dropped(self, _: object) -> None:
        if self not in _open:
            return
        if threading.current_thread().name == THREAD_NAME:
            # The garbage collector has run on one of the very threads that closing would wait for.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._dropped, args=(None,)).start()
        else:
            self.close_unless_held_up(keep_snapshot=False)

    def close_unless_held_up(self, keep_snapshot: bool) -> None:
        """To give up on a rank that is only slow would fail the job, so that is left to exit."""
        if self._ranks == 1 or self._saver.await_newest(_GRACE_SECONDS):
            self.close_and_warn(keep_snapshot)

    def close_dropped_in_same_directory(self) -> None:
        """Closes this process's dropped checkpointers, which would keep the directory claimed."""
        others = [
            each for each in list(_open) if each is not self and each._directory == self._directory
        ]
        if any(other._saver.has_saved and other._owner() is not None for other in others):
            gc.collect()
        for other in others:
            if other._owner() is None and other in _open:
                other.close_and_warn(keep_snapshot=other._ranks > 1)

    def close_at_exit(self) -> None:
        # After an exception the other ranks may be stuck, waiting for this one.
        if self._ranks > 1 and not hasattr(sys, "last_value"):
            with usage_checks.explaining_a_wait("the last save", self._ranks):
                self._saver.await_newest(None)
        self.close(keep_snapshot=True)


def _close_all() -> None:
    """A scheduler may end the stager with the job, and a failure must not go unheard."""
    for closer in list(_open):
        closer.close_at_exit()
