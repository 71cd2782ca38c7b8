"""Pins host memory for CUDA, which then copies it directly and without blocking.

The runtime keeps the last error of each thread, and torch would report a refusal as the failure of
that thread's next kernel. So the calls are made on threads of their own.
"""

import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from stoker._native import checkpoint as native

from . import threads

# Pinning takes about 0.1 s a GB, and holds up the process's other CUDA calls, so a slot is pinned
# in pieces. CUDA refuses a copy that runs from one piece into the next.
PIECE_BYTES = 64 << 20
# cudaHostRegisterPortable: pinned for every device's context.
_PORTABLE = 1
_POLL_SECONDS = 0.01


class _Pinned:
    """Memory that is pinned from its start, up to a refusal. It keeps `owner` alive meanwhile."""

    def __init__(self, owner: object, address: int, size: int, piece_bytes: int) -> None:
        self.refusal = ""
        self._end = address + size
        self._left = range(address, self._end, piece_bytes)
        self._pieces: list[tuple[int, torch.device]] = []
        self.release = weakref.finalize(self, _unpin, self._pieces, owner, os.getpid())
        self.release.atexit = False

    @property
    def is_done(self) -> bool:
        return not self._left or bool(self.refusal)

    def pin_piece(self, device: torch.device) -> None:
        """Call it on a thread that does nothing else."""
        start, runtime = self._left[0], _runtime()
        size = min(self._left.step, self._end - start)
        try:
            threads.adopt(device)
            error = runtime.cudaHostRegister(start, size, _PORTABLE)
        except RuntimeError as failure:
            self.refusal = str(failure)
            return
        if int(error):
            self.refusal = str(runtime.cudaGetErrorString(error))
        else:
            self._pieces.append((start, device))
            self._left = self._left[1:]

    def pin_rest(self, device: torch.device) -> None:
        def pin() -> None:
            while not self.is_done:
                self.pin_piece(device)

        if not self.is_done and (thread := threads.start(pin)) is not None:
            thread.join()


def _runtime() -> Any:
    return torch.cuda.cudart()


def _unpin(pieces: list[tuple[int, torch.device]], _owner: object, pid: int) -> None:
    def unpin() -> None:
        for start, _ in pieces:
            _runtime().cudaHostUnregister(start)

    def adopt_and_unpin() -> None:
        with contextlib.suppress(RuntimeError):  # The context has failed, and pins nothing now.
            threads.adopt(pieces[0][1])
            unpin()

    if not pieces or os.getpid() != pid:  # A forked child cannot use CUDA.
        return
    if (thread := threads.start(adopt_and_unpin)) is not None:
        thread.join()
    else:
        with contextlib.suppress(RuntimeError), torch.cuda.device(pieces[0][1]):
            unpin()


class SlotPinner:
    """Keeps one writer's slots pinned. One thread at a time may call it."""

    def __init__(self, writer: native.Writer) -> None:
        # The GPU that the slots are copied from. Without one, nothing is pinned.
        self.device: torch.device | None = None
        # Why a slot that a save has used is not pinned in full.
        self.refusal = ""
        self._writer = writer
        self._slots: dict[int, _Pinned] = {}
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._pid = os.getpid()

    def pin_ahead(self) -> None:
        """Pins the slots in the background, with those that are still being made."""
        self._stop()
        if (device := self.device) is not None and (self._writer.is_reserving or self._has_work()):
            self._thread = threads.start(lambda: self._work(device))

    def pin(self, slot: native.Slot) -> None:
        """Pins what is left of `slot`. Nothing more is pinned or unpinned until `pin_ahead`."""
        self._stop()
        if self.device is not None:
            (pinned := self._pinned(slot)).pin_rest(self.device)
            self.refusal = self.refusal or pinned.refusal

    def close(self) -> None:
        self._stop()
        while self._slots:
            self._slots.popitem()[1].release()

    def _stop(self) -> None:
        if self._thread is not None and os.getpid() == self._pid:
            self._stopping.set()
            self._thread.join()
            self._stopping.clear()
        self._thread = None

    def _pinned(self, slot: native.Slot) -> _Pinned:
        if slot.id not in self._slots:
            self._slots[slot.id] = _Pinned(slot, slot.address, slot.size, PIECE_BYTES)
        return self._slots[slot.id]

    def _has_work(self) -> bool:
        wanted = [self._pinned(slot) for slot in self._writer.slots()]
        return len(wanted) < len(self._slots) or not all(each.is_done for each in wanted)

    def _work(self, device: torch.device) -> None:
        pause = 0.0
        # Python waits for this thread at exit, which begins when the main thread has ended.
        while not self._stopping.wait(pause) and threading.main_thread().is_alive():
            more_may_come = self._writer.is_reserving
            wanted = {slot.id: self._pinned(slot) for slot in self._writer.slots()}
            for dropped in self._slots.keys() - wanted.keys():
                self._slots.pop(dropped).release()
            if unfinished := [each for each in wanted.values() if not each.is_done]:
                began = time.monotonic()
                unfinished[0].pin_piece(device)
                pause = time.monotonic() - began  # The trainer has the driver for half the time.
            elif more_may_come:
                pause = _POLL_SECONDS
            else:
                return


@contextlib.contextmanager
def pinned_buffer(size: int, device: torch.device) -> Iterator[torch.Tensor]:
    """Bytes in host memory, which are pinned within the block if `device` allows it.

    torch's own pinned memory would be rounded up to a power of two, and never be given back.
    """
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = torch.frombuffer(memory, dtype=torch.uint8)
    pinned = _Pinned(buffer, buffer.data_ptr(), size, size)
    try:
        if device.type == "cuda":
            pinned.pin_rest(device)
        yield buffer
    finally:
        pinned.release()
