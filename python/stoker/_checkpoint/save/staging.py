"""Copies a captured state into a slot and seals it, at once or beside the next training step."""

import contextlib
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence

import torch

from stoker import InvalidArgument
from stoker._checkpoint import signals
from stoker._checkpoint.state.objects import Path, show
from stoker._checkpoint.state.tensors import copy_bits
from stoker._native import checkpoint as native

from .capture import Capture
from .cuda import CudaCopier
from .layout import Layout, Transfer
from .overlap import OverlapGuard
from .write_through import write_through

COPY_THREAD = "stoker-overlap"


class _Batch:
    """Copies that happen together. It keeps their sources alive."""

    def __init__(
        self,
        transfers: Sequence[Transfer],
        offsets: Sequence[int],
        sources: Sequence[torch.Tensor],
        addresses: Sequence[int],
        slot: native.Slot,
    ) -> None:
        self.slot = slot
        self.direct = array("Q", bytes(8 * len(offsets)))
        self.cuda: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.other: list[tuple[torch.Tensor, torch.Tensor]] = []
        memory = None
        for index, item, direct in transfers:
            if direct:
                self.direct[item] = addresses[index]
                continue
            if memory is None:
                memory = torch.frombuffer(slot.view(), dtype=torch.uint8)
            source, start = sources[index].detach(), offsets[item]
            target = memory[start : start + source.nbytes].view(source.dtype).view(source.shape)
            (self.cuda if source.is_cuda else self.other).append((target, source))


@contextlib.contextmanager
def filling(save: native.Save) -> Iterator[None]:
    """Aborts `save` on any exception."""
    try:
        yield
    except BaseException as error:
        save.abort(str(error) or type(error).__name__)
        raise


class Staging:
    """Fills the slots of one writer, one save at a time."""

    def __init__(self, writer: native.Writer) -> None:
        self._writer = writer
        self._cuda = CudaCopier()
        self._thread: threading.Thread | None = None
        # What made an overlapped copy fail.
        self.failures: dict[native.Save, Exception] = {}

    def stage(
        self,
        save: native.Save,
        layout: Layout,
        capture: Capture,
        addresses: Sequence[int],
        *,
        overlap: bool,
    ) -> None:
        """Copies the state into the slot of `save`, and seals it. Call it inside `filling`.

        With `overlap`, the tensors that only an optimizer changes are copied on a thread, which
        then seals the save. `fence` waits for that thread.
        """
        slot = save.slot
        if slot is None:
            transfers = layout.now + layout.later
            write_through(save, {item: capture.tensors[index] for index, item, _ in transfers})
            return

        def batch(transfers: Sequence[Transfer]) -> _Batch:
            return _Batch(transfers, layout.offsets, capture.tensors, addresses, slot)

        if not (overlap and layout.later):
            self._copy_now(save, batch(layout.now + layout.later))
            save.seal()
            return
        with contextlib.ExitStack() as cleanup:
            guard = OverlapGuard(layout.later, capture.tensors)
            cleanup.callback(guard.close)
            gpus = {device for device in guard.devices() if device.type == "cuda"}
            self._copy_now(save, batch(layout.now + guard.refused), gpus)
            if not (guard.host or guard.device):
                save.seal()
                return
            arguments = save, batch(guard.host), guard, layout.offsets, capture.tensor_paths
            thread = threading.Thread(target=self._finish, args=arguments, name=COPY_THREAD)
            try:
                thread.start()
            except RuntimeError:  # Python is exiting, or the process may have no more threads.
                self._finish(*arguments)
            else:
                self._thread = thread
            cleanup.pop_all()

    def stage_tensors(
        self, save: native.Save, offsets: Sequence[int], tensors: Sequence[torch.Tensor]
    ) -> None:
        """As `stage`, for an adapter's dense tensors, one for each of a plan's `offsets`."""
        slot = save.slot
        if slot is None:
            write_through(save, dict(enumerate(tensors)))
            return
        transfers = [
            Transfer(at, at, t.is_cpu and t.is_contiguous() and not (t.is_conj() or t.is_neg()))
            for at, t in enumerate(tensors)
            if t.numel()
        ]
        addresses = [tensor.data_ptr() for tensor in tensors]
        self._copy_now(save, _Batch(transfers, offsets, tensors, addresses, slot))
        save.seal()

    def _copy_now(
        self, save: native.Save, batch: _Batch, later_gpus: Iterable[torch.device] = ()
    ) -> None:
        if devices := {*later_gpus, *(source.device for _, source in batch.cuda)}:
            self._cuda.unpin_all_but([*self._writer.slots(), batch.slot])
            self._cuda.pin(batch.slot, next(iter(devices)))
            self._cuda.order_after_producers(devices)
        try:
            if batch.cuda:
                self._cuda.start(batch.cuda)
            save.copy(batch.direct)
            for target, source in batch.other:
                copy_bits(target, source)
        finally:
            # This waits even after a failure, or a copy in flight would land in the next save.
            if batch.cuda:
                self._cuda.finish()

    def _finish(
        self,
        save: native.Save,
        batch: _Batch,
        guard: OverlapGuard,
        offsets: Sequence[int],
        paths: Sequence[Path],
    ) -> None:
        """Makes the overlapped copies, and seals `save` unless a tensor changed meanwhile."""
        try:
            if (changed := self._copy_later(save, batch, guard, offsets)) is not None:
                raise InvalidArgument(
                    f"step {save.step} was not saved: {show(paths[changed])} changed while it was "
                    "being copied; with overlap, wait for the save before changing parameters or "
                    "optimizer state anywhere but in optimizer.step"
                )
            save.seal()
        except Exception as error:
            # Its traceback would keep the state and the slot alive for as long as any handle.
            self.failures[save] = error.with_traceback(None)
            save.abort(str(error))
        finally:
            guard.close()

    def _copy_later(
        self, save: native.Save, batch: _Batch, guard: OverlapGuard, offsets: Sequence[int]
    ) -> int | None:
        """Returns the index of a tensor that was changed before it had been copied."""
        changed = []
        try:
            for device in guard.devices():
                with self._cuda.side_stream(device):
                    memory = torch.frombuffer(batch.slot.view(), dtype=torch.uint8)
                    guard.copy_from_device(device, memory, offsets)
            save.copy(batch.direct, 1)
            for device in guard.devices():
                with self._cuda.side_stream(device):
                    changed.append(guard.changed_on(device))
        finally:
            self._cuda.finish()
        changed.append(guard.changed_on_host(batch.slot.address, offsets))
        return next((index for index in changed if index is not None), None)

    def fence(self) -> None:
        """Returns once no copy is reading the state. It may be interrupted and called again."""
        # A signal handler that ran during the wait may have started another copy.
        while (thread := self._thread) is not None:
            signals.join(thread)
            if self._thread is thread:
                self._thread = None

    def close(self) -> None:
        self.fence()
        self._cuda.unpin_all_but(())
