"""A folder's `stoker-files.json`, and the checks of its files. docs/formats.md has the format.

A folder is *whole* if all its files are there at their full size, and *intact* if their checksums
match too.
"""

import contextlib
import itertools
import json
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from stoker import Corrupt, Error, Unsupported
from stoker._adapters import archive
from stoker._limited_read import read_limited
from stoker._native import checkpoint as native

from .layout import Layout

NAME = "stoker-files.json"
MANIFEST_SUFFIX = "/stoker.json"

Entries: TypeAlias = dict[str, dict[str, int]]

_VERSION = 1
_LARGEST_MIB = 64
_LONGEST_NAME = 1024
_MOST_SEARCHED = 2000
_ARCHIVE_SUFFIXES = (".pt", ".pth", ".bin")


class Unfinished(Corrupt):
    """The save never got as far as writing all its files."""


def write(folder: Path, entries: Entries | None, unchecked: Sequence[str] = ()) -> None:
    """Replaces the list. None marks the folder as unfinished."""
    stored = {
        "version": _VERSION,
        "files": entries,
        **({"unchecked": unchecked} if unchecked else {}),
    }
    draft = folder / f".{NAME}-{secrets.token_hex(8)}"
    draft.write_text(json.dumps(stored, indent=2) + "\n")
    draft.replace(folder / NAME)


def read(folder: Path) -> Entries | None:
    path = folder / NAME
    try:
        stored = json.loads(read_limited(path, _LARGEST_MIB))
        if stored["version"] > _VERSION:
            raise Unsupported(
                f"{path} has version {stored['version']}, and this Stoker reads up to "
                f"{_VERSION}; upgrade Stoker"
            )
        entries = stored["files"]
        for name, facts in () if entries is None else entries.items():
            _check_entry(name, facts)
        return None if entries is None else dict(entries)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Corrupt(f"{path} is damaged: {error!r}") from error


def _check_entry(name: str, facts: Any) -> None:
    """Raises `ValueError` unless it describes a file that the folder could hold."""
    parts = os.fsencode(name).split(b"/")
    is_inside = all(
        0 < len(part) < 256 and part not in (b".", b"..") and 0 not in part for part in parts
    )
    if not is_inside or len(name) > _LONGEST_NAME:
        raise ValueError(f"{name[:80]!r} is not the name of a file in the folder")
    if any(type(facts[field]) is not int for field in facts.keys() & {"size", "crc32"}):
        raise ValueError(f"the size or the checksum of {name!r} is not a number")


def owned_files(folder: Path, layout: Layout) -> Iterator[str]:
    """The names of the files that the layout counts as the checkpoint's. None is hidden."""
    for top in folder.iterdir():
        if top.name[0] != "." and top.name != NAME and layout.owns(top.name):
            for path in top.rglob("*") if top.is_dir() else (top,):
                if path.name[0] != "." and path.is_file():
                    yield str(path.relative_to(folder))


def written_by_hooks(folder: Path, layout: Layout) -> list[str]:
    """The files that are not the layout's and were written since the folder was marked unfinished.

    The folder may hold any amount of the script's own, so the search is limited.
    """
    began, names = (folder / NAME).stat().st_mtime_ns, []
    tops = [top for top in folder.iterdir() if top.name[0] != "." and not layout.owns(top.name)]
    below = (path for top in tops if not top.is_symlink() for path in top.rglob("*"))
    for path in itertools.islice(itertools.chain(tops, below), _MOST_SEARCHED):
        with contextlib.suppress(OSError):
            is_new = path.is_file() and path.stat().st_mtime_ns >= began
            if is_new and path.name[0] != "." and path.name != NAME:
                names.append(str(path.relative_to(folder)))
    return names


def unchecked_files(folder: Path) -> list[str]:
    """The files that hooks wrote in the folder's save, and that have not been changed since."""
    names = []
    with contextlib.suppress(Error, OSError, ValueError, TypeError, AttributeError, RecursionError):
        listed = (folder / NAME).stat().st_mtime_ns
        for name in json.loads(read_limited(folder / NAME, _LARGEST_MIB)).get("unchecked", ()):
            _check_entry(name, {})
            if (folder / name).is_file() and (folder / name).stat().st_mtime_ns <= listed:
                names.append(name)
    return names


def is_outdated(folder: Path, layout: Layout) -> bool:
    """Whether the library, run without Stoker, has saved all of the folder again since its list."""
    try:
        return _is_outdated(folder, layout, read(folder) or {})
    except (Error, OSError):
        return False


def _is_outdated(folder: Path, layout: Layout, entries: Entries) -> bool:
    # In Stoker's own save, the files that are not staged come before the list.
    if layout.last_file not in entries or all(not e or e.get("staged") for e in entries.values()):
        return False
    listed, paths = (folder / NAME).stat().st_mtime_ns, [folder / name for name in entries]
    if not all(path.is_file() and path.stat().st_mtime_ns > listed for path in paths):
        return False
    # In a copy the files may be newer too, but they are the same.
    crc = describe(folder / layout.last_file)["crc32"]
    return crc != entries[layout.last_file].get("crc32", crc)


def describe(path: Path) -> dict[str, int]:
    """Reads a file, and returns its entry."""
    size = crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            size, crc = size + len(chunk), native.crc32(chunk, crc)
    return {"size": size, "crc32": crc}


def check_whole(folder: Path, layout: Layout) -> Entries:
    """Raises `Corrupt` unless the folder is whole, and returns its entries. It reads little."""
    if not (folder / NAME).exists():
        return _check_stock_folder(folder, layout)
    if (entries := read(folder)) is None:
        raise Unfinished(f"{folder} was never completed")
    if _is_outdated(folder, layout, entries):
        return _check_stock_folder(folder, layout)
    if missing := [name for name in entries if not (folder / name).is_file()]:
        awaited = [name for name in missing if not entries[name] or entries[name].get("staged")]
        kind = Unfinished if awaited else Corrupt
        raise kind(f"{folder} lacks {(awaited or missing)[0]}{_edit_hint(folder)}")
    for name, facts in entries.items():
        if "size" in facts and (folder / name).stat().st_size != facts["size"]:
            raise _damaged(folder, name)
    return entries


def _check_stock_folder(folder: Path, layout: Layout) -> Entries:
    """Where the library saved by itself, only its last file shows that the save ended."""
    if layout.last_file is not None:
        try:
            contents = (folder / layout.last_file).read_bytes()
            if layout.last_file.endswith(".json"):
                json.loads(contents)
        except (FileNotFoundError, ValueError, RecursionError):
            raise Unfinished(f"{folder} has no whole {layout.last_file}") from None
    return {name: {"size": (folder / name).stat().st_size} for name in owned_files(folder, layout)}


def check_file(folder: Path, name: str, facts: dict[str, int]) -> None:
    """Reads a file of a whole folder, and raises `Corrupt` unless its checksums match."""
    path = folder / name
    if "crc32" in facts:
        if describe(path)["crc32"] != facts["crc32"]:
            raise _damaged(folder, name)
    elif not facts and name.endswith(MANIFEST_SUFFIX):
        step = native.find_step(str(path.parent))
        if step is None or step.status in ("incomplete", "damaged"):
            raise _damaged(folder, name)
        native.Snapshot(step, memory=False).verify()
    elif not facts or name.endswith(_ARCHIVE_SUFFIXES):
        with open(path, "rb") as file:
            if not archive.verify(file, str(path)) and not facts:
                raise Corrupt(f"{path} is damaged: it is not an archive")


def _damaged(folder: Path, name: str) -> Corrupt:
    return Corrupt(f"{folder / name} is damaged or was edited{_edit_hint(folder)}")


def _edit_hint(folder: Path) -> str:
    return f"; if that is your doing, delete {folder.name}/{NAME} to use it as it is"
