"""Chooses the dicts and lists that are one pickle, where DCP would make a key of each item.

Such a value is called *bulk*. A pickle knows nothing of the rest of the state, so what a bulk value
shares with that is recorded beside it, as *links*. docs/formats.md gives their form.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stoker._checkpoint.state import plain_data
from stoker._checkpoint.state.buffers import is_buffer
from stoker._checkpoint.state.objects import MAX_DEPTH, SCALARS, Path, contents, is_stateful
from stoker._checkpoint.state.plain_data import DICTS, MOST_ITEMS, dicts_and_lists, items_of

# A value that is not long is still bulk if DCP would make more keys than this of it.
_MOST_KEYS = 1000


class BulkValue(NamedTuple):
    path: Path
    value: Any
    parts: Mapping[int, Any]  # By identity, what it holds that other places may hold too.
    links: list[Any]  # These are in its node, and are filled in by `link`.


def is_optimizer_state(value: Any) -> bool:
    """An optimizer's state dict keeps DCP's keys, by which its parameters are matched."""
    return isinstance(value, dict) and dict.__contains__(value, "param_groups")


def optimizer_parts(state_dict: Any) -> list[Any]:
    """The containers that a restore looks into: the state and the groups, and each one's items."""
    parts = [dict.get(state_dict, "state"), dict.get(state_dict, "param_groups")]
    containers = [part for part in parts if isinstance(part, dict | list)]
    return containers + [item for part in containers for item in items_of(part)]


def parts_if_bulk(value: Any) -> Mapping[int, Any] | None:
    """`BulkValue.parts` for a bulk dict or list, and None for any other."""
    if not _is_big(value) or getattr(value, "__dict__", None):
        return None
    if (inner := plain_data.inner_containers(value)) is not None:
        return inner
    if isinstance(value, dict) and any(isinstance(key, torch.Tensor) for key in value):
        return None
    if any(
        isinstance(v, torch.Tensor) or is_stateful(v) or is_buffer(v) for _, v in contents(value)
    ):
        return None
    parts = {
        id(item): item
        for container in dicts_and_lists(value)
        for item in items_of(container)
        if type(item) not in SCALARS
    }
    return None if id(value) in parts or any(map(_has_function, parts.values())) else parts


def _has_function(value: Any) -> bool:
    """Whether it is a `defaultdict` whose pickle would have a function, which needs trust."""
    is_default_dict = isinstance(value, collections.defaultdict)
    return is_default_dict and not isinstance(value.default_factory, type | None)


def _is_big(value: Any) -> bool:
    """Whether it is long, or has many keys apart from its long parts. A tensor ends the search."""
    count, pending = 0, [(value, 0)]
    while pending:
        container, depth = pending.pop()
        if depth > MAX_DEPTH or is_optimizer_state(container):
            return False
        for item in items_of(container):
            if isinstance(item, torch.Tensor):
                return False
            if (count := count + 1) > _MOST_KEYS:
                return True
            is_nested = type(item) in DICTS or (
                type(item) is list and not SCALARS.issuperset(map(type, item))
            )
            if is_nested and len(item) <= MOST_ITEMS:
                pending.append((item, depth + 1))
    return len(value) > MOST_ITEMS


def picklable(value: Any) -> Any:
    """Leaves out a `defaultdict`'s function, as the state tree does. The template's then stays."""
    return collections.defaultdict(None, value) if _has_function(value) else value


def link(bulk: Sequence[BulkValue], seen: Mapping[int, tuple[Path, Any]]) -> None:
    """Records what each value shares with the nodes that were `seen`, and with earlier values."""
    places_in = functools.cache(lambda at: _places(bulk[at].value))
    first_holder: dict[int, int] = {}
    for at, own in enumerate(bulk):
        targets: dict[int, tuple[Path, tuple[int, int] | None]] = {}
        for shared in first_holder.keys() & own.parts.keys():
            earlier = first_holder[shared]
            if not isinstance(own.parts[shared], tuple) and shared in places_in(earlier):
                targets[shared] = bulk[earlier].path, places_in(earlier)[shared][0]
        targets |= {shared: (seen[shared][0], None) for shared in seen.keys() & own.parts.keys()}
        links = [
            (place, *targets[each]) for each in targets for place in places_in(at).get(each, ())
        ]
        own.links.extend(sorted(links, key=lambda each: each[0]))
        if own is not bulk[-1]:
            first_holder.update(dict.fromkeys(own.parts.keys() - first_holder.keys(), at))


def _places(value: Any) -> dict[int, list[tuple[int, int]]]:
    """Where each object stands: the number of its container, and its position there."""
    found: dict[int, list[tuple[int, int]]] = {}
    for number, container in enumerate(dicts_and_lists(value)):
        if not SCALARS.issuperset(map(type, items_of(container))):
            for position, item in enumerate(items_of(container)):
                if type(item) not in SCALARS and not isinstance(item, tuple | bytes):
                    found.setdefault(id(item), []).append((number, position))
    return found
