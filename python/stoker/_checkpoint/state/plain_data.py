"""Looks through long lists and dicts of plain data, such as a log of metrics, in loops in C.

A loop in Python over each of their items would take many times as long as to pickle them.
"""

import collections
import gc
import itertools
import sys
from typing import Any

# A list or dict with more items than this is *long*.
MOST_ITEMS = 100
# An array or a byte string is *large* from this size on, and is then saved as a tensor.
LARGE_BYTES = 256 << 10

NUMPY_SCALARS = frozenset(
    {"bool", "bool_", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
DICTS = frozenset({dict, collections.OrderedDict, collections.Counter, collections.defaultdict})

_CONTAINERS = frozenset({dict, list, tuple, set, frozenset, collections.deque})
_LEAVES = frozenset({int, float, complex, str, bytes, bool, type(None)})
_MOST_LEVELS = 20


def count_holders(values: list[Any]) -> list[int]:
    """How many references each value has, besides the one from `values`."""
    values.append(object())
    counts = list(map(sys.getrefcount, values))
    values.pop()
    own = counts.pop()
    return [count - own for count in counts]


def _is_leaf(cls: type) -> bool:
    return cls in _LEAVES or (cls.__module__ == "numpy" and cls.__name__ in NUMPY_SCALARS)


def inner_containers(value: Any) -> dict[int, Any] | None:
    """By identity, the containers within `value`, if it is long and holds only plain data.

    Plain data is numbers, text and built-in containers. It is None for any other value, and for one
    that contains itself.
    """
    if type(value) not in _CONTAINERS or len(value) <= MOST_ITEMS:
        return None
    found: dict[int, Any] = {}
    level: Any = [value]
    for _ in range(_MOST_LEVELS):
        items = gc.get_referents(*level)
        types = set(map(type, items))
        if not all(map(_is_leaf, types - _CONTAINERS)):
            return None
        if bytes in types and any(type(i) is bytes and len(i) >= LARGE_BYTES for i in items):
            return None
        if types.isdisjoint(_CONTAINERS):
            return None if id(value) in found else found
        if not types <= _CONTAINERS:
            items = list(itertools.compress(items, map(_CONTAINERS.__contains__, map(type, items))))
        known = len(found)
        found.update(zip(map(id, items), items, strict=True))
        level = itertools.islice(found.values(), known, None)
    return None


def held_containers(value: Any) -> set[int] | None:
    """The identities of those `inner_containers` that have more than one reference.

    Nothing can tell whether any other is filled or replaced.
    """
    found = inner_containers(value)
    if found is None:
        return None
    inner = list(found.values())
    del found
    counts = count_holders(inner)
    if max(counts, default=1) == 1:
        return set()
    return {
        id(each)
        for each, count in zip(inner, counts, strict=True)
        if count > 1 and not (type(each) is tuple and _LEAVES.issuperset(map(type, each)))
    }


def items_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def dicts_and_lists(root: Any) -> list[Any]:
    """`root`, and each dict and list that is reached from it through such, once and by level."""
    found, seen = [root], {id(root)}
    for container in found:
        if not _LEAVES.issuperset(map(type, items_of(container))):
            for item in items_of(container):
                if (type(item) in DICTS or type(item) is list) and id(item) not in seen:
                    seen.add(id(item))
                    found.append(item)
    return found
