"""Tells the adapters before this process uses a file, so that it can wait for a pending one.

Python's audit events announce most uses. Those that have none are wrapped: `os.stat`, which is how
code asks whether a file exists, and those with which safetensors and `torch.save` open one.
"""

import enum
import functools
import os
import sys
import types
from collections.abc import Callable, Sized
from typing import Any

from stoker._patches.patch import Patch

# It has no installer, since a function that is not there is only left unwrapped.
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


# Each module's function that writes tensors natively, and the position of its path.
_TENSOR_WRITERS = {
    "torch.serialization": ("_open_zipfile_writer", 0),
    "safetensors.torch": ("serialize_file", 1),
}
# Each of these is told of the path before those functions write it, even if nothing is pending.
before_tensors_are_written: set[Callable[[str], None]] = set()


class _Announced:
    """Stands in for a built-in function that takes a path.

    Like a built-in and unlike a Python function, it does not become a method inside a class.
    """

    def __init__(self, stock: Any, announce: Callable[[Any], None], position: int = 0) -> None:
        self.__wrapped__, self._announce, self._position = stock, announce, position
        self.__name__ = stock.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > self._position:
            self._announce(args[self._position])
        else:
            self._announce(kwargs.get("path", kwargs.get("filename")))
        return self.__wrapped__(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)


def listen(listener: _Listener, *, while_any: Sized) -> None:
    """Has `listener` called from now on, whenever `while_any` is not empty. There is only one."""

    def announce(access: Access, path: Any) -> None:
        if while_any and isinstance(path, str | bytes | os.PathLike):
            listener(access, os.fsdecode(path))

    def announce_tensors(path: Any) -> None:
        announce(Access.WRITE, path)
        if isinstance(path, str | os.PathLike):
            for tell in before_tensors_are_written:
                tell(os.fsdecode(path))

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
        stat = _Announced(os.stat, functools.partial(announce, Access.STAT))
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            functions.add(stat)
        os.stat = stat
    for name, (function, position) in _TENSOR_WRITERS.items():
        if (stock := _unwrapped(name, function)) is not None:
            setattr(sys.modules[name], function, _Announced(stock, announce_tensors, position))
    if (stock := _unwrapped("safetensors", "safe_open")) is not None:
        safe_open = _Announced(stock, functools.partial(announce, Access.READ))
        # Any module may have imported it by name already. This lookup wakes no lazy module.
        for module in list(sys.modules.values()):
            if issubclass(type(module), types.ModuleType):
                names = object.__getattribute__(module, "__dict__")
                if names.get("safe_open") is stock:
                    names["safe_open"] = safe_open


def _unwrapped(module: str, name: str) -> Any:
    function = getattr(sys.modules.get(module), name, None)
    return None if isinstance(function, _Announced) else function


_is_listening: list[bool] = []
