"""Has any code in this process that uses a pending file wait until the file is there."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from stoker import Error
from stoker._patches.checkpoints import file_access
from stoker._patches.checkpoints.file_access import Access

Concerns = Callable[[Access, str], bool]


class Watch(NamedTuple):
    """A pending save. It is watched until a wait for it has succeeded, or `is_over` says so."""

    concerns: Concerns
    """Whether that use of that absolute path must wait."""
    wait: Callable[[], None]
    is_over: Callable[[], bool] = lambda: False


_watches: dict[Watch, None] = {}
_this_thread = threading.local()
os.register_at_fork(after_in_child=_watches.clear)


def prepare() -> None:
    """Installs the hooks. That takes some milliseconds, which a first save is spared."""
    file_access.listen(_before_access, while_any=_watches)


def watch(save: Watch) -> None:
    prepare()
    _watches[save] = None


def forget(save: Watch | None) -> None:
    if save is not None:
        _watches.pop(save, None)


@contextlib.contextmanager
def not_waiting() -> Iterator[None]:
    """In this block, this thread sees the files as they are."""
    earlier = getattr(_this_thread, "is_exempt", False)
    _this_thread.is_exempt = True
    try:
        yield
    finally:
        _this_thread.is_exempt = earlier


def _before_access(access: Access, given: str) -> None:
    if getattr(_this_thread, "is_exempt", False):
        return
    with not_waiting():
        try:
            path = os.path.realpath(given)
        except (OSError, ValueError):  # The access itself will say what is wrong.
            return
        for save in list(_watches):
            if save.is_over():
                forget(save)
            elif save.concerns(access, path):
                try:
                    save.wait()
                except Error:
                    # These two may be a bystander's, to whom a failed save means nothing.
                    if access not in (Access.STAT, Access.RUN):
                        raise
                else:
                    forget(save)


def _is_within(path: str, folder: str) -> bool:
    return os.path.commonpath((path, folder)) == folder


def uses_of_folder(folder: str, awaited: Collection[str]) -> Concerns:
    """`awaited` has the files that are yet to come. Others may be added to the folder meanwhile."""

    def concerns(access: Access, path: str) -> bool:
        if access is Access.RUN or path in awaited:
            return True
        if access is Access.REMOVE:
            # The folder beside it may be the older checkpoint, which must outlast a failed save.
            is_beside = os.path.dirname(path) == os.path.dirname(folder) and os.path.isdir(path)
            return is_beside or _is_within(path, folder) or _is_within(folder, path)
        return access is Access.READ and _is_within(path, folder)

    return concerns


def uses_of_folders_around(file: str, top: str) -> Concerns:
    """Listing or moving a folder in `top` that has the file, and starting a program."""

    def concerns(access: Access, path: str) -> bool:
        if access is Access.READ:
            return _is_within(file, path) and _is_within(path, top)
        return access is Access.RUN or (access is Access.REMOVE and _is_within(file, path))

    return concerns


def uses_of_file(file: str) -> Concerns:
    folder, suffix = os.path.dirname(file), os.path.splitext(file)[1]

    def concerns(access: Access, path: str) -> bool:
        if access is Access.REMOVE:
            is_beside = os.path.dirname(path) == folder and path.endswith(suffix)
            return is_beside or _is_within(file, path)
        return access is Access.RUN or path == file or (access is Access.READ and path == folder)

    return concerns
