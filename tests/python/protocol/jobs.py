"""Job processes, as the test sees them from outside."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any, NamedTuple

from support.programs import WITH_SUPPORT

HANG_TIMEOUT = 60


class Outcome(NamedTuple):
    result: Any
    error: str | None
    message: str
    warnings: list[str]
    seconds: float


class Launcher:
    """Forks jobs from one process that has imported PyTorch."""

    def __init__(self, environment, log):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.job_process"],
                env={**environment, **WITH_SUPPORT},
                stdin=theirs,
                stderr=log,
            )
        self._idle = []

    def take(self):
        """A process with no open checkpointer. One that has closed its last is used again."""
        if self._idle:
            return self._idle.pop()
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            socket.send_fds(self._requests, [b"fork"], [theirs.fileno()])
        return Process(int(self._requests.recv(64)), ours, self)

    def give_back(self, process):
        self._idle.append(process)

    def reap(self, pid):
        self._requests.send(b"%d" % pid)
        return int(self._requests.recv(64))

    def close(self):
        for process in self._idle:
            process.kill()
        self._requests.close()
        self._process.wait()


class Process:
    def __init__(self, pid, connection, launcher):
        self._pid = pid
        self._connection = connection
        self._launcher = launcher

    def call(self, name, **arguments):
        """Calls a method of `job_process.Script`."""
        started = time.monotonic()
        self._connection.send((name, arguments))
        assert self._connection.poll(HANG_TIMEOUT), f"{name} hung"
        return Outcome(*self._connection.recv(), time.monotonic() - started)

    def exit(self):
        """Ends the script without `close`, and returns its exit status."""
        self._connection.send(("exit", {}))
        assert self._connection.poll(HANG_TIMEOUT), "the exit hung"
        return self._reap()

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)
        self._reap()

    def _reap(self):
        status = self._launcher.reap(self._pid)
        self._connection.close()
        return status
