"""Tracks the files that this process has staged until they are durable, and waits at exit."""

import contextlib
import os
import threading
from collections.abc import Sequence

import torch

from stoker import Error
from stoker._checkpoint import exit_status, signals
from stoker._native import checkpoint as native

from .path_writer import PathWriter

_ROOM_FOR_NAMES = 1 << 20


class FileSaveHandle:
    """What `stoker.save` returns: one file on its way to storage. Use it like a `SaveHandle`."""

    skipped = False

    def __init__(self, path: str = "", save: native.Save | None = None) -> None:
        """Without a `save`, the file has been written already."""
        self.path = path
        self._save = save
        self._reported = False

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        with signals.Hold() as hold:
            return self._save is None or hold.wait(self._save.done)

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the file is durable, or raises why it is not.

        After `timeout` seconds this raises `stoker.Timeout`, and the save goes on.
        """
        if (failure := self._outcome(timeout)) is not None:
            if self._state == "failed":
                self._reported = True
                exit_status.forget(self)
            raise failure

    def _outcome(self, timeout: float | None = None) -> Error | None:
        """Waits, and returns the failure, if any, without counting it as raised to the script."""
        return None if self._save is None else signals.outcome_of(self._save, timeout)

    @property
    def _file_crc(self) -> int:
        assert self._save is not None
        return self._save.file_crc

    @property
    def _state(self) -> str:
        return "durable" if self._save is None else self._save.state


class PendingFiles:
    """This process's saves of single files, and the writer that they share. Thread-safe.

    Each failure is raised to the script once: by its handle's `wait`, or else by a later call here.
    """

    def __init__(self, slots: int = 2) -> None:
        self._slots = slots
        self._lock = threading.RLock()
        self._writer: PathWriter | None = None
        self._handles: dict[FileSaveHandle, None] = {}

    def writer(self) -> PathWriter:
        with signals.Hold(), self._lock:
            if self._writer is None:
                self._writer = PathWriter(slots=self._slots)
                exit_status.wait_at_exit(self._wait_at_exit)
            return self._writer

    def reserve(self, size: int) -> None:
        """Reaches the stager in the background, and has it make slots for files of about `size`."""
        self.writer().reserve(size + size // 64 + _ROOM_FOR_NAMES)

    def stage(
        self, path: str, plan: native.Plan, tensors: Sequence[torch.Tensor], *, awaited: bool
    ) -> FileSaveHandle:
        """Copies a file's contents to the stager.

        The caller should call `raise_failure` afterwards, and not before, so that an earlier save's
        failure does not cost this save too.
        """
        handle = FileSaveHandle(path)

        def list_as_pending(save: native.Save) -> None:
            handle._save = save
            self._handles[handle] = None

        with contextlib.ExitStack() as cleanup, signals.Hold() as hold:
            writer = self.writer()
            # Once the main thread has ended, the wait at exit may already be over. This save then
            # gets a writer of its own, which waits for it on being closed.
            if exit_status.has_waited() or not threading.main_thread().is_alive():
                writer = cleanup.enter_context(contextlib.closing(PathWriter()))
                # Pinning a slot takes a thread, which cannot be started at exit.
                tensors = [tensor.cpu() for tensor in tensors]
            writer.stage(hold, path, plan, tensors, awaited=awaited, after_seal=list_as_pending)
        return handle

    def raise_failure(self) -> None:
        """Raises the oldest failure that is known by now."""
        for handle in self._outstanding():
            if handle._state == "failed":
                handle.wait()

    def _outstanding(self) -> list[FileSaveHandle]:
        """Returns the saves that are not yet durable and whose failure has not been raised."""
        # There is no lock here, because a signal handler may be adding a handle. Each operation on
        # the dictionary is atomic.
        for handle in list(self._handles):
            if handle._state == "durable" or handle._reported:
                self._handles.pop(handle, None)
        return list(self._handles)

    def wait(self, path: str | None = None) -> None:
        """Waits for the saves to `path`, or for all, and raises the oldest failure."""
        handles = [handle for handle in self._outstanding() if path in (None, handle.path)]
        for handle in [handle for handle in handles if handle._outcome()]:
            handle.wait()

    def current_batch(self) -> "SaveBatch":
        return SaveBatch(self._outstanding())

    def _wait_at_exit(self) -> None:
        for handle in self._outstanding():
            if (failure := handle._outcome()) is not None:
                exit_status.note(handle, failure)
            self._handles.pop(handle, None)
        # A signal handler that saves from here on gets a new writer, and another wait.
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close_quietly()


class SaveBatch:
    """The saves that were pending at one moment."""

    def __init__(self, handles: list[FileSaveHandle]) -> None:
        self._handles = handles

    def __bool__(self) -> bool:
        return bool(self._handles)

    def succeeds(self) -> bool:
        """Waits for every save, and returns whether all are durable.

        A failure is not consumed here: the next save still raises it, or it is reported at exit.
        """
        return not any(handle._outcome() for handle in self._handles)


pending = PendingFiles()
os.register_at_fork(after_in_child=pending.__init__)  # type: ignore[misc]
