"""Puts SIGTERM and SIGUSR1 off until the loop has saved, and then lets them take their course.

The script's own handler is put off too. It may well end the process or take the job apart, and the
step has to finish first.
"""

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on making enums.
import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from types import FrameType

from stoker._checkpoint.signals import get_action, set_action
from stoker._job import connection

STOP_SIGNALS = (int(signal.SIGTERM), int(signal.SIGUSR1))
_CAUGHT = (*STOP_SIGNALS, int(signal.SIGCHLD))
_SEND_AGAIN_SECONDS = 0.1


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _has_handler(action: bytes) -> bool:
    """An action begins with its handler's address, which is 0 for the default and 1 to ignore."""
    return int.from_bytes(action[:8], sys.byteorder) > 1


class _Catcher:
    """Takes the place of one handler, which may be Python's, a C library's or the default."""

    def __init__(self, owner: "StopSignals", number: int) -> None:
        self.owner = owner
        self.handler = _signal.getsignal(number)
        self.action = get_action(number)
        signal.signal(number, self)
        if number in STOP_SIGNALS:
            # The step goes on, so the system calls of its native code must not fail.
            signal.siginterrupt(number, False)

    def put_back(self, number: int) -> None:
        _signal.signal(number, _signal.SIG_DFL if self.handler is None else self.handler)
        set_action(number, self.action)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.owner.is_catching and number in STOP_SIGNALS:
            self.owner.receive(number)
        elif callable(self.handler):
            try:
                self.handler(number, frame)
            except RuntimeError:
                # PyTorch raises this for a loader's worker that has died. If that was of the same
                # signal, the step may have its batch already, and can still finish.
                if number in STOP_SIGNALS or not self.owner.has_received:
                    raise
        elif _signal.getsignal(number) is self:  # The loop has ended on another thread.
            self.put_back(number)
            signal.raise_signal(number)


class StopSignals:
    """Calls `on_signal` with each signal's number. Off the main thread it catches nothing."""

    def __init__(self, on_signal: Callable[[int], None]) -> None:
        self.is_catching = False
        self.has_received = False
        self._on_signal = on_signal
        self._has_ended = False
        self._seen: dict[int, object] = dict.fromkeys(_CAUGHT, self)
        self._put_off: dict[int, None] = {}
        self._wakeup: socket.socket | None = None
        self._scripts_wakeup = -1

    def catch(self) -> None:
        """Called after every step as well, since its body may have installed a handler."""
        for number, seen in self._seen.items():
            if _signal.getsignal(number) is not seen:
                self._catch(number)

    def _catch(self, number: int) -> None:
        handler = _signal.getsignal(number)
        is_ours = isinstance(handler, _Catcher) and handler.owner is self
        is_wanted = handler != signal.SIG_IGN if number in STOP_SIGNALS else callable(handler)
        if is_wanted and not (is_ours or self._has_ended) and _is_main_thread():
            self.is_catching = True
            _catching[self] = None
            handler = _Catcher(self, number)
        self._seen[number] = handler
        connection.tell(only_loop_handles_sigterm=self._is_only_handler())

    def _is_only_handler(self) -> bool:
        """Whether SIGTERM is caught, and the script has no handler of its own for it."""
        catcher = self._seen[signal.SIGTERM]
        if not (self.is_catching and isinstance(catcher, _Catcher)):
            return False
        return not _has_handler(catcher.action)

    def receive(self, number: int) -> None:
        self.has_received = True
        self._put_off[number] = None
        self.catch()
        self._on_signal(number)

    def write_numbers_to(self, wakeup: socket.socket) -> None:
        """Has each signal's number sent at once, even while the main thread is in native code."""
        if _is_main_thread():
            self._wakeup = wakeup
            self._scripts_wakeup = signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
            _catching[self] = None

    def pass_on(self, number: int) -> None:
        """Gives the number of another signal to the event loop that had asked for it, if any."""
        if self._scripts_wakeup >= 0:
            with contextlib.suppress(OSError):
                os.write(self._scripts_wakeup, bytes([number]))

    def put_back(self) -> None:
        self._has_ended = True
        if _is_main_thread():
            for number in _CAUGHT:
                if isinstance(now := _signal.getsignal(number), _Catcher) and now.owner is self:
                    now.put_back(number)
            if self._wakeup is not None:
                newer = signal.set_wakeup_fd(-1)
                with contextlib.suppress(OSError, ValueError):  # The script has closed its own.
                    is_ours = newer == self._wakeup.fileno()
                    signal.set_wakeup_fd(self._scripts_wakeup if is_ours else newer)
                self._wakeup = None
            _catching.pop(self, None)
        self.is_catching = False
        connection.tell(only_loop_handles_sigterm=False)

    def run_scripts_handlers(self) -> None:
        """Call it after `put_back`."""
        while self._put_off:
            number, _ = self._put_off.popitem()
            if _has_handler(get_action(number)):
                signal.raise_signal(number)

    def send_again(self) -> None:
        """After `put_back`, has the signals that were put off arrive anew, in a moment.

        By then Python has printed the body's exception, and has left the generator's finalizer,
        where it would ignore a handler's `sys.exit`.
        """
        while self._put_off:
            number, _ = self._put_off.popitem()
            threading.Timer(_SEND_AGAIN_SECONDS, os.kill, (os.getpid(), number)).start()


# A forked child gets the script's handlers back. The signals are blocked until it has them, since
# one that was sent to it at once would be lost, or be taken for its parent's.
_catching: dict[StopSignals, None] = {}
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _catching else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    for each in reversed(list(_catching)):
        each.put_back()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
