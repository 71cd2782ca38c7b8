"""Digests that stand for a rank's replicas, and cost far less than a copy of them."""

import ctypes
import hashlib
from typing import NamedTuple

import torch

from .aliasing import reach
from .layout import Form, Ranks, originals
from .tensors import as_bits

# A sample has about this many elements or more, so small states are compared whole.
_LEAST_ELEMENTS = 1 << 16
_LEAST_ELEMENTS_OF_A_TENSOR = 16
_WIDEST_STRIDE = 1021
# Up to this size, it is quicker to digest host memory whole than to have torch take a slice of it.
_SMALL_BYTES = 2048


class _Slice(NamedTuple):
    """The elements that one tensor adds to a sample."""

    tensor: int  # Its index in the capture.
    size: tuple[int]
    stride: tuple[int]
    solid: bool  # Whether its elements fill one run of memory, a row after a row.


class Sample:
    """Which elements of some replicas are compared. It is the same on ranks that agree."""

    def __init__(self, form: Form, indices: list[int], same_as: dict[int, int]) -> None:
        def name(index: int) -> str:
            return repr((form.tensor_paths[index], form.places[index].offsets))

        self._outline = hashlib.sha256()
        self._slices: dict[tuple[torch.dtype, torch.device], list[_Slice]] = {}
        self._small: list[int] = []
        self._small_sizes: list[int] = []
        lazy = set(form.lazy)
        widest = sum(form.shapes[index].numel() for index in indices) // _LEAST_ELEMENTS
        for index in sorted(indices, key=name):
            shape, strides, dtype = form.shapes[index], form.strides[index], form.dtypes[index]
            described = name(index), name(same_as.get(index, index)), shape, strides, dtype
            self._outline.update(repr(described).encode(errors="backslashreplace"))
            if index in same_as or not (count := shape.numel()):
                continue
            # Less than a row, so that every row is sampled: an embedding may differ in only one.
            row = count // shape[0] if len(shape) > 1 else count
            limits = row - 1, count // _LEAST_ELEMENTS_OF_A_TENSOR, widest, _WIDEST_STRIDE
            stride = max(1, min(limits))
            by_rows = len(shape) < 2 or strides[0] == row
            solid = by_rows and reach(shape, strides) == count and 0 not in strides
            is_host_memory = solid and form.devices[index].type == "cpu" and index not in lazy
            if is_host_memory and count * dtype.itemsize <= _SMALL_BYTES:
                self._small.append(index)
                self._small_sizes.append(count * dtype.itemsize)
                continue
            self._slices.setdefault((dtype, form.devices[index]), []).append(
                _Slice(index, (-(-count // stride),), (stride,), solid)
            )

    def digest(self, tensors: list[torch.Tensor]) -> bytes:
        digest = self._outline.copy()
        addresses = map(torch.Tensor.data_ptr, map(tensors.__getitem__, self._small))
        digest.update(b"".join(map(ctypes.string_at, addresses, self._small_sizes)))
        with torch.no_grad():
            for (dtype, _), slices in self._slices.items():
                parts = [
                    tensors[index].as_strided(size, stride)
                    if solid
                    else tensors[index].reshape(-1)[:: stride[0]]
                    for index, size, stride, solid in slices
                ]
                if dtype not in (torch.float32, torch.bfloat16, torch.float16):
                    parts = list(map(as_bits, parts))  # Not every dtype can be concatenated.
                joined = torch.cat(parts).cpu()
                digest.update((ctypes.c_char * joined.nbytes).from_address(joined.data_ptr()))
        return digest.hexdigest().encode()


def samples(form: Form) -> dict[Ranks, Sample]:
    """A sample for each set of ranks with which this one has replicas in common."""
    indices: dict[Ranks, list[int]] = {}
    for index, place in form.places.items():
        if len(place.replicas) > 1:
            indices.setdefault(place.replicas, []).append(index)
    same_as = originals(form) if indices else {}
    return {ranks: Sample(form, members, same_as) for ranks, members in indices.items()}
