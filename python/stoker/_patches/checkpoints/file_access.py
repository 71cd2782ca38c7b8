"""Tells the adapters before this process uses a file, so that it can wait for a pending one.

Python's audit events announce most uses. Those that have none are wrapped: `os.stat`, which is how
code asks whether a file exists, and the function with which safetensors opens a file from Rust.
"""

import enum
import os
import sys
from collections.abc import Callable, Sized
from typing import Any

from stoker._patches.patch import Patch

# It has no installer, since it uses only documented functions.
PATCH = Patch(
    __name__,
    tested_with="Python 3.11",
    without_it="cannot have a script wait for a checkpoint's pending files",
)


class Access(enum.Enum):
    READ = enum.auto()  # This includes listing a folder.
    WRITE = enum.auto()
    STAT = enum.auto()
    REMOVE = enum.auto()  # This includes renaming, from the path or to it.
    RUN = enum.auto()  # Another program may do any of those.


# For each audit event, the kind of access and the positions of the paths among its arguments.
_EVENTS = {
    "open": (Access.READ, [0]),
    "os.listdir": (Access.READ, [0]),
    "os.scandir": (Access.READ, [0]),
    "os.link": (Access.READ, [0]),
    "os.chmod": (Access.WRITE, [0]),
    "os.chown": (Access.WRITE, [0]),
    "os.truncate": (Access.WRITE, [0]),
    "os.utime": (Access.WRITE, [0]),
    "os.remove": (Access.REMOVE, [0]),
    "os.rename": (Access.REMOVE, [0, 1]),
    "os.rmdir": (Access.REMOVE, [0]),
    "shutil.rmtree": (Access.REMOVE, [0]),
    "os.exec": (Access.RUN, []),
    "os.posix_spawn": (Access.RUN, []),
    "os.system": (Access.RUN, []),
    "subprocess.Popen": (Access.RUN, []),
}

_Listener = Callable[[Access, str], None]


class _Announced:
    """Stands in for a built-in function whose first argument is a path.

    Like a built-in and unlike a Python function, it does not become a method inside a class.
    """

    def __init__(self, stock: Any, access: Access, announce: Callable[[Access, Any], None]) -> None:
        self.__wrapped__, self._access, self._announce = stock, access, announce
        self.__name__ = stock.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._announce(self._access, args[0] if args else kwargs.get("path"))
        return self.__wrapped__(*args, **kwargs)


def listen(listener: _Listener, *, while_any: Sized) -> None:
    """Has `listener` called from now on, whenever `while_any` is not empty. There is only one."""

    def announce(access: Access, path: Any) -> None:
        if while_any and isinstance(path, str | bytes | os.PathLike):
            listener(access, os.fsdecode(path))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if not while_any or event not in _EVENTS:
            return
        access, positions = _EVENTS[event]
        if access is Access.RUN:
            listener(access, "/")
        elif event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY:
            access = Access.WRITE
        for position in positions:
            announce(access, "." if arguments[position] is None else arguments[position])

    if not _is_listening:
        _is_listening.append(True)
        sys.addaudithook(audit)
        stat = _Announced(os.stat, Access.STAT, announce)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            functions.add(stat)
        os.stat = stat
    for module in filter(None, map(sys.modules.get, ("safetensors", "safetensors.torch"))):
        if not isinstance(stock := getattr(module, "safe_open", None), _Announced | None):
            vars(module)["safe_open"] = _Announced(stock, Access.READ, announce)


_is_listening: list[bool] = []
