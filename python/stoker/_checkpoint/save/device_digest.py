"""Digests of a tensor's bytes that are made on its own device, at the speed of its memory."""

import ctypes
import functools
from collections.abc import Iterator, Sequence

import torch

from stoker._checkpoint.accelerator import copies
from stoker._checkpoint.state.tensors import dense_bytes, is_dense_run, slices
from stoker._native import checkpoint as native

# The count is odd, so that adding the same amount to each word of a row changes the row's sum.
_ROW_WORDS = 1021
_ROW_BYTES = 8 * _ROW_WORDS
# The most that one digest covers.
PIECE_BYTES = 16384 * _ROW_BYTES


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover `tensor` in row-major order. Those that `digest` must copy are small."""
    is_read_in_place = is_dense_run(tensor) and not tensor.storage_offset() * tensor.itemsize % 8
    return slices(tensor, PIECE_BYTES if is_read_in_place else copies.SLICE_BYTES)


def digest(piece: torch.Tensor) -> list[torch.Tensor]:
    """The sums of the rows and of the columns of its 64-bit words, then the bytes left over."""
    data = dense_bytes(piece)
    in_rows = len(data) - len(data) % _ROW_BYTES
    parts = []
    if in_rows:
        aligned = data.clone() if data.storage_offset() % 8 else data
        grid = aligned[:in_rows].view(torch.int64).view(-1, _ROW_WORDS)
        parts = [grid.sum(1).view(torch.uint8), grid.sum(0).view(torch.uint8)]
    return [*parts, data[in_rows:].clone()] if in_rows < len(data) else parts


def digest_on_host(runs: Sequence[tuple[int, int]]) -> list[bytes]:
    """What `digest` gives for the bytes at each (address, size), which several threads read."""
    return [
        sums + ctypes.string_at(address + size - size % _ROW_BYTES, size % _ROW_BYTES)
        for sums, (address, size) in zip(native.sum_words(runs, _ROW_WORDS), runs, strict=True)
    ]


def fetch(digests: torch.Tensor) -> bytes:
    host = digests.cpu()
    return ctypes.string_at(host.data_ptr(), host.nbytes)


@functools.cache
def works_on(device: torch.device) -> bool:
    """Whether the device has exact sums of 64-bit integers, which some accelerators lack."""
    sample = (torch.arange(2 * _ROW_BYTES, device="cpu") % 251).to(torch.uint8)
    try:
        return all(
            map(torch.equal, (part.cpu() for part in digest(sample.to(device))), digest(sample))
        )
    except torch.OutOfMemoryError:  # That says nothing about the device, and is not remembered.
        raise
    except (RuntimeError, TypeError):
        return False
