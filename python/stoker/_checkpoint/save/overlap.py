"""Finds out whether a tensor was changed between `save` and the end of its overlapped copy.

PyTorch's version counter misses writes through `.data`, NumPy views and fused kernels. So host
memory is watched by the kernel, and other memory is digested at `save` and again as it is copied.
"""

import contextlib
import ctypes
from collections.abc import Sequence

import torch

from . import device_digest
from .layout import Transfer
from .page_watch import PageWatch, whole_pages

# Copying a smaller tensor at once is quicker than watching it.
_SMALLEST_WATCHED = 64 << 10


class OverlapGuard:
    """Guards the copies of one save that it can, and lists the others, which must be made at once.

    Attributes:
        refused: The transfers that it cannot guard.
        host: The guarded transfers from host memory, which the caller makes.
        device: The guarded transfers from other memory, which `copy_from_device` makes.
    """

    def __init__(self, transfers: Sequence[Transfer], tensors: Sequence[torch.Tensor]) -> None:
        self.refused: list[Transfer] = []
        self.host: list[Transfer] = []
        self.device: list[Transfer] = []
        # An alias keeps the memory alive even if the parameter is given other memory.
        self._sources = {each.tensor: tensors[each.tensor].detach() for each in transfers}
        self._pages: PageWatch | None = None
        # Only a host tensor's whole pages can be watched. The bytes before and after those are kept
        # here, to be compared with the copy.
        self._watched: dict[int, tuple[range, bytes, bytes]] = {}
        self._digests: dict[int, list[torch.Tensor]] = {}
        self._copied_digests: dict[int, list[torch.Tensor]] = {}
        if any(each.direct for each in transfers):
            with contextlib.suppress(OSError):
                self._pages = PageWatch()
        try:
            for transfer in transfers:
                if self._sources[transfer.tensor].is_cpu:
                    (self.host if self._watch(transfer) else self.refused).append(transfer)
                else:
                    (self.device if self._digest(transfer) else self.refused).append(transfer)
        except BaseException:
            self.close()
            raise

    def _watch(self, transfer: Transfer) -> bool:
        source = self._sources[transfer.tensor]
        if self._pages is None or not transfer.direct or source.nbytes < _SMALLEST_WATCHED:
            return False
        # Other processes and devices write without going through this process's page tables.
        if source.is_shared() or (torch.cuda.is_initialized() and source.is_pinned()):
            return False
        start, size = source.data_ptr(), source.nbytes
        pages = whole_pages(start, size)
        try:
            self._pages.add(pages)
        except OSError:
            return False
        head = ctypes.string_at(start, pages.start - start)
        tail = ctypes.string_at(pages.stop, start + size - pages.stop)
        self._watched[transfer.tensor] = pages, head, tail
        return True

    def _digest(self, transfer: Transfer) -> bool:
        source = self._sources[transfer.tensor]
        if not device_digest.works_on(source.device):
            return False
        pieces = device_digest.pieces(source)
        self._digests[transfer.tensor] = [part for p in pieces for part in device_digest.digest(p)]
        return True

    def devices(self) -> set[torch.device]:
        return {self._sources[transfer.tensor].device for transfer in self.device}

    def copy_from_device(
        self, device: torch.device, slot: torch.Tensor, offsets: Sequence[int]
    ) -> None:
        """Copies on the current stream, which a CUDA caller must then wait for."""
        for index, item, _ in self.device:
            if (source := self._sources[index]).device != device:
                continue
            at = offsets[item]
            digests = self._copied_digests[index] = []
            for piece in device_digest.pieces(source):
                # Nothing else can write to this, so the digest is of the very bytes in the slot.
                private = piece.clone()
                slot[at : at + len(piece)].copy_(private, non_blocking=source.is_cuda)
                digests += device_digest.digest(private)
                at += len(piece)
                del private

    def changed_on(self, device: torch.device) -> int | None:
        """The index of a tensor that changed, or None. Call it on `copy_from_device`'s stream."""

        def differ(indices: Sequence[int]) -> bool:
            before, copied = (
                torch.cat([part for index in indices for part in digests[index]])
                for digests in (self._digests, self._copied_digests)
            )
            return not torch.equal(before, copied)

        there = [index for index in self._digests if self._sources[index].device == device]
        return next(index for index in there if differ([index])) if differ(there) else None

    def changed_on_host(self, slot: int, offsets: Sequence[int]) -> int | None:
        """The index of a tensor that changed before its copy to the address `slot`, or None."""
        for index, item, _ in self.host:
            assert self._pages is not None
            pages, head, tail = self._watched[index]
            start = slot + offsets[item]
            if (
                self._pages.was_written(pages)
                or ctypes.string_at(start, len(head)) != head
                or ctypes.string_at(start + len(head) + len(pages), len(tail)) != tail
            ):
                return index
        return None

    def close(self) -> None:
        if self._pages is not None:
            self._pages.close()
            self._pages = None
