"""Holds back Python's signal handlers during work that must not be left half done.

Python runs a handler between any two instructions of the main thread. It may raise, as Ctrl-C's
does, or call Stoker again. A signal mask would not help, since any thread can take the signal, so
for the length of a hold each handler is replaced by one that only takes note.
"""

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on making enums.
import contextlib
import ctypes
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from stoker import Error
from stoker._native import checkpoint as native

_T = TypeVar("_T")
_Handler = Callable[[int, FrameType | None], Any]

_NUMBERS = sorted(map(int, signal.valid_signals()))
_SIGACTION_BYTES = 256
_JOIN_SECONDS = 0.05
# A second Ctrl-C breaks a hold only this long after the first. A launcher passes on the Ctrl-C that
# the terminal has also sent, so two may come together from one key press.
_SECOND_CTRL_C_SECONDS = 2.0

_sigaction = ctypes.PyDLL(None).sigaction


class Interrupted(BaseException):
    """A signal ended the wait in `Hold.attempt`. Its handler has yet to run."""


class _StandIn:
    """Takes a handler's place during a hold.

    A library may keep it from `signal.getsignal` and call it later, so outside a hold it calls the
    real handler.
    """

    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if Hold.current is None:
            self.handler(number, frame)
        else:
            Hold.current.receive(self.handler, number, frame)


def get_action(number: int) -> bytes:
    """The kernel's `struct sigaction` for a signal, which Python's own table may not reflect."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    return action.raw


def set_action(number: int, action: bytes) -> None:
    _sigaction(number, action, None)


def _set_handler(number: int, handler: _Handler) -> None:
    """Changes only Python's table, and leaves what a C library or `siginterrupt` has set up."""
    action = get_action(number)
    _signal.signal(number, handler)
    set_action(number, action)


class Hold:
    """A `with` block in which no handler runs unasked. Those that were due run at its end.

    It does nothing on another thread than the main one, or inside another hold. As a last resort,
    a Ctrl-C that comes when another has been held for two seconds raises `KeyboardInterrupt`.
    """

    current: "Hold | None" = None

    def __init__(self) -> None:
        # Whether a handler has run in the block, and so may have changed anything.
        self.disturbed = False
        # Says which handlers may run at once inside `letting_through`.
        self.is_harmless: Callable[[_Handler], bool] = lambda _: False
        self._stand_ins: dict[int, _StandIn] = {}
        self._due: dict[int, tuple[_Handler, FrameType | None, float]] = {}
        self._lenient = False
        # Only during `attempt` is this a list, which is empty until the call has returned.
        self._results: list[Any] | None = None

    def __enter__(self) -> "Hold":
        if Hold.current is None and threading.current_thread() is threading.main_thread():
            self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if Hold.current is self:
            self._stop(lambda _: True)

    def _start(self) -> None:
        handlers = list(map(_signal.getsignal, _NUMBERS))
        for number in itertools.compress(_NUMBERS, map(callable, handlers)):
            handler = _signal.getsignal(number)
            stand_in = handler if isinstance(handler, _StandIn) else _StandIn(handler)
            self._stand_ins[number] = stand_in
            _set_handler(number, stand_in)
        Hold.current = self

    def _stop(self, may_run: Callable[[_Handler], bool]) -> None:
        Hold.current = None
        # Like Python itself, the stack runs every handler that is due even if one raises.
        with contextlib.ExitStack() as handlers:
            for number, (handler, frame, _) in reversed(list(self._due.items())):
                if may_run(handler):
                    del self._due[number]
                    handlers.callback(handler, number, frame)
            while self._stand_ins:
                number, stand_in = self._stand_ins.popitem()
                if _signal.getsignal(number) is stand_in:
                    _set_handler(number, stand_in.handler)

    @property
    def has_due_handlers(self) -> bool:
        return bool(self._due)

    def receive(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        _, _, since = self._due.setdefault(number, (handler, frame, time.monotonic()))
        if self._results == []:
            raise Interrupted
        if self._lenient and self.is_harmless(handler):
            self.run_handlers(self.is_harmless)
        elif number == signal.SIGINT and time.monotonic() - since > _SECOND_CTRL_C_SECONDS:
            self._due.pop(number, None)
            raise KeyboardInterrupt

    def run_handlers(self, may_run: Callable[[_Handler], bool] = lambda _: True) -> None:
        """Runs the handlers that are due, outside the hold, which then goes on."""
        if any(may_run(handler) for handler, _, _ in list(self._due.values())):
            self.disturbed = True
            try:
                self._stop(may_run)
            finally:
                self._start()

    def attempt(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Makes a call that waits, or raises `Interrupted` if a handler is or becomes due.

        `call` must be native code, or a `functools.partial` of that. No Python code then runs
        between its return and the storing of its result, which a signal therefore cannot lose.
        """
        results: list[_T] = []
        try:
            self._results = results
            if self._due:
                raise Interrupted
            results.extend(itertools.starmap(call, [arguments]))
        finally:
            self._results = None
        return results[0]

    def wait(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Repeats `attempt` until it returns, and runs the handlers in between."""
        while True:
            with contextlib.suppress(Interrupted):
                return self.attempt(call, *arguments)
            self.run_handlers()

    def join(self, thread: threading.Thread) -> None:
        """Waits for `thread`, and runs handlers only between short waits.

        A `Thread.join` that a handler interrupts can mark the thread as ended while it still runs.
        """
        while thread.is_alive():
            self.run_handlers()
            thread.join(_JOIN_SECONDS)


@contextlib.contextmanager
def letting_through() -> Iterator[None]:
    """In this block, the handlers that the current hold finds harmless run as they come."""
    hold = Hold.current
    if hold is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    was_lenient = hold._lenient
    try:
        hold._lenient = True
        hold.run_handlers(hold.is_harmless)
        yield
    finally:
        hold._lenient = was_lenient


def join(thread: threading.Thread) -> None:
    """`Thread.join`, which may be interrupted and called again."""
    with Hold() as hold:
        hold.join(thread)


def outcome_of(save: native.Save, timeout: float | None) -> Error | None:
    """Returns what `save.wait` raises. Handlers run outside that call, so that they may save."""
    deadline = None if timeout is None else time.monotonic() + timeout
    with Hold() as hold:
        while True:
            try:
                hold.attempt(save.wait, None if deadline is None else deadline - time.monotonic())
            except Interrupted:
                pass
            except Error as error:
                return error
            else:
                return None
            hold.run_handlers()


os.register_at_fork(after_in_child=lambda: setattr(Hold, "current", None))
