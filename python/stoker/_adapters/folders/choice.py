"""Verifies folders, and picks the one to resume from and those to remove."""

import os
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from stoker import Corrupt, Error
from stoker._adapters.paths import AnyPath, NoSuchPath, local
from stoker._checkpoint import read_retries
from stoker._native import checkpoint as native

from . import contents, file_list
from .layout import Layout
from .ranks import Ranks

# The folders that this process has written or verified, and has not since found damaged.
known_intact: set[str] = set()


def names_in(directory: AnyPath) -> list[str]:
    """Lists a directory, which may be absent."""
    path = os.fsdecode(directory)
    try:
        return read_retries.retrying(path, lambda: os.listdir(path))
    except read_retries.ABSENT:
        return []


def await_stagers(directory: AnyPath, ranks: Ranks) -> None:
    """Waits for what each rank's stager has yet to write there, perhaps for a dead trainer."""
    ranks.exchange(lambda: native.await_queued_writes(local(directory)))


def verify(folder: AnyPath, layout: Layout, ranks: Ranks) -> None:
    """Raises `Corrupt` on every rank unless the folder is intact. The ranks share the reading.

    Raises `StorageError` if it cannot be read, which is no reason to pass it over.
    """
    await_stagers(folder, ranks)
    path = Path(local(folder))

    def check_own_share() -> None:
        entries = file_list.check_whole(path, layout)
        for name in sorted(entries)[ranks.sharing.index(ranks.rank) :: len(ranks.sharing)]:
            file_list.check_file(path, name, entries[name])

    def check() -> None:
        if not read_retries.retrying(path, path.is_dir):
            raise NoSuchPath(os.fsdecode(folder))
        read_retries.retrying(path, check_own_share)

    known_intact.discard(str(path))
    ranks.exchange(check)
    known_intact.add(str(path))


def intact_version(folder: Path, layout: Layout, ranks: Ranks) -> Path:
    """Returns the folder once it is verified, or else the checkpoint that it was to replace."""
    try:
        verify(folder, layout, ranks)
    except Corrupt as error:
        if not ranks.on_leaders((aside := folder / contents.REPLACED).is_dir):
            raise
        verify(aside, layout, ranks)
        warnings.warn(f"took the earlier save of {folder}: {error}", RuntimeWarning, stacklevel=2)
        return aside
    return folder


def first_intact(folders: Iterable[Path], layout: Layout, ranks: Ranks) -> Path | None:
    """Returns the first that is intact, and warns of those that it passes over.

    Raises `Corrupt` if some were completed and none is intact.
    """
    damage: list[str] = []
    for folder in folders:
        try:
            return intact_version(folder, layout, ranks)
        except (NoSuchPath, Corrupt) as error:
            warnings.warn(f"skipped {folder.name}: {error}", RuntimeWarning, stacklevel=3)
            if type(error) is Corrupt:
                damage.append(str(error))
    if damage:
        raise Corrupt(f"no checkpoint in {folder.parent} is intact:\n  " + "\n  ".join(damage))
    return None


def prune(
    newest_first: Sequence[Path], limit: int | None, kept: Collection[AnyPath], layout: Layout
) -> None:
    """Leaves `limit` intact folders, among them all of `kept`.

    A symbolic link is neither counted nor removed, since it may lead to another run's.
    """
    if limit is None or limit <= 0:
        return
    spared = {local(path) for path in kept}
    others = [each for each in newest_first if not each.is_symlink() and local(each) not in spared]
    if len(others) + len(spared) <= limit:
        return
    room = limit - sum(_is_intact(Path(path), layout) for path in spared)
    for folder in others:
        if room > 0:
            room -= _is_intact(folder, layout)
        else:
            contents.remove(folder)


def _is_intact(folder: Path, layout: Layout) -> bool:
    """Whether the folder is intact. One that cannot be read is taken not to be.

    Checksums are read only for a folder that this process has neither written nor verified before.
    """
    try:
        if local(folder) in known_intact:
            file_list.check_whole(folder, layout)
        else:
            verify(folder, layout, Ranks())
    except (Error, OSError):
        return False
    return True
