"""Clears a folder for a new save without losing the checkpoint in it, and removes folders."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from stoker import Corrupt, Unsupported
from stoker._adapters.paths import sync
from stoker._checkpoint import read_retries

from . import file_list
from .layout import Layout

REPLACED = ".stoker-replaced"
FAILURE_PREFIX = ".stoker-failed-"

_DRAFT = f"{REPLACED}-draft"
# A library overwrites its small files in place, which would change a hard link's contents too.
_LARGEST_COPIED_BYTES = 32 << 20


def prepare(folder: Path, layout: Layout) -> None:
    """Marks the folder as unfinished. A whole checkpoint in it stays under `REPLACED`."""
    folder.mkdir(parents=True, exist_ok=True)
    has_list = (folder / file_list.NAME).exists()
    earlier = read_retries.retrying(folder, lambda: _whole_entries(folder, layout))
    if earlier:
        _keep_aside(folder, [*earlier, *[file_list.NAME] * has_list])
    stale = {*earlier, *_listed_names(folder)} if has_list else set()
    file_list.write(folder, None)
    remove_files(folder, [*stale, *(path.name for path in folder.glob(f"{FAILURE_PREFIX}*"))])


def _whole_entries(folder: Path, layout: Layout) -> Iterable[str]:
    """Returns the files of the checkpoint that is worth keeping aside, if there is one."""
    try:
        entries = file_list.check_whole(folder, layout)
        # If an even earlier save is aside already, this one takes its place only if it is intact.
        for name, facts in entries.items() if (folder / REPLACED).exists() else ():
            file_list.check_file(folder, name, facts)
    except Corrupt:
        return ()
    except Unsupported:  # A later release wrote it, and it may well be whole.
        return list(file_list.owned_files(folder, layout))
    return entries


def _listed_names(folder: Path) -> list[str]:
    try:
        return list(read_retries.retrying(folder, lambda: file_list.read(folder)) or ())
    except (Corrupt, Unsupported):
        return []


def _keep_aside(folder: Path, names: list[str]) -> None:
    shutil.rmtree(draft := folder / _DRAFT, ignore_errors=True)
    for name in names:
        source = _entry_path(folder, name)
        (target := _entry_path(draft, name)).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, copy_function=_duplicate, dirs_exist_ok=True)
        elif not target.exists():
            # A listed file is removed before the library runs, so it is never overwritten.
            _duplicate(source, target, may_link=file_list.NAME in names)
    for name in file_list.unchecked_files(folder):
        # A load hook needs these. They stay in the folder too, so a link would not do.
        if not (draft / name).exists() and os.path.getsize(folder / name) <= _LARGEST_COPIED_BYTES:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            _duplicate(folder / name, draft / name, may_link=False)
    for part in {draft, *(_entry_path(draft, name).parent for name in names)}:
        sync(part)
    drop_replaced(folder)
    draft.rename(folder / REPLACED)
    sync(folder)


def _duplicate(source: str | Path, target: str | Path, may_link: bool = True) -> None:
    if may_link or os.path.getsize(source) > _LARGEST_COPIED_BYTES:
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            os.link(source, target)
            return
    shutil.copy2(source, target)
    sync(target)


def _entry_path(folder: Path, name: str) -> Path:
    """A manifest's entry stands for the whole folder that holds it."""
    return folder / name.removesuffix(file_list.MANIFEST_SUFFIX)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Removes those that are there, but nothing that a symbolic link leads to."""
    for name in names:
        path = _entry_path(folder, name)
        if not path.parent.resolve().is_relative_to(folder.resolve()):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def drop_replaced(folder: Path) -> None:
    """Removes the checkpoint that was kept aside. The rename keeps it from being seen in part."""
    if (folder / REPLACED).exists():
        shutil.rmtree(trash := folder / f"{REPLACED}-trash", ignore_errors=True)
        (folder / REPLACED).rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


def roll_back(folder: Path, written: Iterable[str], *, is_new: bool) -> None:
    """Removes what a failed save wrote, and puts back what it was to replace."""
    if is_new:
        remove(folder)
        return
    # The failure may be that the disk is full, so the large files go first.
    remove_files(folder, [*written, *(path.name for path in folder.glob(f"{FAILURE_PREFIX}*"))])
    if not (aside := folder / REPLACED).exists():
        (folder / file_list.NAME).unlink(missing_ok=True)
        return
    file_list.write(folder, None)

    def put_back(source: str, target: str) -> None:
        if Path(source) != aside / file_list.NAME:
            Path(target).unlink(missing_ok=True)
            _duplicate(source, target)

    shutil.copytree(aside, folder, copy_function=put_back, dirs_exist_ok=True)
    if (aside / file_list.NAME).exists():
        (aside / file_list.NAME).replace(folder / file_list.NAME)
    else:
        (folder / file_list.NAME).unlink()
    sync(folder)
    drop_replaced(folder)


def remove(folder: Path) -> None:
    """Removes a folder so that it is never taken for whole meanwhile. Of a link, only the link."""
    with contextlib.suppress(OSError):
        if folder.is_symlink():
            folder.unlink()
            return
        with contextlib.suppress(OSError):
            file_list.write(folder, None)
        drop_replaced(folder)
        remove_files(folder, set(os.listdir(folder)) - {file_list.NAME})
    shutil.rmtree(folder, ignore_errors=True)
