"""Sends a save's tensors straight to storage, when the stager has no memory for a slot."""

from collections.abc import Iterator, Mapping

import torch

from stoker._checkpoint.accelerator import copies
from stoker._checkpoint.state.tensors import copy_bits, is_dense_run, slices
from stoker._native import checkpoint as native

_SLICE_BYTES = 4 << 20


def write_through(save: native.Save, tensors: Mapping[int, torch.Tensor]) -> None:
    """`tensors` has the tensors that are not empty, by their positions in the plan."""
    remaining: Iterator[torch.Tensor] = iter(())
    current = torch.empty(0)

    def more(index: int, offset: int) -> tuple[int, int]:
        # `current` keeps the bytes alive until the next call.
        nonlocal remaining, current
        if offset == 0:
            remaining = _dense_slices(tensors[index].detach())
        current = next(remaining)
        return current.data_ptr(), current.nbytes

    save.write_through(more)


def _dense_slices(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements in row-major order and in host memory, with only a little copied at once."""
    if tensor.is_cpu and is_dense_run(tensor):
        yield tensor
        return
    for part in slices(tensor, _SLICE_BYTES):
        dense = torch.empty(part.shape, dtype=part.dtype, device="cpu")
        try:
            copy_bits(dense, part)
        except torch.OutOfMemoryError:
            copy_bits(dense, copies.on_host(part))
        yield dense
