"""Checks of the paths that the adapters are given."""

import errno
import os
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
    """The absolute path with links followed, so that a save replaces a link's target."""
    text = path_text(path)
    if "://" in text:
        raise Unsupported(f"{text} is a URL; give a path in a mounted file system")
    return os.path.realpath(text)
