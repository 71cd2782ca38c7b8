"""Checks of the paths that the adapters are given, and durable changes to them."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from typing import TypeAlias

from stoker import NotFound, Unsupported
from stoker._checkpoint.arguments import path_text

AnyPath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class NoSuchPath(NotFound, FileNotFoundError):
    """Also a `FileNotFoundError`, which is what code written for PyTorch catches."""

    def __init__(self, path: str) -> None:
        FileNotFoundError.__init__(self, errno.ENOENT, os.strerror(errno.ENOENT), path)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.filename,)


def local(path: AnyPath) -> str:
    """Returns the absolute path with links followed, so that a save replaces a link's target."""
    text = path_text(path)
    if "://" in text:
        raise Unsupported(f"{text} is a URL; give a path in a mounted file system")
    return os.path.realpath(text)


def sync(path: AnyPath) -> None:
    """Makes a file's contents durable, or a directory's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a temporary name beside `path`, and renames that file to `path` if the block succeeds.

    The block must make the file's contents durable. The rename is made durable here.
    """
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f".stoker-{secrets.token_hex(8)}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
    try:
        sync(folder)
    except PermissionError:  # The folder may be written and not read.
        os.sync()
