"""Digests of a tensor's bytes that are made on its own device, at the speed of its memory."""

import functools
from collections.abc import Iterator

import torch

# The count is odd, so that adding the same amount to each word of a row changes the row's sum.
_ROW_WORDS = 1021
_ROW_BYTES = 8 * _ROW_WORDS
# This bounds the device memory that a checked copy needs.
_PIECE_BYTES = 8192 * _ROW_BYTES


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The bytes of `tensor` in row-major order, up to 64 MiB at a time."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    yield from flat.view(torch.uint8).split(_PIECE_BYTES)


def digest(piece: torch.Tensor) -> list[torch.Tensor]:
    """The sum of each row of 64-bit words, and the bytes that are left over, all as bytes."""
    in_rows = len(piece) - len(piece) % _ROW_BYTES
    parts = [piece[in_rows:].clone()] if in_rows < len(piece) else []
    if in_rows:
        aligned = piece.clone() if piece.storage_offset() % 8 else piece
        words = aligned[:in_rows].view(torch.int64)
        parts.append(words.view(-1, _ROW_WORDS).sum(1).view(torch.uint8))
    return parts


def grid_digest(piece: torch.Tensor) -> list[torch.Tensor]:
    """`digest`, and the sum of each column, which shows words that have moved within a row."""
    aligned = piece.clone() if piece.storage_offset() % 8 else piece
    in_rows = len(piece) - len(piece) % _ROW_BYTES
    if not in_rows:
        return digest(piece)
    columns = aligned[:in_rows].view(torch.int64).view(-1, _ROW_WORDS).sum(0)
    return [*digest(aligned), columns.view(torch.uint8)]


@functools.cache
def works_on(device: torch.device) -> bool:
    """Whether the device has exact sums of 64-bit integers, which some accelerators lack."""
    sample = (torch.arange(2 * _ROW_BYTES, device="cpu") % 251).to(torch.uint8)
    try:
        return torch.equal(digest(sample.to(device))[0].cpu(), digest(sample)[0])
    except (RuntimeError, TypeError):
        return False
