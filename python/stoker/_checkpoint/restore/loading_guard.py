"""Keeps an object's own loading code and the state's plain values from spoiling each other.

Nothing says beforehand whether such code writes into the memory that the object has, or takes new
memory. So values that lie there are copied first, and compared afterwards.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy
from torch.utils._pytree import tree_leaves

from stoker import InvalidArgument
from stoker._checkpoint.state.objects import Path, show
from stoker._checkpoint.state.origins import Origins, local_memory

from .array_memory import bounds, contents_of
from .destinations import Destinations
from .tree import Node, SavedTensor, leaves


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
    def around(self, node: Node, own_state: Callable[[], Any], path: Path) -> Iterator[None]:
        """Wraps the loading of `node` into the object at `path`, which `own_state` describes."""
        near = self._near(_memory_in(own_state())) if self._origins else []
        if not near:
            yield
            return
        arrays = self._destinations.arrays
        saved = (leaf.about for leaf in leaves(node) if isinstance(leaf, SavedTensor))
        shared = {about["storage"] for about in saved if "storage" in about}
        watched = [
            (each, contents_of(each.value))
            for each in near
            if each.storage not in shared
            and (self._origins[each.path].is_tensor or id(each.value) in arrays.filled)
        ]
        yield
        for each, before in watched:
            if contents_of(each.value) != before:
                raise InvalidArgument(
                    f"{show(each.path)} and {show(path)}: share memory in the state, but not in "
                    "the checkpoint, so the state is only partly restored; make the first a copy"
                )
        arrays.protect(_memory_in(own_state()))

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


def _memory_in(state: Any) -> list[Any]:
    """The dense tensors, arrays and bytearrays of a state dict."""
    found = (
        leaf if isinstance(leaf, numpy.ndarray | bytearray) else local_memory(leaf)
        for leaf in tree_leaves(state)
    )
    return [each for each in found if each is not None]
