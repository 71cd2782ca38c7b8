"""Checks what stock DCP's `.metadata` says, and puts it in plain types.

The file has no checksum, so any field of it may be anything. Faults raise `ValueError`.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stoker._checkpoint.state.objects import Path
from stoker._checkpoint.state.tensors import dtype_name

_MOST_ELEMENTS = 1 << 50
_MOST_DIMENSIONS = 64
_MOST_SPLIT_DIMENSIONS = 8


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class StoredTensor(NamedTuple):
    dtype: str
    size: tuple[int, ...]
    chunks: list[Chunk]


class Record(NamedTuple):
    """Where one value, or one chunk of a tensor, is stored."""

    file: str
    offset: int
    length: int
    transformed: bool


class Listing(NamedTuple):
    items: dict[str, StoredTensor | None]  # None stands for a value that is no tensor.
    paths: dict[str, Path]
    records: dict[tuple[str, tuple[int, ...]], Record]  # By key, and by the offsets of the chunk.


def listing(metadata: Any) -> Listing:
    """`metadata` is DCP's `Metadata`, or stand-ins with the same attributes."""
    try:
        items = {_text(key): _item(item) for key, item in metadata.state_dict_metadata.items()}
        # A planner of the user's may keep anything here.
        planned = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        paths = {key: _path(planned.get(key), key) for key in items}
        records = {
            (_text(index.fqn), _shape(vars(index).get("offset") or ())): _record(record)
            for index, record in metadata.storage_data.items()
        }
    except (AttributeError, TypeError, LookupError) as error:
        raise ValueError(f"it is not DCP's metadata: {error}") from error
    return Listing(items, paths, records)


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError(f"a {type(value).__name__} stands in place of a name")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= _MOST_ELEMENTS:
        raise ValueError("a size or an offset is not a number, or is out of range")
    return value


def _shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple | list) or len(value) > _MOST_DIMENSIONS:
        raise ValueError("a shape is not a short list of numbers")
    return tuple(map(_count, value))


def _path(value: Any, key: str) -> Path:
    is_path = isinstance(value, tuple | list) and all(
        type(step) is str or (type(step) is int and step >= 0) for step in value
    )
    return tuple(value) if is_path and value else (key,)


def _item(item: Any) -> StoredTensor | None:
    if not hasattr(item, "chunks"):
        return None
    properties = item.properties
    dtype = properties.fields[0] if hasattr(properties, "fields") else properties.dtype
    if not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor has no dtype that this release of torch knows")
    size = _shape(item.size)
    _count(math.prod(max(1, length) for length in size))
    chunks = [Chunk(_shape(chunk.offsets), _shape(chunk.sizes)) for chunk in item.chunks]
    if any(len(side) != len(size) for chunk in chunks for side in chunk):
        raise ValueError("a shard has other dimensions than its tensor")
    return StoredTensor(dtype_name(dtype), size, chunks)


def _record(record: Any) -> Record:
    file = _text(record.relative_path)
    if not file.isprintable() or not 0 < len(file.encode()) < 256:
        raise ValueError("a file has an impossible name")
    transformed = bool(getattr(record, "transform_descriptors", None))
    return Record(file, _count(record.offset), _count(record.length), transformed)


def tile(boxes: Sequence[Sequence[slice]], shape: Sequence[int]) -> bool:
    """Whether `boxes`, none of them empty, cover each element of `shape` exactly once.

    They do if their corners, counted with alternating signs, add up to those of the whole.
    """
    whole = [slice(0, length) for length in shape]
    split = [at for at, side in enumerate(whole) if any(box[at] != side for box in boxes)]
    if len(split) > _MOST_SPLIT_DIMENSIONS:
        return False
    corners: collections.Counter[tuple[int, ...]] = collections.Counter()
    for box, weight in (*((box, 1) for box in boxes), (whole, -1)):
        for ends in itertools.product((False, True), repeat=len(split)):
            sides = zip(split, ends, strict=True)
            corner = tuple(box[at].stop if end else box[at].start for at, end in sides)
            corners[corner] += weight * (-1) ** sum(ends)
    return not any(corners.values())
