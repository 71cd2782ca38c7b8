"""Copies CUDA tensors on a side stream, into a slot that it registers as pinned memory."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from stoker._checkpoint.state.tensors import copy_bits
from stoker._native import checkpoint as native

# cudaHostRegisterPortable: pinned for every device's context.
_PORTABLE = 1


def _call_runtime(device: torch.device, call: Callable[[Any], Any]) -> str:
    """Makes a runtime call, and returns its error or an empty string.

    The runtime keeps the last error of each thread, and torch would report it as the failure of
    that thread's next kernel. So the call is made on a thread of its own.
    """

    def run() -> str:
        runtime = torch.cuda.cudart()
        torch.cuda.set_device(device)
        error = call(runtime)
        return str(runtime.cudaGetErrorString(error)) if int(error) else ""

    if not threading.main_thread().is_alive():  # At exit, no thread starts and no kernel follows.
        return run()
    with ThreadPoolExecutor(1) as thread:
        try:
            made = thread.submit(run)
        except RuntimeError:  # Python is waiting for its thread pools, to exit.
            return run()
        return made.result()


class _Registration:
    """Keeps a slot mapped for as long as it is registered."""

    def __init__(self, slot: native.Slot, device: torch.device) -> None:
        self.refusal = _call_runtime(
            device, lambda runtime: runtime.cudaHostRegister(slot.address, slot.size, _PORTABLE)
        )
        self._finalizer = weakref.finalize(self, _unregister, slot, device, os.getpid())
        self._finalizer.atexit = False
        if self.refusal:
            self._finalizer.detach()

    def release(self) -> None:
        self._finalizer()


def _unregister(slot: native.Slot, device: torch.device, pid: int) -> None:
    # A forked child cannot use CUDA. After a failure the context is gone, with what it pinned.
    if os.getpid() == pid:
        _call_runtime(device, lambda runtime: runtime.cudaHostUnregister(slot.address))


class CudaCopier:
    """The side streams and pinned slots of one checkpointer. One save at a time may use it."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._registrations: dict[int, _Registration] = {}
        self._warned = False

    def pin(self, slot: native.Slot, device: torch.device) -> None:
        if slot.id in self._registrations:
            return
        registration = self._registrations[slot.id] = _Registration(slot, device)
        if registration.refusal and not self._warned:
            self._warned = True
            warnings.warn(
                f"CUDA could not pin {slot.size} bytes of staging memory ({registration.refusal}); "
                "saves are still correct, but copy from the GPU more slowly",
                RuntimeWarning,
                stacklevel=2,
            )

    def unpin_all_but(self, slots: Iterable[native.Slot]) -> None:
        kept = {slot.id for slot in slots}
        for identity in self._registrations.keys() - kept:
            self._registrations.pop(identity).release()

    def order_after_producers(self, devices: Iterable[torch.device]) -> None:
        """Makes later copies wait for all that the calling thread's streams have queued."""
        for device in devices:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))

    @contextlib.contextmanager
    def side_stream(self, device: torch.device) -> Iterator[None]:
        """Makes the side stream of a GPU the current one. For another device it does nothing."""
        if device not in self._streams:
            yield
            return
        # Without the device guard, leaving the stream would make a context on the default GPU.
        with torch.cuda.device(device), torch.cuda.stream(self._streams[device]):
            yield

    def start(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Queues (target, source) copies. The caller keeps both alive until `finish` returns."""
        for device in self._streams:
            with self.side_stream(device):
                for target, source in copies:
                    if source.device == device:
                        # torch would apply a conjugate or negative flag on the host, before the
                        # asynchronous copy had arrived, so it is applied on the device first.
                        copy_bits(target, source.resolve_conj().resolve_neg(), non_blocking=True)

    def finish(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()
