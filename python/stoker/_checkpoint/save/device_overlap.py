"""Copies a device's tensors beside the next step, and proves that the slot has them as at `save`.

A *fingerprint* is the digest of a piece of a tensor, queued on the trainer's stream at `save`. It
therefore comes before any later write, such as that of a CUDA graph, which no hook sees. The host
digests what arrives in the slot, and the two must match.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from stoker._checkpoint.accelerator import copies

from . import device_digest
from .layout import Transfer


class _Piece(NamedTuple):
    tensor: int  # The index of the whole in the capture.
    source: torch.Tensor  # It keeps the memory alive even if the parameter is given other memory.
    offset: int  # In the slot.
    fingerprint: slice  # Within those of all the pieces.


class DeviceOverlap:
    """One save's overlapped copies from one device. Make it on the trainer's thread.

    Raises:
        torch.OutOfMemoryError: The device has no room for the fingerprints.
    """

    def __init__(
        self,
        side: torch.Stream,
        transfers: Sequence[Transfer],
        tensors: Sequence[torch.Tensor],
        offsets: Sequence[int],
    ) -> None:
        self.device = side.device
        self._side = side
        self._pieces: list[_Piece] = []
        parts: list[torch.Tensor] = []
        end = 0
        for index, item, _ in transfers:
            offset = offsets[item]
            for source in device_digest.pieces(tensors[index].detach()):
                parts += (digest := device_digest.digest(source))
                start, end = end, end + sum(map(len, digest))
                self._pieces.append(_Piece(index, source, offset, slice(start, end)))
                offset += source.nbytes
        self._fingerprints = torch.cat(parts)
        with torch.accelerator.device_index(self.device.index):
            side.wait_stream(torch.accelerator.current_stream())

    def copy(self, slot: torch.Tensor) -> int | None:
        """Fills the slot. Returns the index of a tensor that had changed since `save`, or None."""
        with torch.accelerator.device_index(self.device.index), self._side:
            try:
                # A copy to pageable memory would do this wait with the driver's buffers in hand.
                self._side.synchronize()
                fingerprints = device_digest.fetch(self._fingerprints)
                for batch in self._arrivals(slot):
                    runs = [(slot.data_ptr() + each.offset, each.source.nbytes) for each in batch]
                    for piece, found in zip(batch, device_digest.digest_on_host(runs), strict=True):
                        if found != fingerprints[piece.fingerprint]:
                            return piece.tensor
                return None
            finally:
                # A copy that was still in flight would land in a later save.
                self._side.synchronize()

    def _arrivals(self, slot: torch.Tensor) -> Iterator[list[_Piece]]:
        """Gives each batch once it is in the slot, while the next is on its way.

        No more is queued than that, since the trainer's own small copies may wait behind it.
        """
        on_the_way: list[tuple[list[_Piece], torch.Event]] = []
        batches = self._batches()
        while (batch := next(batches, None)) or on_the_way:
            if batch:
                for piece in batch:
                    copies.download(slot, piece.offset, piece.source)
                on_the_way.append((batch, self._side.record_event()))
            if len(on_the_way) > 1 or not batch:
                arrived, event = on_the_way.pop(0)
                event.synchronize()
                yield arrived

    def _batches(self) -> Iterator[list[_Piece]]:
        batch: list[_Piece] = []
        size = 0
        for piece in self._pieces:
            if batch and size + piece.source.nbytes > device_digest.PIECE_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += piece.source.nbytes
        yield batch
