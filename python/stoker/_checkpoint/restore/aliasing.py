"""Which tensors share memory, in the state being filled and in the checkpoint."""

import enum
from typing import Any, NamedTuple

import torch

from stoker._checkpoint.state.objects import Path
from stoker._checkpoint.state.tensors import dtype_named, reach

from .tree import Read, SavedTensor


class Firmness(enum.IntEnum):
    """Which tensor keeps the memory that two share in the state, but not in the checkpoint."""

    LOOSE = 0  # In a plain container. It gives way to any other, and is replaced.
    STATE_DICT = 1  # It gives way to a module, but nothing says which of two state dicts is live.
    FIRM = 2  # A module's, or one that the script would not see replaced.


class Fill(NamedTuple):
    """Memory that a saved tensor, or a piece of one, is to be read into."""

    saved: SavedTensor
    offsets: tuple[int, ...] | None
    memory: torch.Tensor
    path: Path
    firmness: Firmness = Firmness.FIRM


def storage_start(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize


def is_allocated(tensor: torch.Tensor) -> bool:
    """Whether its storage still reaches to its last element. FSDP shrinks storages to free them."""
    if not tensor.storage_offset():
        return True
    end = (tensor.storage_offset() + reach(tensor.shape, tensor.stride())) * tensor.itemsize
    return bool(end <= tensor.untyped_storage().nbytes())


def span_of(saved: SavedTensor) -> tuple[int, int]:
    """The first byte that `saved` covered in its storage, and the one after its last."""
    start = saved.about["offset"]
    extent = reach(saved.shape, saved.about["strides"]) if all(saved.shape) else 0
    return start, start + extent * dtype_named(saved.dtype).itemsize


def view_of(saved: SavedTensor) -> Any:
    """A key that is equal for tensors that were the very same view when they were saved."""
    about = saved.about
    strides = tuple(about.get("strides", ()))
    return saved.rank, about["storage"], about.get("offset"), saved.dtype, saved.shape, strides


def lies_as_saved(saved: SavedTensor, tensor: torch.Tensor) -> bool:
    """Whether `tensor` covers the same bytes of its storage as `saved` did, in the same order."""
    return (
        saved.about.get("offset") == tensor.storage_offset() * tensor.itemsize
        and tuple(saved.about["strides"]) == tensor.stride()
        and dtype_named(saved.dtype) is tensor.dtype
    )


def is_expanded(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def saved_alike(fill: Fill) -> bool:
    """Whether the saved tensor was expanded along the same dimensions as the one to fill is."""
    strides = fill.saved.about.get("strides")
    return strides is not None and [not s for s in strides] == [not s for s in fill.memory.stride()]


def unexpanded(read: Read) -> Read:
    """Narrows a read into an expanded tensor, so that each element of memory is written once."""
    target = read.target
    if not is_expanded(target):
        return read
    sizes = [size if step else 1 for size, step in zip(target.shape, target.stride(), strict=True)]
    offsets = read.offsets or (0,) * target.ndim
    return Read(read.saved, offsets, target.detach().as_strided(sizes, target.stride()))


def distinct(fills: list[Fill]) -> list[Fill]:
    """Drops the fills that repeat an earlier one's view."""
    views: dict[Any, Fill] = {}
    for fill in fills:
        memory = fill.memory
        views.setdefault((memory.data_ptr(), memory.dtype, memory.shape, memory.stride()), fill)
    return list(views.values())


def overlaps(fills: list[Fill]) -> list[tuple[Fill, Fill]]:
    """Finds tensors of one storage that overlap in the state as they did not when saved."""
    found = []
    last, end = fills[0], 0
    for fill in sorted(fills, key=lambda fill: fill.memory.data_ptr()):
        memory = fill.memory
        start, extent = memory.data_ptr(), reach(memory.shape, memory.stride())
        # Those with gaps, such as two columns of a matrix, may only interleave.
        solid = extent <= memory.numel()
        collides = start < end and (solid or start == last.memory.data_ptr())
        if collides and fill is not last and not saved_together(last, fill):
            found.append((last, fill))
        stop = start + (extent if solid else 1) * memory.itemsize
        if stop > end:
            last, end = fill, stop
    return found


def giving_way(fills: list[Fill]) -> set[int]:
    """The `id` of each fill of one storage that must go, for the rest to be carried out."""
    gone: set[int] = set()
    while len(fills := [fill for fill in fills if id(fill) not in gone]) > 1:
        losers = {
            id(fill)
            for pair in overlaps(fills)
            for fill, rival in (pair, pair[::-1])
            if fill.firmness is Firmness.LOOSE or fill.firmness < rival.firmness
        }
        if not losers:
            break
        gone |= losers
    return gone


def saved_together(a: Fill, b: Fill) -> bool:
    """Whether two fills lay in one storage when saved, and in the same relation as now."""
    first, second = a.saved.about, b.saved.about
    if "storage" not in first or first["storage"] != second.get("storage"):
        return False
    if "offset" not in first or "offset" not in second:
        return True
    return view_of(a.saved) == view_of(b.saved) or (
        first["offset"] - second["offset"] == a.memory.data_ptr() - b.memory.data_ptr()
        and all(tuple(c.saved.about["strides"]) == c.memory.stride() for c in (a, b))
    )
