"""Copies a captured state into a slot and seals it, at once or beside the next training step."""

import contextlib
import threading
from array import array
from collections.abc import Iterator, Sequence

import torch

from stoker import InvalidArgument
from stoker._native import checkpoint as native

from .capture import Capture
from .cuda import CudaCopier
from .layout import Layout, Transfer
from .objects import show
from .tensors import copy_bits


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
def _filling(save: native.Save) -> Iterator[native.Slot]:
    """Gives the slot of `save`, and aborts it on any exception."""
    slot = save.slot
    assert slot is not None
    try:
        yield slot
    except BaseException as error:
        save.abort(str(error) or type(error).__name__)
        raise


class Staging:
    """Fills the slots of one writer, one save at a time."""

    def __init__(self, writer: native.Writer) -> None:
        self._writer = writer
        self._cuda = CudaCopier()
        self._thread: threading.Thread | None = None
        self._failure: tuple[native.Save, Exception] | None = None

    def stage(
        self, save: native.Save, layout: Layout, capture: Capture, addresses: Sequence[int]
    ) -> None:
        """Seals or aborts `save`: before returning, or before `fence` does if some copies wait."""
        with _filling(save) as slot:
            now = _Batch(layout.now, layout.offsets, capture.tensors, addresses, slot)
            later = _Batch(layout.later, layout.offsets, capture.tensors, addresses, slot)
            self._prepare_cuda(slot, now.cuda + later.cuda)
            self._copy(save, now, threads=0)
            if layout.later:
                # An alias keeps the memory alive even if the parameter is given other memory.
                aliases = {index: capture.tensors[index].detach() for index, _, _ in layout.later}
                watched = [
                    (alias, alias._version, show(capture.tensor_paths[index]))
                    for index, alias in aliases.items()
                    if not alias.is_inference() and capture.tensors[index]._base is None
                ]
                self._thread = threading.Thread(
                    target=self._finish, args=(save, later, watched, aliases), name="stoker-overlap"
                )
                self._thread.start()
            else:
                save.seal()

    def stage_tensors(
        self, save: native.Save, offsets: Sequence[int], tensors: Sequence[torch.Tensor]
    ) -> None:
        """Copies one dense tensor to each of a plan's `offsets`, and seals or aborts `save`."""
        with _filling(save) as slot:
            transfers = [
                Transfer(at, at, t.is_cpu and t.is_contiguous() and not (t.is_conj() or t.is_neg()))
                for at, t in enumerate(tensors)
                if t.numel()
            ]
            batch = _Batch(transfers, offsets, tensors, [t.data_ptr() for t in tensors], slot)
            self._prepare_cuda(slot, batch.cuda)
            self._copy(save, batch, threads=0)
            save.seal()

    def _prepare_cuda(
        self, slot: native.Slot, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        if devices := {source.device for _, source in copies}:
            self._cuda.unpin_all_but([*self._writer.slots(), slot])
            self._cuda.pin(slot, next(iter(devices)))
            self._cuda.order_after_producers(devices)

    def _copy(self, save: native.Save, batch: _Batch, threads: int) -> None:
        try:
            if batch.cuda:
                self._cuda.start(batch.cuda)
            save.copy(batch.direct, threads)
            for target, source in batch.other:
                copy_bits(target, source)
        finally:
            # Also after a failure: a copy still in flight would land in a slot's next save.
            if batch.cuda:
                self._cuda.finish()

    def _finish(
        self,
        save: native.Save,
        batch: _Batch,
        watched: list[tuple[torch.Tensor, int, str]],
        _keep_alive: object,
    ) -> None:
        try:
            self._copy(save, batch, threads=1)
            # An unchanged version proves nothing, but a changed one proves a broken promise.
            for tensor, version, key in watched:
                if tensor._version != version:
                    raise InvalidArgument(
                        f"step {save.step} was not saved: {key} changed while it was being copied; "
                        "with overlap, wait for the save before changing parameters or optimizer "
                        "state anywhere but in optimizer.step"
                    )
            save.seal()
        except Exception as error:
            self._failure = save, error
            save.abort(str(error))

    def fence(self) -> None:
        """Returns once no copy is reading the state. Any thread may call it."""
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join()

    def raise_failure(self, of: native.Save | None = None) -> None:
        """Raises, once, what made an overlapped copy fail; with `of`, only that save's."""
        if self._failure is not None and of in (None, self._failure[0]):
            (_, error), self._failure = self._failure, None
            raise error

    def close(self) -> None:
        self.fence()
        self._cuda.unpin_all_but(())
