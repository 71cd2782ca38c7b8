"""Runs a job that prints timed events as JSON, and restarts itself through its launcher."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

Event = dict[str, Any]

_LONGEST_SILENCE_SECONDS = 600
_RECVMSG = "47"  # The system call in which a standby waits to be claimed.


class RunningJob:
    def __init__(self, launcher: "subprocess.Popen[bytes]") -> None:
        self._launcher = psutil.Process(launcher.pid)
        self._events: queue.Queue[Event | None] = queue.Queue()
        threading.Thread(target=self._read, args=[launcher.stdout], daemon=True).start()

    def _read(self, output: Iterator[bytes]) -> None:
        for line in output:
            if line.startswith(b'{"event"'):
                self._events.put(json.loads(line))
        self._events.put(None)

    def next_event(self, matches: Callable[[Event], bool] = lambda _: True) -> Event:
        while event := self._events.get(timeout=_LONGEST_SILENCE_SECONDS):
            if matches(event):
                return event
        raise RuntimeError("the job ended too soon")

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._launcher, *self._launcher.children(recursive=True)]
        return []

    def send_to_all(self, number: int) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def await_standbys(self, least: int, seconds: float) -> set[int]:
        """Returns the pids of the standbys once all are ready, or of those that are by the end."""
        deadline, earlier = time.monotonic() + seconds, set[int]()
        while True:
            time.sleep(0.25)
            standbys = self._standbys()
            waiting = {pid for pid, is_waiting in standbys.items() if is_waiting}
            # One look might have caught a standby in a call to a daemon.
            ready, earlier = waiting & earlier, waiting
            if len(ready) == len(standbys) >= least or time.monotonic() > deadline:
                return ready

    def _standbys(self) -> dict[int, bool]:
        """Returns whether each standby is waiting for a message, by its pid."""
        found = {}
        for process in self._launcher.children():
            folder = Path(f"/proc/{process.pid}")
            with contextlib.suppress(OSError):
                if (folder / "comm").read_text() == "stoker-standby\n":
                    found[process.pid] = (folder / "syscall").read_text().split()[0] == _RECVMSG
        return found


@contextlib.contextmanager
def running(command: Sequence[object], environment: dict[str, str]) -> Iterator[RunningJob]:
    """Kills all of the job's processes at the end. Shows its standard error only on a failure."""
    with tempfile.TemporaryFile("a+", errors="replace") as errors:
        launcher = subprocess.Popen(
            [str(word) for word in command],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
        job = RunningJob(launcher)
        try:
            yield job
        except BaseException:
            errors.seek(0)
            sys.stderr.write(errors.read())
            raise
        finally:
            job.send_to_all(signal.SIGSTOP)  # So that none starts another meanwhile.
            job.send_to_all(signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):  # Orphans are no longer descendants.
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()
