"""The `.pt` format of `torch.save`, which is a zip archive whose members are called records.

This module turns an object into records for the stager to write, and checks the checksums of a file
that is about to be loaded.
"""

import errno
import io
import os
import pickle
import struct
import sys
import zipfile
import zlib
from typing import IO, Any

import torch

from stoker import Corrupt, InvalidArgument
from stoker._checkpoint.restore.sources.stock import LOCAL_HEADER
from stoker._native import checkpoint as native

from . import plain_tensors

# A chunk of this size is still in the processor's cache when it is checksummed.
_CHUNK_BYTES = 256 << 10
_DIRECTORY_ATTRIBUTE = 0x10
_ZIP_MAGIC = b"PK\3\4"
_PICKLE_MAGIC = b"\x80"
_COMMON_TYPES = frozenset({int, float, bool, str, tuple, list, dict, type, torch.Tensor})


class _StorageCollector:
    """Collects the storages of an object as it is pickled, and numbers them as `torch.save` does.

    `torch.save` itself is not used, because it would copy each GPU storage to new host memory.
    """

    def __init__(self) -> None:
        self.found: list[torch.UntypedStorage] = []
        self._keys: dict[int, str] = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) in _COMMON_TYPES:  # This is asked about every object that is pickled.
            return None
        if isinstance(value, plain_tensors.StorageOf):
            storage, dtype = value
            kind, count = plain_tensors.storage_class(dtype), storage.nbytes() // dtype.itemsize
        elif isinstance(value, torch.storage.TypedStorage):
            storage, dtype = value._untyped_storage, value.dtype
            kind, count = getattr(torch, value._pickle_storage_type()), value._size()
        elif isinstance(value, torch.UntypedStorage):
            storage, dtype, kind, count = value, torch.uint8, torch.UntypedStorage, value.nbytes()
        else:
            return None
        size, device = storage.nbytes(), storage.device
        if size and device.type == "meta":
            raise InvalidArgument("a storage on the meta device has no contents to save")
        if size and self._dtypes.setdefault(storage.data_ptr(), dtype) != dtype:
            raise InvalidArgument(
                "a .pt file cannot hold views of one storage with different dtypes; clone one"
            )
        if storage._cdata not in self._keys:
            self._keys[storage._cdata] = str(len(self.found))
            self.found.append(storage)
        return (
            "storage",
            kind,
            self._keys[storage._cdata],
            torch.serialization.location_tag(storage),
            count,
        )


def records(obj: object, pickle_module: Any, protocol: int) -> dict[str, torch.Tensor]:
    """Returns the bytes of each record of `obj`, by name.

    A tensor's record shares the tensor's memory, so it must be copied before the tensor changes.
    """
    storages = _StorageCollector()

    class Pickler(pickle_module.Pickler):  # type: ignore[misc]
        persistent_id = staticmethod(storages.persistent_id)

    stream = io.BytesIO()
    try:
        pickler = Pickler(stream, protocol=protocol)
        if pickle_module is pickle:
            pickler.dispatch_table = plain_tensors.dispatch_table(protocol)
        pickler.dump(obj)
        found = {"data.pkl": torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)}
        for key, storage in enumerate(storages.found):
            empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
            found[f"data/{key}"] = empty.set_(storage)
    finally:
        # The Pickler class lives until the next garbage collection, and would keep the storages
        # alive with it.
        storages.found.clear()
    for name, text in (("byteorder", sys.byteorder), ("version", "3\n")):
        found[name] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
    return found


class _ReadFailed(Exception):
    """Carries an `OSError` through `zipfile`, which would report it as a bad archive."""

    def __init__(self, error: OSError) -> None:
        self.error = error


class _Reader:
    """Wraps a file for `zipfile`, so that a failure to read it is not mistaken for damage."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.tell = file.tell

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except OSError as error:
            if error.errno == errno.EINVAL:  # The offset came from a damaged header.
                raise
            raise _ReadFailed(error) from error

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except OSError as error:
            raise _ReadFailed(error) from error


def verify(file: IO[bytes], name: str) -> bool:
    """Raises `Corrupt` unless every record matches its CRC-32, which `torch.load` never checks.

    Returns False for a file that is not an archive, and so has no checksums. A failure to read the
    file is raised as the original `OSError`.
    """
    try:
        return _verify(_Reader(file), name)
    except _ReadFailed as failure:
        raise failure.error from None


def _verify(file: Any, name: str) -> bool:
    magic = file.read(len(_ZIP_MAGIC))
    if not _ZIP_MAGIC.startswith(magic) and (
        magic.startswith(_PICKLE_MAGIC) or not zipfile.is_zipfile(file)
    ):
        return False
    place = "its list of records"
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                place = f"the record {member.filename}"
                _verify_record(file, archive, member)
        if magic != _ZIP_MAGIC:
            raise ValueError("it does not start as an archive does")
    except (
        *(zipfile.BadZipFile, zlib.error, struct.error),
        *(OSError, EOFError, ValueError, RuntimeError, OverflowError),
    ) as error:
        raise Corrupt(f"{name} is damaged or cut short at {place}: {error}") from error
    return True


def _verify_record(file: Any, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    # PyTorch would read nothing from such a record, and leave the tensor's memory uninitialised.
    if member.file_size and (
        member.external_attr & _DIRECTORY_ATTRIBUTE or not member.compress_size
    ):
        raise ValueError("it is marked as having no contents")
    # A CRC of zero is not checked, since `torch.serialization.set_crc32_options(False)` writes
    # that. Otherwise `zipfile` checks it once the record has been read to its end, but slowly.
    is_stored = member.compress_type == zipfile.ZIP_STORED
    with archive.open(member) as record:
        if member.CRC and is_stored and member.compress_size == member.file_size >= _CHUNK_BYTES:
            if _checksum_stored(file, member) != member.CRC:
                raise ValueError("its checksum does not match")
            return
        while member.CRC and record.read(_CHUNK_BYTES):
            pass


def _checksum_stored(file: Any, member: zipfile.ZipInfo) -> int:
    file.seek(member.header_offset)
    file.seek(sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))), os.SEEK_CUR)
    crc, left = 0, member.file_size
    while left:
        if not (chunk := file.read(min(left, _CHUNK_BYTES))):
            raise EOFError("the file ends within it")
        crc, left = native.crc32(chunk, crc), left - len(chunk)
    return crc
