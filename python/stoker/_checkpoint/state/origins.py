"""Notes which objects a state is made of, and what else holds them, without running its code.

`changes` compares these notes with each state that is saved. They keep no tensor alive by
themselves. Dicts and lists cannot be held weakly, so each is let go at the first save that finds
it unused.
"""

import collections
import contextlib
import copyreg
import enum
import operator
import sys
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .objects import (
    MAX_DEPTH,
    MAX_NODES,
    SCALARS,
    Path,
    has_state_dict,
    is_array,
    is_module_state_dict,
)
from .plain_data import count_holders, held_containers, items_of
from .shards import is_dtensor, is_sharded
from .tensors import is_dense

SEQUENCES = (list, tuple, collections.deque)
# An object may refer to most of the process, through a logger or a callback.
_MOST_VALUES = 100_000
_NEVER_FILLED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, bytes)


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
    memory = local_memory(value)
    return memory is not None and _count_users(memory, memory.untyped_storage()) > siblings


def _count_users(tensor: torch.Tensor, storage: torch.UntypedStorage) -> int:
    """How many tensors are in use on `storage`, which is that of `tensor`."""
    # The storage's Python object is counted as one of its users.
    users: int = torch._C._storage_Use_Count(storage._cdata) - 1
    if users == 1 or tensor._base is None:
        return users
    # A view keeps its base alive, as in `torch.zeros(4).view(2, 2)`, but that is no use of it.
    unused = torch.empty(1, device="cpu")[:]
    own, expected = count_holders([tensor._base, unused._base])
    return users - (own <= expected)


class _Region(NamedTuple):
    """Where a tensor or an array lies in its block of memory. Sizes are in bytes."""

    block: int  # The identity of the block.
    block_size: int
    offset: int
    size: int


def _array_region(array: Any) -> _Region:
    owner = array
    while is_array(owner.base):
        owner = owner.base
    return _Region(id(owner), owner.nbytes, array.ctypes.data - owner.ctypes.data, array.nbytes)


class Origin:
    """One value of a state, as it was when the state was first seen.

    A state may have many thousands of tensors, so what is usual is left to the class's defaults.
    """

    is_alias = False  # Whether something outside the state used its memory.
    is_held_outside = False  # Whether something outside the state referred to it.
    is_foreign = False  # Whether its memory is another's, as after `torch.from_numpy`.
    siblings = 1  # How many of the state's values were this one, or shared its memory.
    has_state_dict = is_state_dict = is_tensor = is_sharded = is_trained = False
    is_live = False  # Whether it is a tensor or a stateful object, or holds one.
    omits_items = False  # Whether it is long plain data, whose unshared items have no origins.
    region: _Region | None = None
    children: Mapping[Path, "Origin"] = types.MappingProxyType({})
    steps: frozenset[Path] = frozenset()  # To all its children, scalars included.
    _kept: list[Any] | None = None  # The value, if it cannot be held weakly.
    _weak: Any = None
    _parameter: int | None = None  # The identity of a parameter, which is not held at all.
    _storage: Any = None  # A weak reference, for a tensor that has dense memory.
    # For a dict of only tensors and scalars: its keys, its tensors' keys, and weak references.
    _flat: tuple[list[Any], list[Any], list[Any]] | None = None

    def __init__(self, value: Any, is_held: bool, is_readable: bool) -> None:
        self.is_held = is_held  # Whether anything but its container referred to it.
        self.is_readable = is_readable  # Whether the script would see a value put in its place.
        if isinstance(value, torch.Tensor):
            self._note_tensor(value)
            return
        self.is_live = self.has_state_dict = has_state_dict(value)
        self.is_state_dict = is_module_state_dict(value)
        if is_array(value):
            self.region = _array_region(value)
        # A view of an array may be dropped while its memory is still in use.
        if self.region is None or value.base is None:
            with contextlib.suppress(TypeError):
                self._weak = weakref.ref(value)
        if self._weak is None:
            self._kept = [value]

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        self.is_tensor = self.is_live = True
        if isinstance(tensor, nn.Parameter):
            # `Module.to` may call `swap_tensors`, which refuses a tensor that is held weakly.
            self._parameter, self.is_trained = id(tensor), True
        else:
            self._weak, self.is_trained = weakref.ref(tensor), tensor.requires_grad
        memory = tensor if is_dense(tensor) else local_memory(tensor)
        self.is_sharded = memory is not tensor and is_sharded(tensor)
        if memory is None:
            return
        storage, offset = memory.untyped_storage(), int(memory.storage_offset())
        self._storage, self._dtype = weakref.ref(storage), memory.dtype
        self._view = offset, memory.shape, memory.stride()
        self._users = _count_users(memory, storage)
        self.is_foreign = not storage.resizable()
        self.region = _Region(
            id(storage), storage.nbytes(), offset * memory.itemsize, memory.nbytes
        )

    def set_children(self, value: Any, children: dict[Path, "Origin"]) -> None:
        self.children = children
        if isinstance(value, dict) and all(c.is_tensor and c._weak for c in children.values()):
            keys = [key for key, item in dict.items(value) if isinstance(item, torch.Tensor)]
            if len(keys) == len(children):
                self._flat = list(value), keys, [child._weak for child in children.values()]

    def has_same_tensors(self, value: Any) -> bool:
        """A quick proof that `value` is a dict of just the tensors and keys that this one had."""
        if self._flat is None or not isinstance(value, dict):
            return False
        keys, tensor_keys, references = self._flat
        return list(value) == keys and all(
            map(operator.is_, map(value.get, tensor_keys), map(weakref.ref.__call__, references))
        )

    def note_siblings(self, value: Any, siblings: int) -> None:
        self.siblings = siblings
        self.is_alias = self._users > siblings if self._storage else is_alias(value, siblings)

    @property
    def is_in_use(self) -> bool:
        """Whether anything outside the state might have seen it change."""
        return self.is_held_outside or self.is_alias or self.is_foreign

    @property
    def own_references(self) -> int:
        return len(self._kept or ())

    def release_if_unused(self) -> None:
        if self._kept and count_holders(self._kept) == [0] and not is_alias(self._kept[0]):
            self._kept = None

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
            return bool(self._kept) and is_array(value) and self.region == _array_region(value)
        return (
            (memory := local_memory(value)) is not None
            and memory.untyped_storage() is self._storage()
            and (memory.storage_offset(), memory.shape, memory.stride()) == self._view
        )

    def contents(self) -> Any:
        """What it holds now, or None if it is gone. A tensor lasts as long as its storage."""
        if self._storage is None or self.region is None:
            return self.get()
        storage = self._storage()
        # FSDP frees a storage by resizing it, and `set_` would allocate it again.
        if storage is None or not 0 < self.region.block_size <= storage.nbytes():
            return None
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._view)

    def could_take(self, value: Any) -> bool:
        """False for a dense tensor whose shape or dtype `value` does not have."""
        if self._storage is None:
            return True
        memory = local_memory(value)
        return memory is not None and (memory.shape, memory.dtype) == (self._view[1], self._dtype)


class Origins:
    """An `Origin` for each value of a state that a restore could fill in place."""

    def __init__(
        self,
        state: Any,
        *,
        from_restore: bool,
        is_named: bool = True,
        earlier: "Origins | None" = None,
    ) -> None:
        """`is_named` is false where the script cannot see `state`, as in `restore({"w": w})`.

        `earlier` are other notes on the same state, whose references are not the script's.
        """
        self.from_restore = from_restore
        self.root = Origin(state, is_held=is_named, is_readable=False)
        self.by_path: dict[Path, Origin] = {(): self.root}  # A container precedes its items.
        kept = [] if earlier is None else [each._kept for each in earlier._containers]
        noted = collections.Counter(id(each[0]) for each in kept if each)
        self._count_sharing(self._walk(state), noted)
        self._containers: list[Origin] = [
            each for each in self.by_path.values() if not each.is_tensor
        ]
        for origin in reversed(self._containers):
            origin.is_live |= any(child.is_live for child in origin.children.values())
        self.views = self._find_views()

    def _walk(self, state: Any) -> list[tuple[Origin, Any]]:
        found: list[tuple[Origin, Any]] = []
        pending: collections.deque[tuple[Path, Any]] = collections.deque([((), state)])
        seen = {id(state)}
        while pending and len(self.by_path) < _MOST_VALUES:
            path, value = pending.popleft()
            parent, children = self.by_path[path], {}
            all_steps, steps, items = _fillable_children(value, is_root=not path)
            if len(items) >= MAX_NODES and all(isinstance(each, torch.Tensor) for each in items):
                # A save refuses this many tensors, and their origins would take over 500 MB first.
                continue
            parent.steps = all_steps
            if isinstance(value, (dict, *SEQUENCES)) and len(parent.steps) < len(value):
                parent.omits_items = True
            # A tuple cannot be changed, so to hold one is no way to see a new item.
            readable = parent.is_readable or (parent.is_held and not isinstance(value, tuple))
            for step, holders, item in zip(steps, count_holders(items), items, strict=True):
                origin = Origin(item, is_held=holders > 1, is_readable=readable)
                children[step] = self.by_path[path + step] = origin
                found.append((origin, item))
                if not origin.is_live and id(item) not in seen and len(path) < MAX_DEPTH:
                    seen.add(id(item))
                    pending.append((path + step, item))
            parent.set_children(value, children)
        return found

    @staticmethod
    def _count_sharing(found: list[tuple[Origin, Any]], noted: collections.Counter[int]) -> None:
        places = collections.Counter(id(value) for _, value in found)
        blocks = {id(value): origin.region.block for origin, value in found if origin.region}
        on_block = collections.Counter(blocks.values())
        holders = count_holders([value for _, value in found])
        for (origin, value), count in zip(found, holders, strict=True):
            region, times = origin.region, places[id(value)]
            origin.note_siblings(value, on_block[region.block] if region else times)
            # Each place has a reference from its container and one from `found`, and each but this
            # one has another from the list that was counted.
            origin.is_held_outside = count - noted[id(value)] >= times * (3 + origin.own_references)

    def _find_views(self) -> dict[Path, int]:
        """The offsets of the values that show part of a block whose rest is not in the state."""
        regions = {
            path: each.region
            for path, each in self.by_path.items()
            if (each.is_alias or each.is_foreign) and each.region and not each.is_sharded
        }
        covered: collections.Counter[int] = collections.Counter()
        for region in set(regions.values()):
            covered[region.block] += region.size
        return {
            path: region.offset
            for path, region in regions.items()
            if covered[region.block] < region.block_size or self.by_path[path].is_foreign
        }

    def release_unused(self) -> None:
        for origin in self._containers:
            origin.release_if_unused()


def count_references(state: Any) -> collections.Counter[int]:
    """How often the containers of `state` refer to each object, by its identity."""
    counts: collections.Counter[int] = collections.Counter()
    pending = [state]
    while pending and len(counts) < _MOST_VALUES:
        for item in _fillable_children(pending.pop())[2]:
            counts[id(item)] += 1
            if counts[id(item)] == 1 and item is not state:
                pending.append(item)
    return counts


def _fillable_children(
    value: Any, is_root: bool = False
) -> tuple[frozenset[Path], list[Path], list[Any]]:
    """The steps to all that `value` holds, and the steps and items that are not immutable.

    Of long plain data, only the items that something else holds count.
    """
    held = None if is_root else held_containers(value)
    children = {} if held == set() else children_of(value)
    if held and held <= set(map(id, items_of(value))):
        children = {step: item for step, item in children.items() if id(item) in held}
    steps = [
        step
        for step, item in children.items()
        if type(item) not in SCALARS and not issubclass(type(item), _NEVER_FILLED)
    ]
    return frozenset(children), steps, [children[step] for step in steps]
