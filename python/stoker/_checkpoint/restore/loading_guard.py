"""Keeps an object's own loading code and the state's plain values from spoiling each other.

Nothing says beforehand whether such code writes into the memory that the object has, or takes new
memory. So the values that lie there are hashed before it runs, and again afterwards.
"""

import bisect
import collections
import contextlib
import functools
import gc
import itertools
import types
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy
import torch

from stoker import InvalidArgument
from stoker._checkpoint.state.objects import SCALARS, Path, show
from stoker._checkpoint.state.origins import Origins, local_memory

from .array_memory import bounds, contents_of
from .destinations import Destinations
from .tree import Node, SavedTensor, leaves

# An object may refer to most of the process, through a logger or a callback.
_MOST_HOLDERS = 50_000
# What these hold is not the object's own. A scheduler, for one, refers to its optimizer.
_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, types.FrameType, torch.optim.Optimizer)


class _Exposed(NamedTuple):
    """A plain value that is filled in place, and whose memory is in use outside the state too."""

    start: int
    end: int
    path: Path
    value: Any
    storage: Any = None  # For a tensor that shared its storage when it was saved, that storage.


class LoadingGuard:
    """The checks of one restore. It does nothing unless the state has an exposed value."""

    def __init__(self, origins: Origins, destinations: Destinations) -> None:
        self._destinations = destinations
        self._origins = {
            path: origin
            for path, origin in origins.by_path.items()
            if origin.is_in_use and (origin.region or type(origin.get()) is bytearray)
        }

    @contextlib.contextmanager
    def around(self, node: Node, target: Any, path: Path) -> Iterator[None]:
        """Wraps the loading of `node` into `target`, the object at `path`."""
        near = self._near(_memory_held_by(target)) if self._origins else []
        if near:
            # What shared memory with the object when it was saved is meant to follow it.
            saved = (leaf.about for leaf in leaves(node) if isinstance(leaf, SavedTensor))
            shared = {about["storage"] for about in saved if "storage" in about}
            near = [each for each in near if each.storage not in shared]
        before = [hash(contents_of(each.value)) for each in near]
        yield
        arrays = self._destinations.arrays
        for each, old in zip(near, before, strict=True):
            if hash(contents_of(each.value)) == old:
                continue
            if self._origins[each.path].is_tensor or id(each.value) in arrays.filled:
                raise InvalidArgument(
                    f"{show(each.path)} and {show(path)}: share memory in the state, but not in "
                    "the checkpoint, so the state is only partly restored; make the first a copy"
                )
            arrays.protect(each.value)

    @functools.cached_property
    def _exposed(self) -> tuple[list[_Exposed], list[int]]:
        """The exposed values by their addresses, and for each, the furthest end up to that one."""
        found = [
            _Exposed(*bounds(fill.memory), fill.path, fill.memory, fill.saved.about.get("storage"))
            for fill in self._destinations.fills()
            if fill.path in self._origins
        ]
        found += (
            _Exposed(*bounds(array), path, array)
            for path, origin in self._origins.items()
            if not origin.is_tensor and (array := origin.get()) is not None
        )
        found.sort(key=attrgetter("start"))
        return found, list(itertools.accumulate((each.end for each in found), max))

    def _near(self, held: list[Any]) -> list[_Exposed]:
        """The exposed values whose ranges of addresses meet that of any of `held`."""
        exposed, furthest = self._exposed
        found: set[int] = set()
        for start, end in map(bounds, held):
            last = bisect.bisect_left(exposed, end, key=attrgetter("start"))
            candidates = range(bisect.bisect_right(furthest, start), last)
            found.update(at for at in candidates if exposed[at].end > start)
        return [exposed[at] for at in sorted(found)]


def _memory_held_by(target: Any) -> list[Any]:
    """The dense tensors, arrays and bytearrays that an object refers to. It runs none of its code.

    A new object may not be ready to give its state dict, and that may hold only copies.
    """
    found = []
    pending = collections.deque([target])
    seen: set[int] = set()
    while pending and len(seen) < _MOST_HOLDERS:
        value = pending.popleft()
        if issubclass(type(value), torch.Tensor):
            found.append(local_memory(value))
        elif issubclass(type(value), numpy.ndarray | bytearray):
            found.append(value)
        elif id(value) not in seen and (
            value is target or not issubclass(type(value), _NOT_SEARCHED)
        ):
            seen.add(id(value))
            held = gc.get_referents(value)
            if not SCALARS.issuperset(map(type, held)):
                pending += (each for each in held[:_MOST_HOLDERS] if type(each) not in SCALARS)
    return [each for each in found if each is not None]
