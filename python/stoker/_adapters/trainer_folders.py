"""A `Trainer`'s `checkpoint-<step>` folders: which to resume from, and which to remove.

A folder is *whole* if all its files are there at their full size, and *intact* if their checksums
match too. A folder that Stoker wrote lists its files in `stoker-files.json` before the stager has
written them. It therefore becomes whole with the stager's last file, even if the trainer is dead.
"""

import contextlib
import json
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers.trainer_utils import sort_checkpoints

from stoker import Corrupt, Error, Unsupported
from stoker._checkpoint import read_retries
from stoker._limited_read import read_limited
from stoker._native import checkpoint as native

from . import archive
from .paths import AnyPath, NoSuchPath, local, sync

_LIST_NAME = "stoker-files.json"
_LIST_VERSION = 1
_LARGEST_LIST_MIB = 64
_LONGEST_NAME = 1024
_STATE_NAME = "trainer_state.json"
_REPLACED_PREFIX = "replaced-"
_FOLDER_NAME = re.compile(rf"({_REPLACED_PREFIX})?checkpoint-([0-9]+)")
# A file that transformers wrote itself gets a checksum only up to this size, since every rank waits
# while one reads it back. A larger one is listed by its size alone.
_LARGEST_CHECKSUMMED_BYTES = 256 << 20
_ARCHIVE_SUFFIXES = (".pt", ".pth", ".bin")

# The folders that this process has written or verified, and has not since found damaged.
_known_intact: set[str] = set()


def clear_earlier_save(folder: Path) -> None:
    """Clears an earlier save of the same step. A whole one is kept aside until `commit`."""
    read_retries.retrying(folder, lambda: _clear_earlier_save(folder))


def _clear_earlier_save(folder: Path) -> None:
    aside = folder.with_name(_REPLACED_PREFIX + folder.name)
    # A symbolic link is moved aside even if it leads to no checkpoint, so that the new save is not
    # written through it.
    if not (folder.is_symlink() or any((folder / n).exists() for n in (_LIST_NAME, _STATE_NAME))):
        return
    try:
        # If an even earlier save is aside already, this one takes its place only if it is intact.
        (verify if aside.exists() else _check_whole)(folder)
    except (Corrupt, NoSuchPath):
        _remove(folder)
        return
    except Unsupported:
        pass  # A later release wrote it, and it may well be whole.
    _remove(aside)
    # Another node that shares the directory may have moved it first.
    with contextlib.suppress(FileNotFoundError):
        folder.rename(aside)


def _remove(folder: Path) -> None:
    """Removes a folder. If it is a symbolic link, only the link is removed."""
    with contextlib.suppress(OSError):
        # The state file is removed first, so that a half-removed folder is not taken for whole.
        (folder if folder.is_symlink() else folder / _STATE_NAME).unlink()
    shutil.rmtree(folder, ignore_errors=True)


def mark_unfinished(folder: Path) -> dict[str, int]:
    """Marks the folder as unfinished. Returns its files' times, for `write_file_list`."""
    _known_intact.discard(local(folder))
    folder.mkdir(parents=True, exist_ok=True)
    _write_list(folder, None)
    return _modification_times(folder)


def write_file_list(folder: Path, before: Mapping[str, int], staged: list[str]) -> None:
    """Lists the files written since `mark_unfinished`, and those that the stager will add."""
    listed: dict[str, dict[str, int]] = {name: {} for name in staged}
    for name, modified in _modification_times(folder).items():
        if before.get(name) != modified and name != _LIST_NAME:
            size = (folder / name).stat().st_size
            checksum = (
                {"crc32": _crc32(folder / name)} if size <= _LARGEST_CHECKSUMMED_BYTES else {}
            )
            listed[name] = {"size": size, **checksum}
    _write_list(folder, listed)


def commit(folder: Path) -> None:
    """Makes the trainer's own files durable. Call it once the stager's files are durable."""
    names = read_retries.retrying(folder, lambda: _read_list(folder)) or ()
    listed = [folder / name for name in (*names, _LIST_NAME)]
    for path in (*listed, *{path.parent for path in listed}, folder.parent):
        sync(path)
    _known_intact.add(local(folder))
    _remove(folder.with_name(_REPLACED_PREFIX + folder.name))


def discard(folder: Path) -> None:
    """Removes a folder whose save failed, and puts back the one that it was to replace."""
    _remove(folder)
    with contextlib.suppress(OSError):
        folder.with_name(_REPLACED_PREFIX + folder.name).rename(folder)


def names_in(output_dir: Path) -> set[str]:
    """The names of the checkpoints that are there now, whole or not."""
    try:
        names = read_retries.retrying(output_dir, lambda: os.listdir(output_dir))
    except read_retries.ABSENT:
        return set()
    return set(filter(_FOLDER_NAME.fullmatch, names))


def prune(
    output_dir: Path, limit: int | None, kept: Collection[AnyPath], prunable: Collection[str]
) -> None:
    """Applies `save_total_limit`, except that all of `kept` stay and only intact folders count.

    It neither counts nor removes a link, or a folder whose name is not in `prunable`, since those
    may be another run's.
    """
    if limit is None or limit <= 0:
        return
    spared = {local(path) for path in kept}
    newest_first = reversed(sort_checkpoints(str(output_dir), use_mtime=True))
    found = (*map(Path, newest_first), *output_dir.glob(f"{_REPLACED_PREFIX}checkpoint-*"))
    others = [
        folder
        for folder in found
        if folder.name in prunable and not folder.is_symlink() and local(folder) not in spared
    ]
    if len(others) + len(spared) <= limit:
        return
    room = limit - sum(_is_intact(Path(path)) for path in spared)
    for folder in others:
        if room > 0:
            room -= _is_intact(folder)
        else:
            _remove(folder)


def _is_intact(folder: Path) -> bool:
    """Whether the folder is intact. One that cannot be read is taken not to be.

    Checksums are read only for a folder that this process has neither written nor verified before.
    """
    try:
        (_check_whole if local(folder) in _known_intact else verify)(folder)
    except (Error, OSError):
        return False
    return True


def verify(folder: AnyPath) -> None:
    """Waits for pending writes, then raises `Corrupt` unless the folder is whole and intact.

    Raises `StorageError` if it cannot be read, which is no reason to pass it over.
    """
    path = Path(local(folder))
    native.await_queued_writes(str(path))
    if not read_retries.retrying(path, path.is_dir):
        raise NoSuchPath(os.fsdecode(folder))
    _known_intact.discard(str(path))
    read_retries.retrying(path, lambda: _check_contents(path))
    _known_intact.add(str(path))


def _check_contents(path: Path) -> None:
    for name, facts in _check_whole(path).items():
        if "crc32" in facts:
            if _crc32(path / name) != facts["crc32"]:
                raise Corrupt(f"{path / name} is damaged or was edited{_edit_hint(path)}")
        elif name.endswith(_ARCHIVE_SUFFIXES):
            with open(path / name, "rb") as file:
                if not archive.verify(file, str(path / name)) and not facts:
                    raise Corrupt(f"{path / name} is damaged: it is not an archive")


def intact_checkpoints(output_dir: AnyPath) -> Iterator[Path]:
    """The checkpoints that pass `verify`, highest step first. Warns of those that it passes over.

    Raises `Corrupt` at the end if some were completed and none is intact.
    """
    native.await_queued_writes(local(output_dir))
    root = Path(os.fsdecode(output_dir))
    names = map(_FOLDER_NAME.fullmatch, names_in(root))
    found = sorted((int(name[2]), not name[1], root / name[0]) for name in names if name)
    damage: list[str] = []
    for _, _, folder in reversed(found):
        try:
            verify(folder)
        except (NoSuchPath, Corrupt) as error:
            warnings.warn(f"skipped {folder.name}: {error}", RuntimeWarning, stacklevel=3)
            if type(error) is Corrupt:
                damage.append(str(error))
        else:
            yield folder
            damage.clear()
    if damage:
        raise Corrupt(f"no checkpoint in {root} is intact:\n  " + "\n  ".join(damage))


def get_last_checkpoint(output_dir: AnyPath) -> str | None:
    """The highest checkpoint in `output_dir` that is whole and intact, or None if there is none.

    It waits for what a dead trainer left with the stager, and warns of the checkpoints that it
    passes over. If some were completed and none is intact, it raises `stoker.Corrupt`.
    """
    return next(map(str, intact_checkpoints(output_dir)), None)


class _Unfinished(Corrupt):
    """The save never got as far as writing all its files."""


def _check_whole(folder: Path) -> dict[str, dict[str, int]]:
    """Raises `Corrupt` unless the folder is whole. It reads none of the large files.

    Returns each file's name, with its size and checksum where those are known.
    """
    if not (folder / _LIST_NAME).exists():
        # Stoker did not write this folder. The stock Trainer writes its state file last, so a valid
        # one shows that the save ended.
        try:
            json.loads((folder / _STATE_NAME).read_bytes())
        except (FileNotFoundError, ValueError, RecursionError):
            raise _Unfinished(f"{folder} has no whole {_STATE_NAME}") from None
        return {
            name: {"size": (folder / name).stat().st_size} for name in _modification_times(folder)
        }
    listed = _read_list(folder)
    if listed is None:
        raise _Unfinished(f"{folder} was never completed")
    for name, facts in listed.items():
        if not (folder / name).is_file():
            kind = Corrupt if facts else _Unfinished
            raise kind(f"{folder} lacks {name}{_edit_hint(folder)}")
        if "size" in facts and (folder / name).stat().st_size != facts["size"]:
            raise Corrupt(f"{folder / name} is damaged or was edited{_edit_hint(folder)}")
    return listed


def _edit_hint(folder: Path) -> str:
    return f"; if that is your doing, delete {folder.name}/{_LIST_NAME} to use it as it is"


def _read_list(folder: Path) -> dict[str, dict[str, int]] | None:
    path = folder / _LIST_NAME
    try:
        stored = json.loads(read_limited(path, _LARGEST_LIST_MIB))
        if stored["version"] > _LIST_VERSION:
            raise Unsupported(
                f"{path} has version {stored['version']}, and this Stoker reads up to "
                f"{_LIST_VERSION}; upgrade Stoker"
            )
        listed = stored["files"]
        for name, facts in () if listed is None else listed.items():
            _check_entry(name, facts)
        return None if listed is None else dict(listed)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Corrupt(f"{path} is damaged: {error!r}") from error


def _check_entry(name: str, facts: Any) -> None:
    """Raises `ValueError` unless it describes a file that the folder could hold."""
    parts = os.fsencode(name).split(b"/")
    is_inside = all(0 < len(part) < 256 and part != b".." and 0 not in part for part in parts)
    if not is_inside or len(name) > _LONGEST_NAME:
        raise ValueError(f"{name[:80]!r} is not the name of a file in the folder")
    if any(type(facts[field]) is not int for field in facts.keys() & {"size", "crc32"}):
        raise ValueError(f"the size or the checksum of {name!r} is not a number")


def _write_list(folder: Path, listed: Any) -> None:
    draft = folder / f".{_LIST_NAME}-{native.new_attempt()}"
    draft.write_text(json.dumps({"version": _LIST_VERSION, "files": listed}, indent=2) + "\n")
    draft.replace(folder / _LIST_NAME)


def _modification_times(folder: Path) -> dict[str, int]:
    paths = (path for path in folder.rglob("*") if path.name[0] != "." and path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in paths}


def _crc32(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc
