"""Notes which objects a state is made of, and what else holds them, without running its code.

`changes` compares these notes with each state that is saved. They keep no tensor alive by
themselves. Dicts and lists cannot be held weakly, so each is let go at the first save that finds
it unused.
"""

import collections
import contextlib
import copyreg
import enum
import sys
import types
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from .objects import MAX_DEPTH, SCALARS, Path, has_state_dict, is_array, is_module_state_dict
from .shards import is_dtensor, is_sharded
from .tensors import is_dense

SEQUENCES = (list, tuple, collections.deque)
# An object may refer to most of the process, through a logger or a callback.
_MOST_VALUES = 100_000
_NEVER_FILLED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, bytes)


def count_holders(values: list[Any]) -> list[int]:
    """How many references each value has, besides the one from `values`."""
    values.append(object())
    counts = list(map(sys.getrefcount, values))
    values.pop()
    return [count - counts[-1] for count in counts[:-1]]


def is_temporary(references: int) -> bool:
    """Whether an argument for which `sys.getrefcount` gave this has no name in the caller."""

    def count(argument: object) -> int:
        return sys.getrefcount(argument)

    named: dict[str, Any] = {}
    # An interpreter that lends its references to a callee cannot tell the two apart.
    return references <= count({}) < count(named)


def children_of(value: Any) -> dict[Path, Any]:
    """What `value` holds, by the steps that lead there in the paths of a saved tree."""
    if isinstance(value, torch.Tensor) or has_state_dict(value):
        return {}
    if isinstance(value, dict):
        return {(str(key),): item for key, item in dict.items(value)}
    if isinstance(value, SEQUENCES):
        if SCALARS.issuperset(map(type, value)):
            return {}
        return {(at,): item for at, item in enumerate(value)}
    attributes: dict[str, Any] = {}
    slots: dict[Path, Any] = {}
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
    for name in vars(copyreg)["_slotnames"](type(value)):
        with contextlib.suppress(AttributeError):
            slots[1, name] = object.__getattribute__(value, name)
    # Pickle stores an object with slots as a pair: its attributes, and then its slots.
    return {(0, name) if slots else (name,): item for name, item in attributes.items()} | slots


def local_memory(value: Any) -> torch.Tensor | None:
    """The dense tensor in which this rank keeps `value`, if there is one."""
    local = value._local_tensor if is_dtensor(value) else value
    return local if is_dense(local) else None


def is_alias(value: Any, siblings: int = 1) -> bool:
    """Whether more than `siblings` tensors or arrays are in use on the memory of `value`."""
    if is_array(value):
        return value.base is not None and (
            not is_array(value.base) or count_holders([value.base])[0] > siblings
        )
    if (memory := local_memory(value)) is None:
        return False
    # The storage's Python object is counted as one of its users.
    users = torch._C._storage_Use_Count(memory.untyped_storage()._cdata) - 1
    if memory._base is not None:
        # A view keeps its base alive, as in `torch.zeros(4).view(2, 2)`. That alone is no use.
        unused = torch.empty(1, device="cpu")[:]
        own, expected = count_holders([memory._base, unused._base])
        users -= own <= expected
    return bool(users > siblings)


class _Region(NamedTuple):
    """Where a tensor or an array lies in its block of memory. Sizes are in bytes."""

    block: int  # The identity of the block.
    block_size: int
    offset: int
    size: int


def _region(value: Any) -> _Region | None:
    if is_dense(value):
        storage = value.untyped_storage()
        offset = value.storage_offset() * value.itemsize
        return _Region(storage._cdata, storage.nbytes(), offset, value.nbytes)
    if not is_array(value):
        return None
    owner = value
    while is_array(owner.base):
        owner = owner.base
    return _Region(id(owner), owner.nbytes, value.ctypes.data - owner.ctypes.data, value.nbytes)


class Origin:
    """One value of a state, as it was when the state was first seen."""

    def __init__(self, value: Any, *, is_held: bool, is_readable: bool) -> None:
        self.is_held = is_held  # Whether anything but its container referred to it.
        self.is_readable = is_readable  # Whether the script would see a value put in its place.
        self.is_alias = False  # Whether something outside the state used its memory.
        self.siblings = 1  # How many of the state's values were this one, or shared its memory.
        self.children: dict[Path, Origin] = {}
        self.steps: frozenset[Path] = frozenset()  # To all its children, scalars included.
        self.has_state_dict = has_state_dict(value)
        self.is_tensor = isinstance(value, torch.Tensor)
        self.is_live = self.is_tensor or self.has_state_dict  # Or holds such a value.
        self.is_sharded = is_sharded(value)
        self.is_state_dict = is_module_state_dict(value)
        self.is_trained = self.is_tensor and (value.requires_grad or type(value) is nn.Parameter)
        self.region = _region(value)
        self._storage: StorageWeakRef | None = None
        if (memory := local_memory(value)) is not None:
            self._storage = StorageWeakRef(memory.untyped_storage())
            self._view = memory.storage_offset(), memory.shape, memory.stride()
            self._storage_bytes = memory.untyped_storage().nbytes() or sys.maxsize
            self._dtype, self._device = memory.dtype, memory.device
        self._kept: list[Any] = []
        self._weak: Any = None
        self._parameter: int | None = None
        if isinstance(value, nn.Parameter):
            # `Module.to` may call `swap_tensors`, which refuses a tensor that is held weakly.
            self._parameter = id(value)
        elif is_array(value) and value.base is not None:
            self._kept.append(value)  # A view may be dropped while its memory is still in use.
        else:
            try:
                self._weak = weakref.ref(value)
            except TypeError:
                self._kept.append(value)

    @property
    def own_references(self) -> int:
        return len(self._kept)

    def release_if_unused(self) -> None:
        if self._kept and count_holders(self._kept) == [0] and not is_alias(self._kept[0]):
            self._kept.clear()

    def get(self) -> Any:
        """The object, or None if it is gone."""
        return self._kept[0] if self._kept else self._weak and self._weak()

    def is_still(self, value: Any) -> bool:
        """Whether `value` is this very object, or another name for the same memory."""
        if value is self.get():
            return value is not None
        if self._parameter == id(value) and isinstance(value, nn.Parameter):
            return True
        if self._storage is None:
            return bool(self._kept) and self.region is not None and self.region == _region(value)
        return (
            (memory := local_memory(value)) is not None
            and memory.untyped_storage()._cdata == self._storage.cdata
            and (memory.storage_offset(), memory.shape, memory.stride()) == self._view
        )

    def contents(self) -> Any:
        """What it holds now, or None if it is gone. A tensor lasts as long as its storage."""
        if self._storage is None:
            return self.get()
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        # FSDP frees a storage by resizing it, and `set_` would allocate it again.
        if storage is None or storage.nbytes() < self._storage_bytes:
            return None
        return torch.empty(0, dtype=self._dtype, device=self._device).set_(storage, *self._view)

    def could_take(self, value: Any) -> bool:
        """False for a dense tensor whose shape or dtype `value` does not have."""
        if self._storage is None:
            return True
        memory = local_memory(value)
        return memory is not None and (memory.shape, memory.dtype) == (self._view[1], self._dtype)


class Origins:
    """An `Origin` for each value of a state that a restore could fill in place."""

    def __init__(self, state: Any, *, from_restore: bool, is_named: bool = True) -> None:
        """`is_named` is false where the script cannot see `state`, as in `restore({"w": w})`."""
        self.from_restore = from_restore
        self.root = Origin(state, is_held=is_named, is_readable=False)
        self.by_path: dict[Path, Origin] = {(): self.root}  # A container precedes its items.
        self._count_sharing(self._walk(state))
        for origin in reversed(self.by_path.values()):
            origin.is_live |= any(child.is_live for child in origin.children.values())
        self.views = self._find_views()

    def _walk(self, state: Any) -> list[tuple[Origin, Any]]:
        found: list[tuple[Origin, Any]] = []
        pending: collections.deque[tuple[Path, Any]] = collections.deque([((), state)])
        seen = {id(state)}
        while pending and len(self.by_path) < _MOST_VALUES:
            path, value = pending.popleft()
            parent = self.by_path[path]
            parent.steps, steps, items = _fillable_children(value)
            # A tuple cannot be changed, so to hold one is no way to see a new item.
            readable = parent.is_readable or (parent.is_held and not isinstance(value, tuple))
            for step, holders, item in zip(steps, count_holders(items), items, strict=True):
                origin = Origin(item, is_held=holders > 1, is_readable=readable)
                parent.children[step] = self.by_path[path + step] = origin
                found.append((origin, item))
                if id(item) not in seen and not origin.is_live and len(path) < MAX_DEPTH:
                    seen.add(id(item))
                    pending.append((path + step, item))
        return found

    @staticmethod
    def _count_sharing(found: list[tuple[Origin, Any]]) -> None:
        on_block: dict[int, set[int]] = collections.defaultdict(set)
        for origin, value in found:
            if origin.region is not None:
                on_block[origin.region.block].add(id(value))
        places = collections.Counter(id(value) for _, value in found)
        for origin, value in found:
            region = origin.region
            origin.siblings = places[id(value)] if region is None else len(on_block[region.block])
            origin.is_alias = is_alias(value, origin.siblings)

    def _find_views(self) -> dict[Path, int]:
        """The offsets of the values that show part of a block whose rest is not in the state."""
        regions = {path: each.region for path, each in self.by_path.items() if each.region}
        covered: collections.Counter[int] = collections.Counter()
        for region in set(regions.values()):
            covered[region.block] += region.size
        return {
            path: region.offset
            for path, region in regions.items()
            if covered[region.block] < region.block_size and self.by_path[path].is_alias
        }

    def release_unused(self) -> None:
        for origin in self.by_path.values():
            origin.release_if_unused()


def _fillable_children(value: Any) -> tuple[frozenset[Path], list[Path], list[Any]]:
    """The steps to all that `value` holds, and the steps and items that are not immutable."""
    children = children_of(value)
    steps = [
        step
        for step, item in children.items()
        if type(item) not in SCALARS and not issubclass(type(item), _NEVER_FILLED)
    ]
    return frozenset(children), steps, [children[step] for step in steps]
