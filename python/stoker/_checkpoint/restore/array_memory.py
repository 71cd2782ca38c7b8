"""Keeps the state's arrays and bytearrays from overwriting what has been restored beside them.

A checkpoint does not say which arrays shared memory. But those that did were saved with the same
bytes where they overlap, so an array is filled if that changes no value that is already restored.
"""

import bisect
import pickle
import types
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy
import torch

from stoker import InvalidArgument
from stoker._checkpoint.state.objects import Path, show
from stoker._checkpoint.state.shards import is_dtensor

# NumPy gives up after this many tries, and takes two arrays to overlap.
_MOST_WORK: Any = 1000


class _Span(NamedTuple):
    """A range of addresses, and the values that lie in it. They overlap or interleave."""

    start: int
    end: int
    values: list[Any]


class ArrayMemory:
    """The host memory that one restore fills, and the only way in which it fills an array."""

    def __init__(self, tensors: list[torch.Tensor], is_readable: Callable[[Path], bool]) -> None:
        """`tensors` is to list all that are filled, by the time that the first array is."""
        self._tensors = tensors
        self._is_readable = is_readable
        self._spans: list[_Span] | None = None  # They are in order, and apart.
        self.filled: set[int] = set()  # The identities of the arrays that it has let be filled.

    def protect(self, array: Any) -> None:
        """Keeps later fills from changing an array that an object's loading code has written."""
        self._add(array)

    def reserve(self, target: Any) -> bool:
        """Whether `target` lies apart from all else. If so, the caller is to fill it."""
        if is_apart := not self._near(target):
            self._add(target)
            self.filled.add(id(target))
        return is_apart

    def fill(self, target: Any, value: Any, path: Path) -> bool:
        """Copies `value` into `target`, or returns False if it must take the place of `target`."""
        if (near := self._near(target)) and _would_change(near, target, value):
            self.check_replaceable(target, value, path)
            return False
        target[slice(None) if type(target) is bytearray else ...] = value
        self._add(target)
        self.filled.add(id(target))
        return True

    def check_replaceable(self, target: Any, value: Any, path: Path) -> None:
        """Raises if the script would go on with an array that has another value's contents."""
        if not isinstance(target, numpy.ndarray | bytearray) or self._is_readable(path):
            return
        if contents_of(target) != contents_of(value):
            raise InvalidArgument(
                f"{show(path)}: shares memory with another value in the state, but not in the "
                "checkpoint, so the state is only partly restored"
            )

    def _find(self, start: int, end: int) -> tuple[list[_Span], slice]:
        """All the spans, and which of them reach into this range."""
        if self._spans is None:
            self._spans = []
            on_host = (each for each in self._tensors if each.is_cpu and not is_dtensor(each))
            for tensor in sorted(on_host, key=torch.Tensor.data_ptr):
                self._add(tensor)
        first = bisect.bisect_right(self._spans, start, key=attrgetter("end"))
        last = bisect.bisect_left(self._spans, end, first, key=attrgetter("start"))
        return self._spans, slice(first, last)

    def _near(self, target: Any) -> list[_Span]:
        spans, found = self._find(*bounds(target))
        return spans[found]

    def _add(self, value: Any) -> None:
        start, end = bounds(value)
        if start == end:
            return
        spans, found = self._find(start, end)
        values = []
        if near := spans[found]:
            start, end, values = min(start, near[0].start), max(end, near[-1].end), near[0].values
            values += (each for span in near[1:] for each in span.values)
        values.append(value)
        spans[found] = [_Span(start, end, values)]


def _as_array(value: Any) -> Any:
    """A view of its memory. None is kept, since a bytearray cannot be resized while it has one."""
    if not isinstance(value, torch.Tensor):
        return numpy.asarray(value)
    # `Tensor.numpy` refuses some dtypes, and would forbid resizing the storage for good.
    interface = {
        "version": 3,
        "data": (value.data_ptr(), True),
        "typestr": f"|V{value.itemsize}",
        "shape": tuple(value.shape),
        "strides": tuple(stride * value.itemsize for stride in value.stride()),
    }
    return numpy.asarray(types.SimpleNamespace(__array_interface__=interface))


def bounds(value: Any) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    if isinstance(value, torch.Tensor) and value.is_contiguous():
        return value.data_ptr(), value.data_ptr() + value.nbytes
    array = _as_array(value)
    if not array.nbytes:
        return 0, 0
    start = end = array.ctypes.data
    for size, stride in zip(array.shape, array.strides, strict=True):
        start += (size - 1) * min(stride, 0)
        end += (size - 1) * max(stride, 0)
    return start, end + array.itemsize


def contents_of(value: Any) -> Any:
    """What is equal for arrays or tensors with the same values, even NaNs or objects."""
    if isinstance(value, torch.Tensor):
        value = value.cpu()  # This keeps the copy alive while the array shows it.
    array = _as_array(value)
    return tuple(map(pickle.dumps, array.flat)) if array.dtype.hasobject else array.tobytes()


def _would_change(spans: list[_Span], target: Any, value: Any) -> bool:
    """Whether to copy `value` into `target` would change any of the values in `spans`."""
    target, value = _as_array(target), _as_array(value)
    if target.shape != value.shape:  # A bytearray would move away from its views.
        return True
    if not target.dtype.hasobject and contents_of(target) == contents_of(value):
        return False
    others = (_as_array(each) for span in spans for each in span.values)
    rivals = [each for each in others if numpy.may_share_memory(each, target, _MOST_WORK)]
    before, own = list(map(contents_of, rivals)), target.copy()
    try:
        target[...] = value
        return any(contents_of(each) != old for each, old in zip(rivals, before, strict=True))
    finally:
        target[...] = own
