"""Retries reads that fail.

An error in reading a file does not mean that the file is damaged: the same read may work later, or
for another user.
"""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from stoker import StorageError

_T = TypeVar("_T")

# These errors say that a file is not there, which another try would not change.
ABSENT = FileNotFoundError, NotADirectoryError, IsADirectoryError
_PAUSES = 0.05, 0.2, 0.5


def retrying(path: str | os.PathLike[str], read: Callable[[], _T]) -> _T:
    """Tries `read` up to four times, and then raises `StorageError`. `ABSENT` is raised as it is.

    `read` must open its files anew, since a stale NFS handle never recovers.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return read()
        except ABSENT:
            raise
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                name = error.filename or os.fspath(path)
                raise StorageError(f"cannot read {name}: {error.strerror or error}") from error
        time.sleep(pause)
