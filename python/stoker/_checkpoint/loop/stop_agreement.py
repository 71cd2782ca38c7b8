"""Has the ranks agree on the step at which to stop, when a signal has reached any of them.

1. A rank that gets a signal posts a *request* in the job's store, which each rank's thread polls.
2. On seeing it, that thread *answers* with the step that its rank has begun. The rank begins no
   other until there is a verdict.
3. The last to answer posts the *verdict*: the furthest of those steps. Every rank runs up to it.

Threads answer whatever their ranks are doing, so none waits for a rank that is waiting for it in a
collective. If an answer is missing, the verdict is that there is no such step. A rank that got a
signal then exits without saving, and any other goes on.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

from .stop_signals import STOP_SIGNALS, StopSignals

_ANSWER_SECONDS = 3.0
# How long the main thread may take to exit by itself, once it is known that nothing can be saved.
_EXIT_SECONDS = 0.5
_SHORTEST_POLL_SECONDS = 0.1
_POLLS_A_SECOND = 4000  # Of all ranks together.
_NO_STEP = -1


class LoneStop:
    """A job of one rank stops at the step in which the signal came."""

    def __init__(self) -> None:
        self.step = 0
        self.signal: int | None = None

    def start(self, step: int, signals: StopSignals) -> None:
        pass

    def ask(self, number: int) -> None:
        self.signal = self.signal or number

    def is_last(self, step: int) -> bool:
        return self.signal is not None

    def close(self) -> None:
        pass


class StopAgreement:
    """One rank's part in the agreement.

    Attributes:
        step: The step that this rank has begun. The loop sets it, and then calls `is_last`.
    """

    def __init__(self, store: Any, ranks: int) -> None:
        self.step = 0
        self._store = store
        self._ranks = ranks
        self._poll_seconds = max(_SHORTEST_POLL_SECONDS, ranks / _POLLS_A_SECOND)
        self._answer_seconds = _ANSWER_SECONDS + 2 * self._poll_seconds
        self._own_signal: int | None = None
        self._requested_signal: int | None = None
        self._is_asked = False
        self._verdict: int | None = None
        self._has_given_up = False
        self._threads: list[threading.Thread] = []
        self._poll_now = threading.Event()
        self._decided = threading.Event()
        self._closed = threading.Event()

    @property
    def signal(self) -> int | None:
        """The signal for which this rank must exit."""
        is_agreed = self._verdict not in (None, _NO_STEP)
        return self._own_signal or (self._requested_signal if is_agreed else None)

    def start(self, step: int, signals: StopSignals) -> None:
        self.step = step
        self._signals = signals
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(True)  # Whatever default timeout the script has set.
        self._writer.setblocking(False)
        signals.write_numbers_to(self._writer)
        # A call to a lost store may never end, so the thread that keeps the time is another.
        for work in self._poll, self._listen:
            thread = threading.Thread(target=work, name="stoker-stop", daemon=True)
            thread.start()
            self._threads.append(thread)

    def ask(self, number: int) -> None:
        """Called by the signal's handler, so it takes no lock."""
        self._own_signal = self._own_signal or number
        self._is_asked = True
        if self._has_given_up and not self._closed.is_set():
            self._exit()
        with contextlib.suppress(OSError):  # The script may have taken the wakeup descriptor.
            self._writer.send(bytes([number]))

    def is_last(self, step: int) -> bool:
        if not self._is_asked:
            return False
        if (verdict := self._await_verdict()) != _NO_STEP:
            return step >= verdict
        if self._own_signal is not None:
            self._exit()
        return False

    def _await_verdict(self) -> int:
        if not self._decided.wait(self._answer_seconds + 1):
            self._decide(_NO_STEP)
        assert self._verdict is not None
        return self._verdict

    def _decide(self, verdict: int) -> None:
        if self._verdict is None:
            self._verdict = verdict
        self._decided.set()

    def _exit(self) -> None:
        """Ends the process as the signal would have, since an orderly exit may wait for ranks."""
        self._closed.set()
        self._signals.put_back()
        self._signals.run_scripts_handlers()
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        self._exit_at_once()

    def _exit_at_once(self) -> None:
        with contextlib.suppress(OSError):
            os.write(2, b"stoker: stopping without a save, since not every rank answered\n")
        os._exit(128 + (self._own_signal or 0))

    def _listen(self) -> None:
        """Hears of a signal, and ends the process if the ranks cannot agree."""
        while not self._closed.is_set() and (numbers := self._reader.recv(1)):
            if numbers[0] not in STOP_SIGNALS:
                self._signals.pass_on(numbers[0])
                continue
            number = self._own_signal = self._own_signal or numbers[0]
            self._poll_now.set()
            if self._await_verdict() == _NO_STEP and not self._closed.is_set():
                # The main thread exits in the handler, unless it is stuck in a collective.
                self._has_given_up = True
                signal.pthread_kill(threading.main_thread().ident or 0, number)
                if not self._closed.wait(_EXIT_SECONDS):
                    self._exit_at_once()

    def _poll(self) -> None:
        verdict = _NO_STEP
        with contextlib.suppress(RuntimeError):  # The store is gone.
            while not (self._poll_now.wait(self._poll_seconds) or self._store.check(["request"])):
                pass
            if self._closed.is_set():
                # This rank has left the loop, so the others need not wait for its answer.
                self._store.compare_set("verdict", "", str(_NO_STEP))
            else:
                verdict = self._answer()
        self._decide(verdict)
        with contextlib.suppress(RuntimeError):
            if self._store.add("left", 1) == self._ranks:
                for key in "request", "furthest", "answers", "verdict", "left":
                    self._store.delete_key(key)

    def _answer(self) -> int:
        store = self._store
        self._is_asked = True
        step = self.step
        # A rank with no signal of its own is here because the request has been posted.
        self._requested_signal = int(store.compare_set("request", "", str(self._own_signal)))
        furthest = store.compare_set("furthest", "", str(step))
        while int(furthest) < step:
            furthest = store.compare_set("furthest", furthest, str(step))
        if store.add("answers", 1) == self._ranks:
            return int(store.compare_set("verdict", "", store.get("furthest")))
        deadline = time.monotonic() + self._answer_seconds
        while not store.check(["verdict"]) and time.monotonic() < deadline:
            if self._closed.wait(self._poll_seconds / 10):
                break
        return int(store.compare_set("verdict", "", str(_NO_STEP)))

    def close(self) -> None:
        """A thread that came back from the store while Python shut down would abort the process."""
        self._closed.set()
        self._poll_now.set()
        if self._threads:
            self._reader.shutdown(socket.SHUT_RD)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_EXIT_SECONDS)
        # Python must not be left writing signals' numbers to a descriptor that has been closed.
        if self._threads and threading.current_thread() is threading.main_thread():
            self._signals.put_back()
            self._reader.close()
            self._writer.close()
