"""Chooses the memory that each saved tensor is read into, and reads them.

A *fill* reads into a tensor that the state already has. A *request* asks for a tensor whose memory
is chosen later, once all fills are known, so that it can share memory as it did when saved.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stoker import OutOfMemory
from stoker._checkpoint.accelerator import streams, uploads
from stoker._checkpoint.state import buffers
from stoker._checkpoint.state.objects import Path, show
from stoker._checkpoint.state.shards import (
    ShardFinder,
    empty_beside,
    empty_sharded_tensor,
    is_dtensor,
    is_sharded,
)
from stoker._checkpoint.state.tensors import copy_bits, dtype_named, is_dense, reach
from stoker._native import checkpoint as native

from .aliasing import (
    Fill,
    Firmness,
    distinct,
    giving_way,
    is_allocated,
    is_expanded,
    lies_as_saved,
    overlaps,
    saved_alike,
    saved_together,
    span_of,
    storage_start,
    unexpanded,
    view_of,
)
from .array_memory import ArrayMemory
from .tree import Read, SavedTensor, Source

# Casts, and reads that only verify, pass through a buffer of this size, or of the largest tensor's.
_BOUNCE_BYTES = 64 << 20


@dataclass(slots=True)
class Request:
    """A tensor whose memory is chosen once all fills are known. Calling it gives the tensor."""

    saved: SavedTensor
    path: Path
    device: torch.device
    dtype: torch.dtype
    offered: Any = None  # A tensor to use if nothing else needs its memory.
    like: Any = None  # A tensor whose sharding, and strides if the shapes agree, a new one takes.
    detached: bool = False
    private: bool = False  # It may share memory with other private copies, never with the state.
    result: Any = None

    def __call__(self) -> Any:
        return self.result


@dataclass(slots=True)
class _BufferFill:
    """A large array or bytearray of the state, and the copy that is read first if it overlaps."""

    saved: SavedTensor
    target: Any
    copy: Any = None


class Destinations:
    """Gathers every read of one restore. No tensor is written before `read`."""

    def __init__(
        self, source: Source, shards: ShardFinder, is_readable: Callable[[Path], bool]
    ) -> None:
        self._source = source
        self._shards = shards
        self._storages: dict[int, list[Fill]] = {}
        self._requests: list[Request] = []
        self._fallbacks: list[tuple[Fill, Request]] = []
        self._views: dict[Any, Any] = {}
        self._filled_storages: dict[Any, torch.UntypedStorage] = {}
        self._templates: list[torch.Tensor] = []
        self._buffers: list[Read] = []
        self._buffer_fills: list[_BufferFill] = []
        self._new_memory: list[torch.Tensor] = []
        self.arrays = ArrayMemory(self._templates, is_readable)

    def _pieces(self, tensor: Any, path: Path) -> Sequence[tuple[Any, torch.Tensor]]:
        if is_dense(tensor):
            return [(None, tensor)] if tensor.numel() else []
        return self._shards.find(tensor, path).pieces

    def add_fill(self, saved: SavedTensor, tensor: Any, path: Path, private: bool = False) -> None:
        """Has `saved` read into a dense or sharded `tensor` of its shape."""
        for offsets, memory in self._pieces(tensor, path):
            fill = Fill(saved, offsets, memory, path)
            self._storages.setdefault(storage_start(memory), []).append(fill)
            self._templates.append(memory)
        if is_dtensor(tensor):
            self._templates.append(tensor)
        self._note_view(saved, tensor, private)

    def add_buffer(self, saved: SavedTensor, buffer: Any) -> None:
        """Has `saved` read into a new array or byte string, after all tensors."""
        self._buffers.append(Read(saved, None, buffers.as_tensor(buffer)))
        self._new_memory.append(self._buffers[-1].target)

    def fill_buffer(self, saved: SavedTensor, target: Any, path: Path) -> Callable[[], Any]:
        """Has `saved` put in the state's array or bytearray, unless that would spoil a value."""
        fill = _BufferFill(saved, target)
        self._buffer_fills.append(fill)

        def build() -> Any:
            is_filled = fill.copy is None or self.arrays.fill(target, fill.copy, path)
            return target if is_filled else fill.copy

        return build

    def _place_buffers(self) -> None:
        for fill in self._buffer_fills:
            if self.arrays.reserve(fill.target):
                self._buffers.append(Read(fill.saved, None, buffers.as_tensor(fill.target)))
            else:
                fill.copy = copy.copy(fill.target)
                self.add_buffer(fill.saved, fill.copy)

    def _note_view(self, saved: SavedTensor, tensor: Any, private: bool) -> None:
        """Remembers `tensor`, so that what shared its storage when saved can do so again."""
        if "storage" not in saved.about:
            return
        self._views.setdefault((view_of(saved), private), tensor)
        if is_dense(tensor) and lies_as_saved(saved, tensor):
            key = saved.rank, saved.about["storage"], tensor.device, private
            self._filled_storages.setdefault(key, tensor.untyped_storage())

    def request(self, request: Request) -> Callable[[], Any]:
        self._requests.append(request)
        return request

    def fill_or_replace(
        self, fallback: Request, tensor: torch.Tensor, firmness: Firmness
    ) -> Callable[[], Any]:
        """As `add_fill`, but `fallback` gets new memory if another tensor needs `tensor`'s."""
        fallback.result = tensor
        fill = Fill(fallback.saved, None, tensor, fallback.path, firmness)
        self._fallbacks.append((fill, fallback))
        if tensor.numel():
            self._storages.setdefault(storage_start(tensor), []).append(fill)
        return fallback

    def resolve_shared_memory(self) -> None:
        """Decides which tensors given to `fill_or_replace` are replaced."""
        losers: set[int] = set()
        for fills in self._storages.values():
            if len(fills) > 1 and self._source.exact:
                losers |= giving_way(fills)
                fills[:] = [fill for fill in fills if id(fill) not in losers]
        self._storages = {start: fills for start, fills in self._storages.items() if fills}
        for fill, fallback in self._fallbacks:
            if id(fill) in losers:
                self._requests.append(fallback)
            else:
                self._templates.append(fill.memory)
                self._note_view(fill.saved, fill.memory, private=False)

    def fills(self) -> list[Fill]:
        return [fill for fills in self._storages.values() for fill in fills]

    def conflicts(self) -> list[str]:
        """A message for each fill of memory that cannot hold what was saved."""
        found = []
        for start, fills in self._storages.items():
            for fill in fills:
                if start <= 0 or (fill.memory.is_cpu and not is_allocated(fill.memory)):
                    found.append(f"{show(fill.path)}: its memory in the state has been freed")
                elif is_expanded(fill.memory) and not saved_alike(fill):
                    found.append(
                        f"{show(fill.path)}: expanded in the state, so that its elements share "
                        "memory, but not in the checkpoint"
                    )
            if len(fills) > 1 and self._source.exact:
                found += [
                    f"{show(first.path)} and {show(second.path)}: share memory in the state, but "
                    "not in the checkpoint"
                    for first, second in overlaps(fills)
                ]
        return found

    def check(self) -> None:
        """Reads what is bound for the state's own tensors to verify it, and writes none of them."""
        reads = [Read(saved, offsets, memory) for saved, offsets, memory, *_ in self.fills()]
        reads += [Read(f.saved, None, buffers.as_tensor(f.target)) for f in self._buffer_fills]
        for request in self._requests:
            if request.offered is not None:
                pieces = self._pieces(request.offered, request.path)
                reads += [Read(request.saved, offsets, memory) for offsets, memory in pieces]
        if reads:
            self._read_through_buffer(reads, deliver=False)

    def read(self) -> None:
        """Gives memory to the requests, and then reads every tensor."""
        try:
            self._allocate()
            self._place_buffers()
        except (RuntimeError, MemoryError) as error:
            raise OutOfMemory(f"the saved tensors cannot be given memory: {error}") from error
        _prefer_huge_pages(self._new_memory)
        direct: list[Read] = []
        uploaded: list[Read] = []
        bounced: list[Read] = []
        for fills in self._storages.values():
            for saved, offsets, memory, *_ in fills if len(fills) == 1 else distinct(fills):
                read, dtype = unexpanded(Read(saved, offsets, memory)), dtype_named(saved.dtype)
                plain = memory.is_cpu and not (memory.is_conj() or memory.is_neg())
                if plain and memory.dtype is dtype:
                    direct.append(read)
                else:
                    (uploaded if uploads.can_fill(memory, dtype) else bounced).append(read)
        streams.await_pinned(read.target for read in (*direct, *bounced))
        self._source.read(direct)
        uploads.fill(
            [read.target for read in uploaded],
            lambda hosts: self._source.read(
                [uploaded[at]._replace(target=hosts[at]) for at in hosts]
            ),
        )
        if bounced:
            self._read_through_buffer(bounced)
        if self._buffers:
            self._source.read(self._buffers)
            # A bytearray cannot be resized while there is a view of it.
            self._buffers.clear()
        self._new_memory.clear()
        torch.autograd.graph.increment_version(self._templates)

    def _read_through_buffer(self, reads: list[Read], deliver: bool = True) -> None:
        sizes = [read.target.numel() * dtype_named(read.saved.dtype).itemsize for read in reads]
        room = max(*sizes, min(_BOUNCE_BYTES, sum(sizes)))
        buffer = torch.empty(room, dtype=torch.uint8, device="cpu")
        _prefer_huge_pages([buffer])
        batch: list[tuple[Read, torch.Tensor]] = []
        used = 0

        def flush() -> None:
            self._source.read([read for read, _ in batch])
            for read, target in batch if deliver else ():
                if target.dtype is read.target.dtype:
                    copy_bits(target, read.target)
                else:
                    target.detach().copy_(read.target)
            batch.clear()

        for read, size in zip(reads, sizes, strict=True):
            if used + size > len(buffer):
                flush()
                used = 0
            part = buffer[used : used + size].view(dtype_named(read.saved.dtype))
            batch.append((read._replace(target=part.view(read.target.shape)), read.target))
            used += -(-size // 64) * 64
        flush()

    def _allocate(self) -> None:
        sharing: dict[Any, list[Request]] = {}
        for request in self._requests:
            saved = request.saved
            if request.offered is not None and self._is_free(request):
                request.result = request.offered
                self.add_fill(saved, request.result, request.path)
            elif "offset" in saved.about and not is_sharded(request.like) and not _casts(request):
                key = saved.rank, saved.about["storage"], request.device, request.private
                sharing.setdefault(key, []).append(request)
            else:
                self._adopt(request, _new_tensor(request))
                self._new_memory += (m for _, m in self._pieces(request.result, request.path))
        for key, requests in sharing.items():
            self._allocate_together(requests, self._filled_storages.get(key))

    def _is_free(self, request: Request) -> bool:
        """Whether the tensor that `request` offers can be filled without spoiling another."""
        for offsets, memory in self._pieces(request.offered, request.path):
            fill = Fill(request.saved, offsets, memory, request.path)
            start = storage_start(memory)
            if start <= 0 or (is_expanded(memory) and not saved_alike(fill)):
                return False
            # A storage may be shared only as it was when saved, or one value would hide another.
            if start in self._storages and not saved_together(self._storages[start][0], fill):
                return False
        return True

    def _allocate_together(
        self, requests: list[Request], storage: torch.UntypedStorage | None
    ) -> None:
        """Gives views of one saved storage one storage: the state's own, if it has room."""
        spans = [span_of(request.saved) for request in requests]
        low = 0
        if storage is None or storage.nbytes() < max(end for _, end in spans):
            low, storage = min(start for start, _ in spans) // 16 * 16, None
        for request in requests:
            saved = request.saved
            twin = self._views.get((view_of(saved), request.private))
            if twin is not None and is_dense(twin) and twin.device == request.device:
                same = (type(twin) is torch.nn.Parameter, twin.requires_grad) == _flags(request)
                request.result = twin if same else _with_flags(twin.detach(), request)
                continue
            if storage is None:
                size = max(end for _, end in spans) - low
                self._new_memory.append(torch.empty(size, dtype=torch.uint8, device=request.device))
                storage = self._new_memory[-1].untyped_storage()
            offset = (saved.about["offset"] - low) // request.dtype.itemsize
            tensor = torch.empty(0, dtype=request.dtype, device=request.device)
            self._adopt(request, tensor.set_(storage, offset, saved.shape, saved.about["strides"]))

    def _adopt(self, request: Request, tensor: Any) -> None:
        request.result = _with_flags(tensor, request)
        self.add_fill(request.saved, request.result, request.path, request.private)


def _casts(request: Request) -> bool:
    return request.dtype is not dtype_named(request.saved.dtype)


def _flags(request: Request) -> tuple[bool, bool]:
    about = {} if request.detached else request.saved.about
    return "parameter" in about, "requires_grad" in about


def _with_flags(tensor: Any, request: Request) -> Any:
    parameter, requires_grad = _flags(request)
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _new_tensor(request: Request) -> Any:
    saved, like = request.saved, request.like
    if is_dtensor(like):
        return empty_beside(like, saved.shape, request.dtype, saved.about.get("sharded"))
    if is_sharded(like) and tuple(like.shape) == saved.shape:
        return empty_sharded_tensor(like, request.dtype)
    if like is not None and is_dense(like) and like.shape == saved.shape:
        return torch.empty_like(like, dtype=request.dtype, device=request.device)
    if "strides" in saved.about:
        strides = saved.about["strides"]
        return torch.empty_strided(saved.shape, strides, dtype=request.dtype, device=request.device)
    return torch.empty(saved.shape, dtype=request.dtype, device=request.device)


def _prefer_huge_pages(new: list[torch.Tensor]) -> None:
    """Page faults are most of the cost of reading into new memory, and this makes them few."""
    native.prefer_huge_pages([(each.data_ptr(), each.nbytes) for each in new if _is_block(each)])


def _is_block(tensor: torch.Tensor) -> bool:
    """Whether it is host memory with no gaps, so that a read will touch all of its pages."""
    return tensor.is_cpu and (
        tensor.is_contiguous() or reach(tensor.shape, tensor.stride()) == tensor.numel()
    )
