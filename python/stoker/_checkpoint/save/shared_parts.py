"""Tells whether a value's parts can be pickled one by one, with no object becoming two."""

import copyreg
from typing import Any

import numpy

from stoker._checkpoint.state.buffers import is_buffer
from stoker._checkpoint.state.objects import SCALARS, is_atom, parts_of


def has_shared_parts(root: Any) -> bool:
    """Whether two of its parts reach one mutable object. A buffer that both hold openly is spared.

    An object that cannot be taken apart, such as a bound method, is one part with all that its
    pickle holds.
    """
    # By identity: the object, and the part whose pickle holds it, if it is not a part itself.
    seen: dict[int, tuple[Any, Any]] = {}
    tuples_seen_twice: set[int] = set()
    pending: list[tuple[Any, Any]] = [(root, None)]
    while pending:
        value, within = pending.pop()
        if is_atom(value) or isinstance(value, numpy.generic | numpy.dtype):
            continue
        if id(value) in seen:
            first, first_within = seen[id(value)]
            is_in_one_pickle = within is not None and (within is first_within or within is first)
            is_open_buffer = within is None and first_within is None and is_buffer(value)
            if is_in_one_pickle or is_open_buffer or id(value) in tuples_seen_twice:
                continue
            if not isinstance(value, tuple | frozenset):
                return True
            tuples_seen_twice.add(id(value))  # It may be copied, but what it holds may not.
        parts = parts_of(value)
        is_one_pickle = parts is None
        if parts is None and (parts := _pickled_with(value)) is None:
            continue
        seen[id(value)] = value, within
        within = value if is_one_pickle and within is None else within
        pending.extend((part, within) for part in parts if type(part) not in SCALARS)
    return False


def _pickled_with(value: Any) -> list[Any] | None:
    """The objects that pickle would store along with `value`, or None if it stores only a name."""
    if isinstance(value, numpy.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, bytearray):
        return []
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return None
        return [*reduced[:3], *(item for items in reduced[3:5] for item in items or ())]
    except Exception:  # The error comes again, and is reported, when it is pickled.
        return []
