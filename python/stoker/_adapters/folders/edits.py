"""Keeps a folder's list true when the script itself changes a whole checkpoint."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from stoker import Error

from . import file_list
from .layout import Layout

# Each file that has changed, with its new entry, or with None if it is gone.
Changes = dict[str, dict[str, int] | None]


class Snapshot:
    """A whole folder, just before the script's code runs. Damage from before stays damage."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.folder = folder
        self._entries = file_list.check_whole(folder, layout)
        self._stamps = {name: _stamp(folder / name) for name in self._entries}

    def changes(self) -> Changes:
        changes: Changes = {}
        for name, before in self._stamps.items():
            if (now := _stamp(self.folder / name)) is None:
                changes[name] = None
            elif now != before:
                facts = file_list.describe(self.folder / name)
                if facts["crc32"] != self._entries[name].get("crc32"):
                    changes[name] = facts
        return changes

    def accept(self, changes: Changes) -> None:
        if changes and (self.folder / file_list.NAME).exists():
            entries = {**self._entries, **changes}
            file_list.write(self.folder, {n: e for n, e in entries.items() if e is not None})


def snapshots(folders: Iterable[Path], layout: Layout) -> list[Snapshot]:
    """Leaves out links, and the folders that have no list or are not whole."""
    taken = []
    for folder in folders:
        with contextlib.suppress(Error, OSError):
            if not folder.is_symlink() and (folder / file_list.NAME).exists():
                taken.append(Snapshot(folder, layout))
    return taken


def give_up_list(file: Path) -> None:
    """The file is about to be saved anew. If it is listed, the folder becomes a stock one."""
    with contextlib.suppress(Error, OSError):
        if file.name in (file_list.read(file.parent) or ()):
            (file.parent / file_list.NAME).unlink()


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
