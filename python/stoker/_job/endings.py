"""Tells `stoker run` of the exception that ends a process."""

import re
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType

Tell = Callable[..., None]

_LONGEST_TEXT = 1000
# What gloo, NCCL and the store raise on the ranks that are left when another has died.
_LOST_PEER = re.compile(
    r"(gloo|Gloo).*(closed by peer|reset by peer|Broken pipe|Connection refused)"
    r"|remote process exit|ncclRemoteError|DistNetworkError|died before the ranks had agreed",
    re.DOTALL,
)

_reported: int | None = None


def report_uncaught_exceptions(tell: Tell) -> None:
    earlier = sys.excepthook

    def report_and_print(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        _report(tell, error)
        earlier(kind, error, trace)

    sys.excepthook = report_and_print


def report_last_exception(tell: Tell) -> None:
    """Call this at exit, for a script whose own `excepthook` has taken the place of Stoker's."""
    # An interactive session keeps its last exception too, though that did not end it.
    if (error := getattr(sys, "last_value", None)) is not None and not hasattr(sys, "ps1"):
        _report(tell, error)


def _report(tell: Tell, error: BaseException) -> None:
    global _reported  # noqa: PLW0603
    if _reported == id(error):
        return
    _reported = id(error)
    text = "".join(traceback.format_exception_only(error)).strip()
    # A launcher's exception may hold a child's whole traceback, whose last line says the most.
    if "Traceback (most recent call last)" in text and "ChildFailedError" not in text:
        text = text.rpartition("\n")[2]
    tell(
        exception=text.encode(errors="backslashreplace")[:_LONGEST_TEXT].decode(errors="ignore"),
        exception_at=time.monotonic_ns(),
        lost_peer=bool(_LOST_PEER.search(text)),
    )
