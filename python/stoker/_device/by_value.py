"""Converts the enums and structs that a kernel takes by value. The bindings call `convert`."""

import ctypes
import enum
import functools
import sys
from collections.abc import Iterator
from typing import Any

from stoker._errors import InvalidArgument

_RAW_POINTERS = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer)


def convert(value: Any, index: int) -> int | tuple[bytes, dict[int, object]]:
    """Returns an enum's number, or a struct's bytes with what its pointers hold by their offsets.

    `index` is the argument's place, for errors. Any other value is `InvalidArgument`.
    """
    if isinstance(value, enum.Enum) and isinstance(value.value, int):
        return value.value
    if isinstance(value, ctypes.Structure | ctypes.Union):
        raw, tensors = bytearray(value), {}
        for offset, held in _pointed_to(value, index):
            raw[offset : offset + 8] = bytes(8)
            if held is not None:
                tensors[offset] = held
        return bytes(raw), tensors
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.void) and not value.dtype.hasobject:
        return value.tobytes(), {}
    if isinstance(value, bytes):
        return value, {}
    raise InvalidArgument(
        f"argument {index} is a {type(value).__name__}, and a kernel takes tensors, numbers, enums "
        "and None, and for a struct a ctypes.Structure, a NumPy record or bytes"
    )


def _pointed_to(struct: Any, index: int) -> Iterator[tuple[int, object]]:
    """Yields the members that are a `ctypes.py_object`, which stands for a pointer to a tensor."""
    for offset, kind in _pointer_members(struct.__class__):
        if not ctypes.c_void_p.from_buffer(struct, offset).value:
            continue
        if not issubclass(kind, ctypes.py_object):
            raise InvalidArgument(
                f"argument {index} holds an address of this process, which a kernel cannot use; "
                "make that member a ctypes.py_object, and set it to one of the device's tensors"
            )
        yield offset, kind.from_buffer(struct, offset).value


@functools.lru_cache(maxsize=256)
def _pointer_members(kind: Any) -> list[tuple[int, Any]]:
    """Lists the offsets and types of the pointers in a ctypes type, at any depth."""
    if issubclass(kind, (ctypes.py_object, *_RAW_POINTERS)):
        return [(0, kind)]
    if issubclass(kind, ctypes.Array):
        parts = [(i * ctypes.sizeof(kind._type_), kind._type_) for i in range(kind._length_)]
    else:
        parts = [
            (getattr(owner, name).offset, member)
            for owner in kind.__mro__
            for name, member, *_ in vars(owner).get("_fields_", ())
        ]
    return [(start + at, found) for start, part in parts for at, found in _pointer_members(part)]
