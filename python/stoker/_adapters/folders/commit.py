"""Follows a folder's save from when every rank has staged its files until it is durable."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from stoker import Error, StorageError, Timeout
from stoker._adapters import readers
from stoker._adapters.paths import sync
from stoker._checkpoint import exit_status, signals

from . import choice, contents, file_list

SECONDS_FOR_OTHER_RANKS = 600.0
_LONGEST_PAUSE_SECONDS = 0.5


class Write(Protocol):
    def wait(self) -> None:
        """Returns once it is durable, or raises why it is not."""


def wait_for_all(writes: Sequence[Write]) -> Exception | None:
    """Returns the first failure, but only once none of the writes can change the folder."""
    failures = []
    for write in writes:
        try:
            write.wait()
        except Exception as error:
            failures.append(error)
    return next(iter(failures), None)


class Commit(threading.Thread):
    """Waits for one rank's writes, and then runs the rest of that rank's part.

    Its failure is printed at exit, and fails the process, unless `wait` has raised it.
    """

    def __init__(
        self, folder: Path, writes: Sequence[Write], conclude: Callable[[Exception | None], None]
    ) -> None:
        super().__init__(name="stoker-commit")
        self._folder = folder
        self._writes = writes
        self._conclude = conclude
        self.failure: Exception | None = None

    def run(self) -> None:
        try:
            with readers.not_waiting():
                self._conclude(wait_for_all(self._writes))
        except Error as error:
            self.failure = error
        except Exception as error:
            self.failure = StorageError(f"cannot complete {self._folder}: {error}")
        if self.failure is not None:
            exit_status.note(self, self.failure)

    def outcome(self) -> Exception | None:
        """Waits, and returns the failure without counting it as raised."""
        signals.join(self)
        return self.failure

    def wait(self) -> None:
        if (failure := self.outcome()) is not None:
            self.failure = None
            exit_status.forget(self)
            raise failure


def tell_leader(folder: Path, rank: int, failure: Exception | None) -> None:
    """Concludes for a rank that is no leader. The leader sees for itself the files that come."""
    if failure is not None:
        with contextlib.suppress(OSError):
            (folder / f"{contents.FAILURE_PREFIX}{rank}").write_text(ascii(str(failure)))
        raise failure


def await_other_ranks(folder: Path, files: Mapping[int, Collection[str]]) -> Exception | None:
    """Waits until each rank's files are there or it has told of a failure, which is returned."""
    notices = {rank: f"{contents.FAILURE_PREFIX}{rank}" for rank in files}

    def late_ranks() -> list[int]:
        return [
            rank
            for rank, names in files.items()
            if not (_are_there(folder, names) or _are_there(folder, [notices[rank]]))
        ]

    if not _poll(lambda: not late_ranks()):
        raise Timeout(f"ranks {late_ranks()} have not written their files in {folder}")
    for rank, notice in notices.items():
        with contextlib.suppress(FileNotFoundError):
            return StorageError(f"rank {rank} could not save: {(folder / notice).read_text()}")
    return None


def await_leader(folder: Path) -> None:
    """Waits until the folder is whole, or the leader has undone its save."""

    def is_settled() -> bool:
        try:
            entries = file_list.read(folder)
        except (Error, OSError):
            return True
        return entries is not None and _are_there(folder, entries)

    _poll(is_settled)


def make_durable(folder: Path, written_here: Collection[str], staged: Collection[str]) -> None:
    """Syncs the files that the library wrote itself, and every name that leads to a file."""
    parents = {
        folder / parent for name in (*written_here, *staged) for parent in Path(name).parents
    }
    for path in (*(folder / name for name in (*written_here, file_list.NAME)), *parents):
        sync(path)
    with contextlib.suppress(PermissionError):  # It may be entered and not read.
        sync(folder.parent)
    choice.known_intact.add(str(folder))
    contents.drop_replaced(folder)


def _are_there(folder: Path, names: Collection[str]) -> bool:
    # On NFS, only opening a directory is sure to show what other nodes have put in it.
    paths = [folder / name for name in names]
    return all(path.parent.is_dir() and path.name in os.listdir(path.parent) for path in paths)


def _poll(is_done: Callable[[], bool]) -> bool:
    deadline, pause = time.monotonic() + SECONDS_FOR_OTHER_RANKS, 0.002
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_SECONDS))
    return True
