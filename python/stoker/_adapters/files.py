"""`stoker.save` and `stoker.load`."""

import os
import pickle
from typing import IO, Any

import torch

from stoker import InvalidArgument, PermissionDenied
from stoker._native import checkpoint as native

from . import archive
from .paths import AnyPath, NoSuchPath, local
from .pending import FileHandle, pending


def save(
    obj: object,
    path: AnyPath | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = torch.serialization.DEFAULT_PROTOCOL,
) -> FileHandle:
    """Like `torch.save`, but returns once the stager has a copy, and the file appears later.

    On return the save survives this process, and `obj` may change. The file is replaced whole or
    not at all. An earlier save's failure that nobody waited for is raised here, after this one has
    been staged all the same. An open file, a pipe or a device is written at once.
    """
    stream: Any = path
    if not hasattr(path, "write"):
        if isinstance(obj, str | os.PathLike) and not isinstance(path, str | bytes | os.PathLike):
            raise InvalidArgument("the object comes first, as in stoker.save(obj, path)")
        target = local(stream)
        if os.path.isdir(stream) or os.fsdecode(stream).endswith("/"):
            raise InvalidArgument(f"cannot save to {target}, which names a directory")
        if os.path.isfile(stream) or not os.path.exists(stream):
            _check_writable(target)
            records = archive.records(obj, pickle_module, pickle_protocol)
            plan = native.Plan.archive([(name, data.numel()) for name, data in records.items()])
            return pending.stage(target, plan, list(records.values()))
        stream = os.fsdecode(stream)
    torch.save(obj, stream, pickle_module, pickle_protocol)
    return FileHandle()


def _check_writable(path: str) -> None:
    """Raises at the call what the stager would find later, or would replace regardless."""
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise NoSuchPath(folder)
    for needed in (folder, path) if os.path.exists(path) else (folder,):
        if not os.access(needed, os.W_OK, effective_ids=True):
            raise PermissionDenied(f"cannot save {path}: {needed} is read-only")


def load(
    path: AnyPath | IO[bytes], map_location: Any = None, pickle_module: Any = None, **options: Any
) -> Any:
    """`torch.load`, after waiting for pending saves of the file and checking its checksums.

    The arguments are `torch.load`'s, and so is the rule for `weights_only`.

    Raises:
        Corrupt: The file is damaged or cut short.
        NotFound: There is no such file. It is a `FileNotFoundError` too.
    """
    stream: Any = path
    if hasattr(path, "read"):
        if stream.tell() == 0:
            archive.verify(stream, str(getattr(path, "name", "the stream")))
            stream.seek(0)
        return torch.load(stream, map_location, pickle_module, **options)
    target = local(stream)
    pending.wait(target)
    native.settle(target)
    try:
        file = open(target, "rb")  # noqa: SIM115
    except FileNotFoundError:
        raise NoSuchPath(os.fsdecode(stream)) from None
    except IsADirectoryError:
        raise InvalidArgument(
            f"{target} is a directory; stoker.load reads one file, and "
            "stoker.Checkpointer(directory).restore(state) a directory of steps"
        ) from None
    with file:
        # By descriptor, so that what is loaded is what was checked even if a save replaces it.
        checked = f"/proc/self/fd/{file.fileno()}" if archive.verify(file, target) else stream
        return torch.load(checked, map_location, pickle_module, **options)
