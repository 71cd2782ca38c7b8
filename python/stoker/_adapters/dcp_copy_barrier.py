"""Keeps the caller of `dcp.async_save` waiting until DCP's thread has copied its tensors."""

import threading

import torch

from stoker import Cancelled, Unsupported
from stoker._checkpoint.signals import Hold
from stoker._patches import dcp_future

from .dcp_direct import StagedPart

_POLL_SECONDS = 0.02
_CALLER_ARRIVAL_SECONDS = 60.0
# A signal handler that raised would cancel the save, so handlers are held back for this many polls
# (two seconds) to give the copy a chance.
_POLLS_BEFORE_HANDLERS = 100


class CopyBarrier:
    """The meeting point of one `async_save`'s caller and the worker thread in which DCP saves.

    Unless the caller has staged its part already, the worker copies the live tensors once DCP has
    planned, and the caller waits here so that training cannot change them meanwhile. DCP does not
    tell a writer when a save fails, so the caller also stops waiting if the worker ends.
    """

    def __init__(self, staged: StagedPart | None) -> None:
        self.staged = staged
        self.caller = threading.get_ident()
        self.worker: threading.Thread | None = None
        self.copied = threading.Event()
        self._caller_waits = threading.Event()
        self._earlier_threads = set(threading.enumerate())
        # This lock is taken once and never released. If the worker takes it, the copy goes ahead
        # and the caller must stay. If an interrupted caller takes it, the worker must not copy.
        self._copy_or_leave = threading.Lock()

    def wait_for_copy(self) -> None:
        """Blocks the caller. It returns or raises only once the worker cannot read the tensors."""
        started = set(threading.enumerate()) - self._earlier_threads

        def is_over() -> bool:
            threads = [self.worker] if self.worker else started
            return self.copied.wait(_POLL_SECONDS) or not any(t.is_alive() for t in threads)

        with Hold() as hold:
            self._caller_waits.set()
            polls_left = _POLLS_BEFORE_HANDLERS
            try:
                while not is_over():
                    polls_left -= hold.has_due_handlers
                    # Storage may have stalled, and Ctrl-C must still work.
                    if polls_left <= 0:
                        hold.run_handlers()
            except BaseException:
                # The caller will go on to change the tensors, so they are copied now or never.
                if not self._copy_or_leave.acquire(blocking=False):
                    while not is_over():
                        pass
                raise

    def check_caller_waits(self) -> None:
        """On the worker: raises unless this release of PyTorch has the caller wait for the copy."""
        if not self._caller_waits.wait(_CALLER_ARRIVAL_SECONDS):
            raise Unsupported(
                f"async_save of torch {torch.__version__} does not wait for a writer's copy; give "
                "it an async_stager of PyTorch's"
            )

    def begin_copy(self) -> None:
        """On the worker: raises if the caller has left, and otherwise keeps it from leaving."""
        if not self._copy_or_leave.acquire(blocking=False):
            dcp_future.unwatch()
            raise Cancelled("async_save was interrupted before it had copied anything")
