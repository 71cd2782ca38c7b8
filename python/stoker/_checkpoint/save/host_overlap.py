"""Finds out whether a host tensor was changed between `save` and the end of its overlapped copy.

PyTorch's version counter misses writes through `.data`, NumPy views and fused kernels. So the
kernel watches the memory.
"""

import contextlib
import ctypes
from collections.abc import Sequence

import torch

from stoker._checkpoint.accelerator import streams

from .layout import Transfer
from .page_watch import PageWatch, whole_pages

# Copying a smaller tensor at once is quicker than watching it.
_SMALLEST_WATCHED = 64 << 10


class HostOverlap:
    """Watches the host tensors of one save that it can. The caller makes the copies.

    Attributes:
        watched: The transfers that may be made later.
        refused: The others, which must be made at once.
    """

    def __init__(self, transfers: Sequence[Transfer], tensors: Sequence[torch.Tensor]) -> None:
        self.watched: list[Transfer] = []
        self.refused: list[Transfer] = []
        # An alias keeps the memory alive even if the parameter is given other memory.
        self._sources = {each.tensor: tensors[each.tensor].detach() for each in transfers}
        self._pages: PageWatch | None = None
        # Only a tensor's whole pages can be watched. The bytes before and after those are kept
        # here, to be compared with the copy.
        self._edges: dict[int, tuple[range, bytes, bytes]] = {}
        if any(each.direct for each in transfers):
            with contextlib.suppress(OSError):
                self._pages = PageWatch()
        try:
            for transfer in transfers:
                (self.watched if self._watch(transfer) else self.refused).append(transfer)
        except BaseException:
            self.close()
            raise

    def _watch(self, transfer: Transfer) -> bool:
        source = self._sources[transfer.tensor]
        if self._pages is None or not transfer.direct or source.nbytes < _SMALLEST_WATCHED:
            return False
        # Other processes and devices write without going through this process's page tables.
        if source.is_shared() or (streams.in_use() and source.is_pinned()):
            return False
        start, size = source.data_ptr(), source.nbytes
        pages = whole_pages(start, size)
        try:
            self._pages.add(pages)
        except OSError:
            return False
        head = ctypes.string_at(start, pages.start - start)
        tail = ctypes.string_at(pages.stop, start + size - pages.stop)
        self._edges[transfer.tensor] = pages, head, tail
        return True

    def changed(self, slot: int, offsets: Sequence[int]) -> int | None:
        """The index of a tensor that changed before its copy to the address `slot`, or None."""
        for index, item, _ in self.watched:
            assert self._pages is not None
            pages, head, tail = self._edges[index]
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
