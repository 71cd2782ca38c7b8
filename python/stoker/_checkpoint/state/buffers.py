"""Shows large NumPy arrays and byte strings as tensors, so that they are copied as tensors are.

Such a value is called a *buffer*. Its tensor holds integers, whatever the array does, and has one
more axis, which spans one element. So every dtype and byte order keeps its exact bytes.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from .plain_data import LARGE_BYTES

_BYTE_STRINGS = {"bytes": bytes, "bytearray": bytearray}
# The dtypes that their text describes in full, and whose elements are not pointers.
_DTYPE_TEXT = re.compile(r"[<>|][biufcmMSUV][1-9][0-9]{0,8}(\[[0-9]*[A-Za-z]{1,2}\])?")
_MOST_AXES = 30


def is_buffer(value: Any) -> bool:
    """Subclasses and structured arrays are not, since only their pickles say all about them."""
    if type(value) is not numpy.ndarray:
        return type(value) in (bytes, bytearray) and len(value) >= LARGE_BYTES
    dtype = value.dtype
    return (
        value.nbytes >= LARGE_BYTES
        and 0 < value.ndim <= _MOST_AXES
        and _DTYPE_TEXT.fullmatch(dtype.str) is not None
        and dtype.metadata is None
        and numpy.dtype(dtype.str) == dtype
    )


def type_of(buffer: Any) -> str:
    """The buffer's type as a checkpoint records it: "bytes", "bytearray" or a NumPy dtype."""
    return buffer.dtype.str if type(buffer) is numpy.ndarray else type(buffer).__name__


def order_of(buffer: Any) -> str:
    """Gives "F" for an array in column-major order, and "C" for any other buffer."""
    return "F" if type(buffer) is numpy.ndarray and buffer.flags.fnc else "C"


def _element(type_name: str) -> numpy.dtype[Any]:
    return numpy.dtype("u1" if type_name in _BYTE_STRINGS else type_name)


def describes(type_name: str, tensor_dtype: str, tensor_shape: Sequence[int]) -> bool:
    """Whether a buffer of that type has such a tensor. Any of the three may be damaged."""
    is_bytes = type_name in _BYTE_STRINGS
    if not (is_bytes or _DTYPE_TEXT.fullmatch(type_name)):
        return False
    size = _element(type_name).itemsize
    unit = math.gcd(size, 8)
    return (
        2 <= len(tensor_shape) <= (2 if is_bytes else _MOST_AXES + 1)
        and (tensor_dtype, tensor_shape[-1]) == (f"int{8 * unit}", size // unit)
        and math.prod(tensor_shape) * unit >= LARGE_BYTES
    )


def empty(type_name: str, tensor_shape: Sequence[int], order: Any = "C") -> Any:
    """A new buffer to read into, which may be `bytes` as long as nothing else has seen it."""
    if type_name in _BYTE_STRINGS:
        return _BYTE_STRINGS[type_name](tensor_shape[0])
    return numpy.empty(tensor_shape[:-1], type_name, order)


def can_take(target: Any, type_name: str, tensor_shape: Sequence[int]) -> bool:
    """Whether a saved buffer can be read straight into `target`."""
    if not is_buffer(target) or type_of(target) != type_name or type(target) is bytes:
        return False
    if type(target) is bytearray:
        return len(target) == tensor_shape[0]
    is_writable_block = target.flags.writeable and target.flags.forc
    return bool(is_writable_block and target.shape == tuple(tensor_shape[:-1]))


class _Integers:
    """An array's memory as writable integers. PyTorch warns of an array that is read-only."""

    def __init__(self, array: Any, unit: int) -> None:
        self._owner = array
        self.__array_interface__ = {
            "version": 3,
            "data": (array.ctypes.data, False),
            "typestr": f"<i{unit}",
            "shape": (*array.shape, array.itemsize // unit),
            "strides": None if array.flags.c_contiguous else (*array.strides, unit),
        }


def as_tensor(buffer: Any) -> torch.Tensor:
    """A view of the buffer, or of a copy if a tensor cannot have its strides."""
    array = buffer if type(buffer) is numpy.ndarray else numpy.frombuffer(buffer, "u1")
    unit = math.gcd(array.itemsize, 8)
    if any(stride < 0 or stride % unit for stride in array.strides):
        # An axis of length 1 may have any stride, even in an array that is contiguous.
        array = array if array.flags.c_contiguous else array.copy()
    return torch.from_numpy(numpy.asarray(_Integers(array, unit)))
