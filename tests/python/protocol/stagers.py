"""A node: one real stager with a home of its own, over a disk that fails on request."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from support.faults import failing_disk
from support.private_stack import BIN, eventually

from .jobs import HANG_TIMEOUT

LEASE_SECONDS = 0.3
MEMORY_BUDGET = 48 << 20


class Node:
    def __init__(self, home, environment, library, root):
        home.mkdir()
        self.variables = {"STOKER_HOME": str(home)}
        self._environment = environment | self.variables
        self._stager_environment = {
            **self._environment,
            **failing_disk.environment(library, root, home / "orders"),
            "STOKER_STAGER_LEASE_TIME": f"{LEASE_SECONDS * 1000:.0f} ms",
            "STOKER_STAGER_MEMORY_BUDGET": f"{MEMORY_BUDGET >> 20} MiB",
        }
        self.disk = failing_disk.FailingDisk(home / "orders")
        self._log = home / "stager.log"
        self.start()

    def start(self):
        with open(self._log, "w") as log:
            # With no umask of its own, the stager has only the job's to go by.
            self._stager = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", BIN / "stoker-stager"],
                env=self._stager_environment,
                stderr=log,
                umask=0,
            )
        eventually(self._is_ready)

    def _is_ready(self):
        assert self.is_alive(), self._log.read_text()[-2000:]
        return " is ready " in self._log.read_text()

    def is_alive(self):
        return self._stager.poll() is None

    def kill(self):
        self._stager.kill()
        self._stager.wait()

    @contextlib.contextmanager
    def frozen(self):
        self._stager.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._stager.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self._stager.send_signal(signal.SIGCONT)

    def command(self, *arguments, variables=None, umask=-1):
        return subprocess.run(
            [BIN / "stoker", *map(str, arguments)],
            env=self._environment | (variables or {}),
            umask=umask,
            capture_output=True,
            text=True,
            timeout=HANG_TIMEOUT,
            check=False,
        )

    def slot_bytes(self):
        """The size of the slots that the stager holds, as the kernel has it."""
        sizes = {}
        for descriptor in Path(f"/proc/{self._stager.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "stoker-slot" in os.readlink(descriptor):
                    found = descriptor.stat()
                    sizes[found.st_ino] = found.st_size
        return sum(sizes.values())
