"""Sends a save's tensors straight to storage, when the stager has no memory for a slot."""

from collections.abc import Iterator, Mapping

import torch

from stoker._checkpoint.state.tensors import copy_bits
from stoker._native import checkpoint as native

_SLICE_BYTES = 4 << 20


def write_through(save: native.Save, tensors: Mapping[int, torch.Tensor]) -> None:
    """`tensors` has the tensors that are not empty, by their positions in the plan."""
    slices: Iterator[torch.Tensor] = iter(())
    current = torch.empty(0)

    def more(index: int, offset: int) -> tuple[int, int]:
        # `current` keeps the bytes alive until the next call.
        nonlocal slices, current
        if offset == 0:
            slices = _dense_slices(tensors[index].detach())
        current = next(slices)
        return current.data_ptr(), current.nbytes

    save.write_through(more)


def _dense_slices(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements in row-major order and in host memory, with only a little copied at once."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        yield tensor
    elif tensor.nbytes <= _SLICE_BYTES:
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        copy_bits(dense, tensor)
        yield dense
    else:
        rows = _SLICE_BYTES * len(tensor) // tensor.nbytes
        for start in range(0, len(tensor), rows or 1):
            yield from _dense_slices(tensor[start : start + rows] if rows else tensor[start])
