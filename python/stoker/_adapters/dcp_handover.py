"""What passes between the caller of `dcp.async_save` and the thread in which DCP saves."""

import threading

import torch

from stoker import Cancelled, Unsupported
from stoker._checkpoint.signals import Hold

from . import dcp_future

_POLL_SECONDS = 0.02
_HOLD_SECONDS = 60.0
# Signal handlers wait this long for the copy, which a handler that raised would prevent.
_GRACE_POLLS = 100


class Handover:
    """Holds the caller of `async_save` while DCP's thread copies its live tensors to the stager.

    DCP shows a writer the planner, the group and the path only in that thread, so the copy cannot
    be made in `stage`. DCP reports no failure to a writer either, so the thread is watched.
    """

    def __init__(self) -> None:
        self.caller = threading.get_ident()
        self.worker: threading.Thread | None = None
        self.copied = threading.Event()
        self._holding = threading.Event()
        self._older = set(threading.enumerate())
        # Whoever takes this first decides: the thread to copy, or the caller to leave without.
        self._decision = threading.Lock()

    def hold(self) -> None:
        """Returns or raises only once the tensors are no longer being read."""
        started = set(threading.enumerate()) - self._older

        def is_over() -> bool:
            threads = [self.worker] if self.worker else started
            return self.copied.wait(_POLL_SECONDS) or not any(t.is_alive() for t in threads)

        with Hold() as hold:
            self._holding.set()
            polls_left = _GRACE_POLLS
            try:
                while not is_over():
                    polls_left -= hold.has_due_handlers
                    if polls_left <= 0:  # Storage may have stalled.
                        hold.run_handlers()
            except BaseException:
                # The caller will go on to change the tensors, so they are copied now or never.
                if not self._decision.acquire(blocking=False):
                    while not is_over():
                        pass
                raise

    def check_held(self) -> None:
        if not self._holding.wait(_HOLD_SECONDS):
            raise Unsupported(
                f"async_save of torch {torch.__version__} does not wait for a writer's copy; give "
                "it an async_stager of PyTorch's"
            )

    def begin_copy(self) -> None:
        """Raises if the caller has left, and otherwise keeps it from leaving."""
        if not self._decision.acquire(blocking=False):
            dcp_future.unwatch()
            raise Cancelled("async_save was interrupted before it had copied anything")
