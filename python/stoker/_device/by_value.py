"""Converts the enums and structs that a kernel takes by value. The bindings call `convert`."""

import ctypes
import enum
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker._errors import InvalidArgument

_POINTERS = (ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer)


class Struct(NamedTuple):
    """A struct's bytes, and what its pointers hold by their offsets."""

    raw: bytes
    tensors: dict[int, Any]


class _Member(NamedTuple):
    offset: int
    kind: Any
    in_union: bool


def convert(value: Any, index: int) -> int | Struct:
    """Returns an enum's number, or a struct's parts.

    `index` is the argument's place, for errors. Any other value is `InvalidArgument`.
    """
    if isinstance(value, enum.Enum) and isinstance(value.value, int):
        return value.value
    if (struct := as_struct(value, index)) is None:
        raise InvalidArgument(
            f"argument {index} is a {type(value).__name__}, and a kernel takes tensors, numbers, "
            "enums and None, and for a struct a ctypes.Structure, a NumPy record or bytes"
        )
    return struct


def as_struct(value: Any, index: int) -> Struct | None:
    """Returns the parts of a value that stands for a struct, and None for any other."""
    if isinstance(value, Struct):
        return value
    if isinstance(value, ctypes.Structure | ctypes.Union):
        return _from_ctypes(value, index)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.void) and not value.dtype.hasobject:
        if value.dtype != value.dtype.newbyteorder("="):
            raise _wrong_byte_order(index)
        return Struct(value.tobytes(), {})
    return Struct(value, {}) if isinstance(value, bytes) else None


def _wrong_byte_order(index: int) -> InvalidArgument:
    return InvalidArgument(f"argument {index} has a member that is not in this host's byte order")


def _from_ctypes(struct: Any, index: int) -> Struct:
    """A member that is a `ctypes.py_object` stands for a pointer to a tensor."""
    pointers, is_swapped = _layout_of(struct.__class__)
    if is_swapped:
        raise _wrong_byte_order(index)
    raw, tensors = bytearray(struct), {}
    # An address is looked up and never followed, since it may be a number, or of a freed object.
    objects = {id(each): each for each in [None, *_kept_alive_by(struct)]} if pointers else {}
    for offset, kind, in_union in pointers:
        address = int.from_bytes(raw[offset : offset + 8], sys.byteorder)
        if issubclass(kind, ctypes.py_object) and address in objects:
            raw[offset : offset + 8] = bytes(8)
            if objects[address] is not None:
                tensors[offset] = objects[address]
        elif address and not in_union:
            raise InvalidArgument(
                f"argument {index} holds an address of this process, which a kernel cannot use; "
                "make that member a ctypes.py_object, and set it to one of the device's tensors"
            )
    return Struct(bytes(raw), tensors)


def _kept_alive_by(struct: Any) -> Iterator[object]:
    """Yields the objects that were assigned to the struct, or to any that it is a part of."""
    while struct._b_base_ is not None:
        struct = struct._b_base_
    pending, seen = [struct._objects], set()
    while pending:
        kept = pending.pop()
        if id(kept) not in seen:
            seen.add(id(kept))
            yield kept
            if isinstance(kept, dict):
                pending.extend(kept.values())


@functools.lru_cache(maxsize=256)
def _layout_of(kind: Any) -> tuple[list[_Member], bool]:
    """Returns a ctypes type's pointers, and whether any of its members has its bytes swapped."""
    members = list(_members_of(kind, 0, False))
    # A number's type names its two forms, which are the same if it has one byte.
    native = "__ctype_le__" if sys.byteorder == "little" else "__ctype_be__"
    numbers = [each.kind for each in members if hasattr(each.kind, native)]
    is_swapped = any(not issubclass(each, getattr(each, native)) for each in numbers)
    return [each for each in members if issubclass(each.kind, _POINTERS)], is_swapped


def _members_of(kind: Any, offset: int, in_union: bool) -> Iterator[_Member]:
    """Yields the numbers and pointers in a ctypes type, at any depth."""
    if issubclass(kind, ctypes.Array):
        for i in range(kind._length_):
            yield from _members_of(kind._type_, offset + i * ctypes.sizeof(kind._type_), in_union)
    elif issubclass(kind, ctypes.Structure | ctypes.Union):
        in_union = in_union or issubclass(kind, ctypes.Union)
        for owner in kind.__mro__:
            for name, member, *_ in vars(owner).get("_fields_", ()):
                yield from _members_of(member, offset + getattr(owner, name).offset, in_union)
    else:
        yield _Member(offset, kind, in_union)
