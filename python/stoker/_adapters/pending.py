"""The files that this process has staged and not yet seen written, and the wait at exit."""

import contextlib
import ctypes
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Sequence

import torch

from stoker import Error
from stoker._native import checkpoint as native

from .path_writer import PathWriter


class FileHandle:
    """One file on its way to storage, with the methods of a `Checkpointer`'s handle."""

    skipped = False

    def __init__(self, path: str = "", save: native.Save | None = None) -> None:
        """Without a `save`, the file has been written already."""
        self.path = path
        self._save = save
        self._reported = False

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._save is None or self._save.done()

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the file is durable, or raises why it is not.

        After `timeout` seconds this raises `stoker.Timeout`, and the save goes on.
        """
        try:
            if self._save is not None:
                self._save.wait(timeout)
        except Error:
            self._reported = self._state == "failed"
            raise

    @property
    def _state(self) -> str:
        return "durable" if self._save is None else self._save.state

    def _succeeds(self) -> bool:
        """Waits, and leaves a failure for someone else to hear of."""
        with contextlib.suppress(Error):
            if self._save is not None:
                self._save.wait()
        return self._state == "durable"


class PendingFiles:
    """Thread-safe. Each failure is raised once, unless its handle's `wait` has raised it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._writer: PathWriter | None = None
        self._handles: list[FileHandle] = []
        self._exited = False

    def writer(self) -> PathWriter:
        with self._lock:
            if self._writer is None:
                self._writer = PathWriter()
                # Unlike `atexit`, this also runs at the end of a `multiprocessing` child.
                multiprocessing.util.Finalize(None, self._exit, exitpriority=0)
            return self._writer

    def stage(self, path: str, plan: native.Plan, tensors: Sequence[torch.Tensor]) -> FileHandle:
        shared = self.writer()
        # After the main thread, the wait at exit may have been and gone.
        if shared.interrupted or self._exited or not threading.main_thread().is_alive():
            with contextlib.closing(PathWriter()) as writer:
                # Pinning a slot takes a thread, which cannot be started at exit.
                return FileHandle(path, writer.stage(path, plan, [t.cpu() for t in tensors]))
        handle = FileHandle(path, shared.stage(path, plan, tensors))
        with self._lock:
            self._handles.append(handle)
        # Only now, so that an old failure does not cost this save too.
        for earlier in self._open():
            if earlier._state == "failed":
                earlier.wait()
        return handle

    def _open(self) -> list[FileHandle]:
        with self._lock:
            self._handles = [h for h in self._handles if h._state != "durable" and not h._reported]
            return list(self._handles)

    def wait(self, path: str | None = None) -> None:
        """Waits for the saves to `path`, or for all, and raises the oldest failure."""
        handles = [handle for handle in self._open() if path in (None, handle.path)]
        for handle in [handle for handle in handles if not handle._succeeds()]:
            handle.wait()

    def snapshot(self) -> "Batch":
        return Batch(self._open())

    def _exit(self) -> None:
        self._exited = True
        lost = False
        for handle in self._open():
            try:
                handle.wait()
            except Error as error:
                print(f"stoker: {error}", file=sys.stderr, flush=True)
                lost = True
        with contextlib.suppress(Error):  # Each has been told above.
            self.writer().close()
        if lost:
            _exit_with_failure()


class Batch:
    """The saves that were pending at one moment."""

    def __init__(self, handles: list[FileHandle]) -> None:
        self._handles = handles

    def __bool__(self) -> bool:
        return bool(self._handles)

    def succeeds(self) -> bool:
        """Waits for them all. A failure is still raised by the next save, or at exit."""
        return all(handle._succeeds() for handle in self._handles)


def _exit_with_failure() -> None:
    """Sets the exit status to 1, which Python lets no exit handler do, once all have run."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


pending = PendingFiles()
os.register_at_fork(after_in_child=pending.__init__)  # type: ignore[misc]
