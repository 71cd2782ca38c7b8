"""Fails the process if an `async_save` failed and the script never looked at its future.

PyTorch makes that future, so Stoker can learn whether the script looked only by changing its class.
"""

import inspect
from concurrent.futures import Future, thread
from typing import Any

from stoker._checkpoint import exit_status
from stoker._patches.patch import Mismatch, Patch

PATCH = Patch(
    __name__,
    tested_with="Python 3.11",
    without_it="reports the failure of an `async_save` only through its future",
)


@PATCH.installer("concurrent.futures.thread")
def check(module: Any) -> None:
    if "future" not in module._WorkItem.run.__code__.co_names or "_exception" not in vars(Future()):
        raise Mismatch("a thread pool keeps its futures, or their failures, elsewhere")


class _WatchedFuture(Future[Any]):
    """A future whose failure is reported at exit, unless the script has looked at it.

    Every way of learning a future's outcome reads `_exception`, including a wait that began before
    the future was given this class. So a read of that attribute counts as the script having looked.
    """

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


def _future_of_this_thread() -> Future[Any] | None:
    """Finds the save's future on this thread's stack, since DCP does not show it to a writer."""
    frame = inspect.currentframe() if PATCH.is_on() else None
    while frame is not None and frame.f_code is not thread._WorkItem.run.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"].future


def watch() -> None:
    """Watches the future of the save that this thread is making, if it has one."""
    if type(future := _future_of_this_thread()) is Future:
        future.__class__ = _WatchedFuture


def unwatch() -> None:
    """Stops watching, for a save whose caller got an exception and so never got the future."""
    if isinstance(future := _future_of_this_thread(), _WatchedFuture):
        future.__class__ = Future  # type: ignore[assignment]
