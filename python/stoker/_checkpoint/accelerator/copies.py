"""Queues copies between a device's tensor and its bytes on the host, in row-major order.

They go on the current stream, which the caller must then wait for. That is also the stream whose
cached memory serves the slices of a strided tensor. If the device has no room for one, the host
does the rearranging.
"""

import torch

from stoker._checkpoint.state.tensors import copy_bits, dense_bytes, is_dense_run, reach, slices

from . import pinning

# The most device memory that is used at a time for rearranging a tensor.
SLICE_BYTES = 16 << 20


def download(slot: torch.Tensor, offset: int, source: torch.Tensor) -> None:
    """Copies `source` to that offset in the bytes of a slot."""
    at = offset
    try:
        for part in [source] if is_dense_run(source) else slices(source, SLICE_BYTES):
            data, start = dense_bytes(part), at
            while at < start + part.nbytes:
                end = min(start + part.nbytes, at - at % pinning.PIECE_BYTES + pinning.PIECE_BYTES)
                slot[at:end].copy_(data[at - start : end - start], non_blocking=True)
                at = end
    except torch.OutOfMemoryError:
        copy_bits(shaped_like(slot[offset:], source), on_host(source))


def upload(target: torch.Tensor, source: torch.Tensor) -> None:
    """Fills `target` from a contiguous host tensor, which it may change."""
    if target.is_conj():
        target, source = target.detach().conj(), source.conj_physical_()
    if target.is_neg():
        target, source = target.detach()._neg_view(), source.neg_()
    if target.is_contiguous():
        copy_bits(target, source, non_blocking=True)
        return
    data = dense_bytes(source)
    try:
        for part in slices(target.detach(), SLICE_BYTES):
            copy_bits(part, shaped_like(data, part), non_blocking=True)
            data = data[part.nbytes :]
    except torch.OutOfMemoryError:
        copy_bits(image := on_host(target), source)
        copy_bits(_span(target), _span(image))


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, gaps and flags, for which the device allocates nothing."""
    image = _span(tensor).cpu().as_strided(tensor.shape, tensor.stride())
    image = image.conj() if tensor.is_conj() else image
    return image._neg_view() if tensor.is_neg() else image


def shaped_like(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The first of these bytes, as a contiguous tensor with the shape and dtype of `like`."""
    return data[: like.nbytes].view(like.dtype).view(like.shape)


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last, as it lies."""
    span = tensor.detach().as_strided([reach(tensor.shape, tensor.stride())], [1])
    span = span.conj() if tensor.is_conj() else span
    return span._neg_view() if tensor.is_neg() else span
