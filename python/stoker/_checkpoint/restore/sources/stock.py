"""Reads a checkpoint that stock DCP wrote, without importing DCP or running its pickles."""

import contextlib
import io
import math
import os
import pathlib
import pickle
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from stoker import Corrupt, Unsupported
from stoker._checkpoint import read_retries
from stoker._checkpoint.restore.tree import Node, Read, SavedTensor, SavedValue, from_paths
from stoker._checkpoint.state.pickling import Trust, restricted_loads
from stoker._checkpoint.state.tensors import copy_bits, dtype_named
from stoker._limited_read import read_limited
from stoker._native import checkpoint as native

from . import stock_metadata

LOCAL_HEADER = struct.Struct("<26xHH")
LARGEST_METADATA_MIB = 4096
_RANKS_FILE = re.compile(r"__([0-9]{1,9})(\.metadata|_[0-9]+\.distcp)")


class _Record:
    """Stands in for every class of DCP's metadata, and keeps what the pickle gives it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"fields": state})


def _stand_in(name: str) -> Any:
    found = vars(torch).get(name.removeprefix("torch:"))
    return found if found is torch.Size or isinstance(found, torch.dtype) else _Record


def _unpickled(data: bytes) -> Any:
    try:
        return restricted_loads(data, _stand_in)
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(repr(error)) from error


def ranks_without_collectives(directory: str) -> int:
    """How many ranks wrote `directory` with `use_collectives=False`; 0 for any other layout.

    Each such rank writes `__<rank>.metadata` after its data. Ranks that wrote nothing are unknown.
    """
    try:
        names = read_retries.retrying(directory, lambda: os.listdir(directory))
    except read_retries.ABSENT:
        return 0
    files = [match for match in map(_RANKS_FILE.fullmatch, names) if match]
    finished = {int(match[1]) for match in files if match[2] == ".metadata"}
    if ".metadata" in names or not finished:
        return 0
    count = 1 + max(int(match[1]) for match in files)
    if len(finished) < count:
        lacking = next(rank for rank in range(count) if rank not in finished)
        raise Unsupported(
            f"{directory} was written with use_collectives=False, and rank {lacking} never "
            f"finished: there is no __{lacking}.metadata; move it away to use an older checkpoint"
        )
    return count


def check_one_rank_is_whole(directory: str, items: Mapping[str, Any]) -> None:
    """Raises if the only rank that wrote without collectives held just a share of a tensor."""
    for key, item in items.items():
        if hasattr(item, "chunks"):
            held = sum(math.prod(chunk.sizes) for chunk in item.chunks)
            if held < math.prod(item.size):
                raise Unsupported(
                    f"{directory} was written with use_collectives=False, and has only rank 0's "
                    f"share of {key}; move it away to use an older checkpoint"
                )


def read_range(path: str | os.PathLike[str], start: int, length: int) -> memoryview:
    """Reads a part of a file, and raises `EOFError` if the file is too short.

    It does not map the file, since an I/O error in a mapping would kill the process.
    """

    def read() -> memoryview:
        with open(path, "rb") as file:
            if start < 0 or start + length > os.fstat(file.fileno()).st_size:
                raise EOFError("the file is cut short")
            data = memoryview(bytearray(length))
            file.seek(start)
            return data[: file.readinto(data)]

    return read_retries.retrying(path, read)


class StockSource:
    """A `Source` for the files of `torch.distributed.checkpoint.save`.

    Each record is checked against the CRC-32 in its zip framing, which stock DCP ignores.
    """

    origin = "storage"
    exact = False
    changes = None

    def __init__(self, directory: str) -> None:
        self._directory = pathlib.Path(directory)
        ranks = ranks_without_collectives(directory)
        if ranks > 1:
            raise Unsupported(
                f"{directory} was written by {ranks} ranks with use_collectives=False, so nothing "
                "says whether it is complete; load it with torch.distributed.checkpoint on as many "
                "ranks as saved it, and save it again"
            )
        self._metadata = "__0.metadata" if ranks else ".metadata"
        with self._reading(self._metadata, "its list of keys"):
            path = self._directory / self._metadata
            data = read_retries.retrying(path, lambda: read_limited(path, LARGEST_METADATA_MIB))
            self._items, self._paths, self._records = stock_metadata.listing(_unpickled(data))
            if ranks:
                check_one_rank_is_whole(directory, self._items)

    @contextlib.contextmanager
    def _reading(self, file: str, what: str) -> Iterator[None]:
        """Turns the errors that a damaged file can cause into `Corrupt`."""
        path = self._directory / file
        try:
            yield
        except (
            *read_retries.ABSENT,
            *(EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError),
            *(pickle.UnpicklingError, zipfile.BadZipFile, struct.error, OverflowError),
        ) as error:
            raise Corrupt(f"{path} is damaged at {what}: {error}") from error

    def root(self, trust: Trust) -> Node:
        return from_paths(
            [
                (
                    self._paths[key],
                    SavedValue(key, 0)
                    if item is None
                    else SavedTensor(key, 0, item.dtype, item.size),
                )
                for key, item in self._items.items()
            ]
        )

    @contextlib.contextmanager
    def _archive(self, key: str, offsets: Sequence[int]) -> Iterator[tuple[memoryview, Any]]:
        """A record's bytes, and its members by name once they have passed their checks."""
        with self._reading(self._metadata, key):
            name, start, length, transformed = self._records[key, tuple(offsets)]
        if transformed or name.endswith(".safetensors"):
            raise Unsupported(
                f"{self._directory} is compressed or in safetensors; load it with "
                "torch.distributed.checkpoint and save it again"
            )
        with self._reading(name, key):
            if os.path.basename(name) != name or name in (".", ".."):
                raise ValueError("the file is outside the checkpoint")
            data = read_range(self._directory / name, start, length)
            members = _members(data)
        yield data, members

    def load(self, saved: SavedValue, trust: Trust) -> Any:
        with self._archive(saved.key, ()) as (data, _):
            return trust.load_archive(io.BytesIO(data))

    def read(self, reads: Sequence[Read]) -> None:
        for saved, offsets, target in reads:
            origin = offsets or (0,) * target.ndim
            stored = self._items[saved.key]
            assert stored is not None
            parts = []
            for chunk in stored.chunks:
                there, here = [], []
                sides = zip(origin, target.shape, chunk.offsets, chunk.sizes, strict=True)
                for at, size, start, length in sides:
                    low = max(at, start)
                    high = max(low, min(at + size, start + length))
                    there.append(slice(low - start, high - start))
                    here.append(slice(low - at, high - at))
                if all(side.start < side.stop for side in here):
                    parts.append((chunk, here, there))
            boxes = [here for _, here, _ in parts]
            if not stock_metadata.tile(boxes, target.shape):
                raise Corrupt(f"the shards of {saved.key} in {self._directory} do not cover it")
            for chunk, here, there in parts:
                copy_bits(target.detach()[tuple(here)], self._chunk(saved, chunk)[tuple(there)])

    def _chunk(self, saved: SavedTensor, chunk: Any) -> torch.Tensor:
        with (
            self._archive(saved.key, chunk.offsets) as (_, members),
            self._reading(self._records[saved.key, chunk.offsets].file, saved.key),
        ):
            rebuilt = restricted_loads(bytes(members["data.pkl"]), _stand_in, tuple)
            while isinstance(rebuilt.arguments[0], _Record):  # A parameter wraps its tensor.
                rebuilt = rebuilt.arguments[0]
            storage, offset, shape, strides, *rest = rebuilt.arguments
            memory = torch.frombuffer(members[f"data/{storage[2]}"], dtype=torch.uint8)
            tensor = memory.view(dtype_named(saved.dtype)).as_strided(shape, strides, offset)
            if type(rest[-1]) is dict and rest[-1]:  # Conjugated or negated by a flag.
                torch._utils.set_tensor_metadata(tensor, rest[-1])
            return tensor.reshape(chunk.sizes)

    def close(self) -> None:
        """Nothing stays open between calls."""


class _View(io.RawIOBase):
    """A file over memory, which `io.BytesIO` would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._at = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, len(self._data))[whence] + offset)
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._at : self._at + len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)


def _members(data: memoryview) -> dict[str, memoryview]:
    members = {}
    for member in zipfile.ZipFile(_View(data)).infolist():
        at = member.header_offset
        start = at + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(data, at))
        body = data[start : start + member.file_size]
        # `torch.serialization.set_crc32_options(False)` writes zeros.
        if member.CRC and native.crc32(body) != member.CRC:
            raise ValueError("its checksum does not match")
        members[member.filename.partition("/")[2]] = body
    return members
