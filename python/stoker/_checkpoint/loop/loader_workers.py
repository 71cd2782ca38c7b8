"""Keeps a signal to the trainer's process group from killing its `DataLoader`s' workers.

torchrun signals the whole group, and the step that is to be saved may still need a batch. So while
the loop runs, each worker has a process group of its own. It still exits when the trainer does.
"""

import contextlib
import multiprocessing
import os
import time
from pathlib import Path

_WORKER_NAME = b"pt_data_worker\n"
# A worker gives itself that name within this time of its start.
_NAMING_SECONDS = 2.0

_forks = 0


def _count_fork() -> None:
    global _forks  # noqa: PLW0603
    _forks += 1


os.register_at_fork(after_in_parent=_count_fork)


class LoaderWorkers:
    """Only forked workers can be moved: Linux refuses for a child that has called `exec`."""

    def __init__(self) -> None:
        self._forks_seen = -1
        self._look_until: float | None = None
        self._moved: set[int] = set()

    def shelter(self) -> None:
        """Moves the workers that are new. It costs nothing unless the process has just forked."""
        if self._forks_seen != _forks:
            self._forks_seen, self._look_until = _forks, time.monotonic() + _NAMING_SECONDS
        if self._look_until is None:
            return
        children = _children()
        self._moved &= children
        for pid in children - self._moved:
            with contextlib.suppress(OSError):
                is_worker = Path(f"/proc/{pid}/comm").read_bytes() == _WORKER_NAME
                if is_worker and os.getpgid(pid) == os.getpgrp():
                    os.setpgid(pid, pid)
                    self._moved.add(pid)
        if children == self._moved or time.monotonic() > self._look_until:
            self._look_until = None

    def put_back(self) -> None:
        for pid in self._moved & _children():
            with contextlib.suppress(OSError):
                os.setpgid(pid, os.getpgrp())
        self._moved.clear()


def _children() -> set[int]:
    return {child.pid for child in multiprocessing.active_children() if child.pid is not None}
