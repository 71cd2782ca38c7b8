"""The memory that saved tensors are read into: the template's where it can be, otherwise new."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .objects import Path, show
from .shards import ShardFinder, empty_beside, is_dtensor, is_sharded
from .tensors import copy_bits, dtype_named, is_dense
from .tree import Read, SavedTensor, Source

# Reads for devices, and casts, pass through a buffer of this size, or of the largest tensor's.
_BOUNCE_BYTES = 64 << 20
_HUGE_PAGE = 2 << 20


class _Claim(NamedTuple):
    saved: SavedTensor
    offsets: tuple[int, ...] | None
    memory: torch.Tensor
    path: Path


@dataclass(slots=True)
class Request:
    """A tensor whose memory is chosen once all claims are known. Calling it gives the tensor."""

    saved: SavedTensor
    path: Path
    device: torch.device
    dtype: torch.dtype
    offered: Any = None  # A tensor to use if nothing else needs its memory.
    like: Any = None  # A tensor whose sharding, and strides if the shapes agree, a new one takes.
    detached: bool = False
    result: Any = None

    def __call__(self) -> Any:
        return self.result


class Destinations:
    """Gathers every read of one restore. No tensor is written before `read`."""

    def __init__(self, source: Source, shards: ShardFinder) -> None:
        self._source = source
        self._shards = shards
        self._storages: dict[int, list[_Claim]] = {}
        self._requests: list[Request] = []
        self._views: dict[Any, Any] = {}
        self._templates: list[torch.Tensor] = []

    def _pieces(self, tensor: Any, path: Path) -> Sequence[tuple[Any, torch.Tensor]]:
        if is_dense(tensor):
            return [(None, tensor)] if tensor.numel() else []
        return self._shards.find(tensor, path).pieces

    def claim(self, saved: SavedTensor, tensor: Any, path: Path) -> None:
        """Has `saved` read into a dense or sharded `tensor` of its shape."""
        for offsets, memory in self._pieces(tensor, path):
            claim = _Claim(saved, offsets, memory, path)
            self._storages.setdefault(_storage_start(memory), []).append(claim)
            self._templates.append(memory)
        if is_dtensor(tensor):
            self._templates.append(tensor)
        if "storage" in saved.about:
            self._views.setdefault(_view(saved), tensor)

    def request(self, request: Request) -> Callable[[], Any]:
        self._requests.append(request)
        return request

    def conflicts(self) -> list[str]:
        """Where the template's memory cannot hold what was saved."""
        found = []
        for start, claims in self._storages.items():
            for claim in claims:
                if start <= 0 or (claim.memory.is_cpu and not _allocated(claim.memory)):
                    found.append(f"{show(claim.path)}: its memory in the state has been freed")
                elif _expanded(claim.memory) and not _saved_alike(claim):
                    found.append(
                        f"{show(claim.path)}: expanded in the state, so that its elements share "
                        "memory, but not in the checkpoint"
                    )
            if len(claims) > 1 and self._source.exact:
                found += _overlaps(claims)
        return found

    def check(self) -> None:
        """Reads what is bound for the state's own tensors, and writes none of them."""
        claims = [claim for claims in self._storages.values() for claim in claims]
        reads = [Read(saved, offsets, memory) for saved, offsets, memory, _ in claims]
        for request in self._requests:
            if request.offered is not None:
                pieces = self._pieces(request.offered, request.path)
                reads += [Read(request.saved, offsets, memory) for offsets, memory in pieces]
        if reads:
            self._read_through_buffer(reads, deliver=False)

    def read(self) -> None:
        self._allocate()
        direct: list[Read] = []
        bounced: list[Read] = []
        for claims in self._storages.values():
            for saved, offsets, memory, _ in claims if len(claims) == 1 else _distinct(claims):
                read = Read(saved, offsets, memory)
                plain = memory.is_cpu and not (memory.is_conj() or memory.is_neg())
                same = plain and memory.dtype is dtype_named(saved.dtype)
                (direct if same else bounced).append(_unexpanded(read))
        self._source.read(direct)
        if bounced:
            self._read_through_buffer(bounced)
        torch.autograd.graph.increment_version(self._templates)

    def _read_through_buffer(self, reads: list[Read], deliver: bool = True) -> None:
        sizes = [read.target.numel() * dtype_named(read.saved.dtype).itemsize for read in reads]
        buffer = _empty(max(*sizes, min(_BOUNCE_BYTES, sum(sizes))), torch.device("cpu"))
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
                self.claim(saved, request.result, request.path)
            elif "offset" in saved.about and not is_sharded(request.like) and not _casts(request):
                key = saved.rank, saved.about["storage"], request.device
                sharing.setdefault(key, []).append(request)
            else:
                self._adopt(request, _new_tensor(request))
        for requests in sharing.values():
            self._allocate_together(requests)

    def _is_free(self, request: Request) -> bool:
        for offsets, memory in self._pieces(request.offered, request.path):
            claim = _Claim(request.saved, offsets, memory, request.path)
            start = _storage_start(memory)
            if start <= 0 or (_expanded(memory) and not _saved_alike(claim)):
                return False
            # A storage may be shared only as it was when saved, or one value would hide another.
            if start in self._storages and not _saved_together(self._storages[start][0], claim):
                return False
        return True

    def _allocate_together(self, requests: list[Request]) -> None:
        """Gives views of one saved storage one new storage."""
        spans = [_span(request.saved) for request in requests]
        low = min(start for start, _ in spans) // 16 * 16
        storage = None
        for request in requests:
            saved = request.saved
            twin = self._views.get(_view(saved))
            if twin is not None and is_dense(twin) and twin.device == request.device:
                same = (type(twin) is torch.nn.Parameter, twin.requires_grad) == _flags(request)
                request.result = twin if same else _with_flags(twin.detach(), request)
                continue
            if storage is None:
                size = max(end for _, end in spans) - low
                storage = _empty(size, request.device).untyped_storage()
            offset = (saved.about["offset"] - low) // request.dtype.itemsize
            tensor = torch.empty(0, dtype=request.dtype, device=request.device)
            self._adopt(request, tensor.set_(storage, offset, saved.shape, saved.about["strides"]))

    def _adopt(self, request: Request, tensor: Any) -> None:
        request.result = _with_flags(tensor, request)
        self.claim(request.saved, request.result, request.path)


def _storage_start(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a tensor to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _allocated(tensor: torch.Tensor) -> bool:
    if not tensor.storage_offset():
        return True
    end = (tensor.storage_offset() + _reach(tensor.shape, tensor.stride())) * tensor.itemsize
    return bool(end <= tensor.untyped_storage().nbytes())


def _span(saved: SavedTensor) -> tuple[int, int]:
    start = saved.about["offset"]
    reach = _reach(saved.shape, saved.about["strides"]) if all(saved.shape) else 0
    return start, start + reach * dtype_named(saved.dtype).itemsize


def _view(saved: SavedTensor) -> Any:
    about = saved.about
    strides = tuple(about.get("strides", ()))
    return saved.rank, about["storage"], about.get("offset"), saved.dtype, saved.shape, strides


def _expanded(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _saved_alike(claim: _Claim) -> bool:
    strides = claim.saved.about.get("strides")
    return strides is not None and [not s for s in strides] == [
        not s for s in claim.memory.stride()
    ]


def _unexpanded(read: Read) -> Read:
    target = read.target
    if not _expanded(target):
        return read
    sizes = [size if step else 1 for size, step in zip(target.shape, target.stride(), strict=True)]
    offsets = read.offsets or (0,) * target.ndim
    return Read(read.saved, offsets, target.detach().as_strided(sizes, target.stride()))


def _distinct(claims: list[_Claim]) -> list[_Claim]:
    views: dict[Any, _Claim] = {}
    for claim in claims:
        memory = claim.memory
        views.setdefault((memory.data_ptr(), memory.dtype, memory.shape, memory.stride()), claim)
    return list(views.values())


def _overlaps(claims: list[_Claim]) -> list[str]:
    """Finds tensors of one storage that overlap in the state as they did not when saved."""
    found = []
    last, end = claims[0], 0
    for claim in sorted(claims, key=lambda claim: claim.memory.data_ptr()):
        memory = claim.memory
        start, reach = memory.data_ptr(), _reach(memory.shape, memory.stride())
        # Those with gaps, such as two columns of a matrix, may only interleave.
        solid = reach <= memory.numel()
        collides = start < end and (solid or start == last.memory.data_ptr())
        if collides and claim is not last and not _saved_together(last, claim):
            found.append(
                f"{show(last.path)} and {show(claim.path)}: share memory in the state, but not "
                "in the checkpoint"
            )
        stop = start + (reach if solid else 1) * memory.itemsize
        if stop > end:
            last, end = claim, stop
    return found


def _saved_together(a: _Claim, b: _Claim) -> bool:
    first, second = a.saved.about, b.saved.about
    if "storage" not in first or first["storage"] != second.get("storage"):
        return False
    if "offset" not in first or "offset" not in second:
        return True
    return _view(a.saved) == _view(b.saved) or (
        first["offset"] - second["offset"] == a.memory.data_ptr() - b.memory.data_ptr()
        and all(tuple(c.saved.about["strides"]) == c.memory.stride() for c in (a, b))
    )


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
    if like is not None and is_dense(like) and like.shape == saved.shape:
        tensor = torch.empty_like(like, dtype=request.dtype, device=request.device)
    elif "strides" in saved.about:
        strides = saved.about["strides"]
        tensor = torch.empty_strided(
            saved.shape, strides, dtype=request.dtype, device=request.device
        )
    else:
        tensor = torch.empty(saved.shape, dtype=request.dtype, device=request.device)
    return _on_huge_pages(tensor)


def _empty(size: int, device: torch.device) -> torch.Tensor:
    return _on_huge_pages(torch.empty(size, dtype=torch.uint8, device=device))


def _on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """First touch is most of the cost of reading into new memory, and huge pages cut it."""
    if tensor.nbytes >= _HUGE_PAGE and tensor.is_cpu and tensor.is_contiguous():
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = ctypes.c_size_t(tensor.data_ptr() + tensor.nbytes - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)
    return tensor
