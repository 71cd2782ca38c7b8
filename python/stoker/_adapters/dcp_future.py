"""Fails the process if an `async_save` failed and the script never looked at its future."""

import inspect
from concurrent.futures import Future
from concurrent.futures.thread import _WorkItem
from typing import Any

from stoker._checkpoint import exit_status


class _WatchedFuture(Future[Any]):
    """Every way of learning a future's outcome reads `_exception`, even a wait that has begun."""

    @property
    def _exception(self) -> BaseException | None:
        exit_status.forget(self)
        failure: BaseException | None = vars(self)["_exception"]
        return failure

    @_exception.setter
    def _exception(self, failure: BaseException | None) -> None:
        vars(self)["_exception"] = failure
        if failure is not None:
            exit_status.note(self, failure)


def _of_this_thread() -> Future[Any] | None:
    """DCP does not show a writer the future of its save, so it is found on the thread's stack."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _WorkItem.run.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"].future


def watch() -> None:
    """Call it on the thread that saves. It does nothing if no future waits for that thread."""
    if type(future := _of_this_thread()) is Future:
        future.__class__ = _WatchedFuture


def unwatch() -> None:
    """For a save whose caller was told by an exception, and never got the future."""
    if isinstance(future := _of_this_thread(), _WatchedFuture):
        future.__class__ = Future  # type: ignore[assignment]
