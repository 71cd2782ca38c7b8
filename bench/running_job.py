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

    def await_end(self) -> None:
        self._launcher.wait(_LONGEST_SILENCE_SECONDS)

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
        deadline = time.monotonic() + seconds
        while True:
            time.sleep(0.25)
            names = {}
            for process in self._launcher.children():
                with contextlib.suppress(OSError):
                    names[process.pid] = Path(f"/proc/{process.pid}/comm").read_text().strip()
            ready = {pid for pid, name in names.items() if name == "stoker-standby"}
            all_are_ready = len(ready) >= least and "stoker-warming" not in names.values()
            if all_are_ready or time.monotonic() > deadline:
                return ready


@contextlib.contextmanager
def running(command: Sequence[object], environment: dict[str, str]) -> Iterator[RunningJob]:
    """Kills all of the job's processes at the end. Shows Stoker's errors, and all on a failure."""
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
        else:
            errors.seek(0)
            sys.stderr.writelines(line for line in errors if line.startswith("stoker: "))
        finally:
            job.send_to_all(signal.SIGSTOP)  # So that none starts another meanwhile.
            job.send_to_all(signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):  # Orphans are no longer descendants.
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()
