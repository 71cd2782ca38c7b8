"""`stoker.save` and `stoker.load`, which stand in for `torch.save` and `torch.load`."""

import contextlib
import os
import pickle
import stat
from collections.abc import Callable
from typing import IO, Any

import torch

from stoker import InvalidArgument, PermissionDenied
from stoker._checkpoint import read_retries
from stoker._job import progress
from stoker._native import checkpoint as native

from . import archive
from .paths import AnyPath, NoSuchPath, local, replacing, sync
from .pending import FileSaveHandle, pending


@progress.Saving()
def save(
    obj: object,
    f: AnyPath | IO[bytes] | None = None,
    pickle_module: Any = pickle,
    pickle_protocol: int = torch.serialization.DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    wait: bool = True,
    path: AnyPath | IO[bytes] | None = None,
) -> FileSaveHandle:
    """Like `torch.save`, but returns once the file is durable, and replaces it whole or not at all.

    If an earlier save failed and nobody waited for it, this call makes its own save and then
    raises that failure.

    Args:
        wait: With False, it returns once the stager has a copy, and the file appears later. The
            save then survives this process, and `obj` may change.
        path: Another name for `f`.
    """
    if (f is None) == (path is None):
        raise InvalidArgument("give one file to save to, as in stoker.save(obj, path)")
    file: Any = path if f is None else f
    options = pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record

    def stock_save(to: Any) -> None:
        torch.save(obj, to, pickle_module, *options)

    if hasattr(file, "write"):
        stock_save(file)
        if wait:
            _sync_stream(file)
        return FileSaveHandle()
    if isinstance(obj, str | os.PathLike) and not isinstance(file, str | bytes | os.PathLike):
        raise InvalidArgument("the object comes first, as in stoker.save(obj, path)")
    target = local(file)
    if os.path.isdir(file) or os.fsdecode(file).endswith("/"):
        raise InvalidArgument(f"cannot save to {target}, which names a directory")
    # A pipe or a device cannot be replaced by a rename, so it is written in place.
    if os.path.exists(file) and not os.path.isfile(file):
        stock_save(os.fsdecode(file))
        return FileSaveHandle()
    _check_writable(target)
    if _use_new_zipfile_serialization:
        records = archive.records(obj, pickle_module, pickle_protocol)
        if _disable_byteorder_record:
            del records["byteorder"]
        plan = native.Plan.archive([(name, data.numel()) for name, data in records.items()])
        handle = pending.stage(target, plan, list(records.values()), awaited=wait)
    else:
        handle = _save_without_stager(target, stock_save)
    if wait:
        handle.wait()
    pending.raise_failure()
    return handle


def _sync_stream(stream: IO[bytes]) -> None:
    stream.flush()
    try:
        descriptor = stream.fileno()
    except (AttributeError, OSError):  # It is in memory, or not a file of the system's.
        return
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.fsync(descriptor)


def _save_without_stager(target: str, write: Callable[[str], None]) -> FileSaveHandle:
    """Writes PyTorch's old format in this process, since the stager writes only archives."""
    # Wait for the stager's earlier saves of this path, which would otherwise overwrite this one.
    native.await_queued_writes(target)
    with replacing(target) as draft:
        write(draft)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
        sync(draft)
    return FileSaveHandle(target)


def _check_writable(path: str) -> None:
    """Raises now if `torch.save` would fail on `path`.

    The stager would find a missing folder only after the call had returned. It would also replace a
    read-only file, because it renames a new file into place.
    """
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise NoSuchPath(folder)
    for needed in (folder, path) if os.path.exists(path) else (folder,):
        if not os.access(needed, os.W_OK, effective_ids=True):
            raise PermissionDenied(f"cannot save {path}: {needed} is read-only")


@progress.Restoring()
def load(
    f: AnyPath | IO[bytes], map_location: Any = None, pickle_module: Any = None, **options: Any
) -> Any:
    """`torch.load`, after waiting for pending saves of the file and checking its checksums.

    The arguments are `torch.load`'s, and so is the rule for `weights_only`.

    Raises:
        Corrupt: The file is damaged or cut short.
        NotFound: There is no such file. It is a `FileNotFoundError` too.
        StorageError: The file could not be read, which says nothing of its contents.
    """
    stream: Any = f
    if hasattr(f, "read"):
        if stream.tell() == 0:
            archive.verify(stream, str(getattr(f, "name", "the stream")))
            stream.seek(0)
        return torch.load(stream, map_location, pickle_module, **options)
    target = local(stream)
    pending.wait(target)
    native.await_queued_writes(target)

    def open_and_verify() -> tuple[IO[bytes], bool]:
        with contextlib.ExitStack() as opened:
            file = opened.enter_context(open(target, "rb"))
            is_archive = archive.verify(file, target)
            opened.pop_all()
        return file, is_archive

    try:
        file, is_archive = read_retries.retrying(target, open_and_verify)
    except FileNotFoundError:
        raise NoSuchPath(os.fsdecode(stream)) from None
    except IsADirectoryError:
        raise InvalidArgument(
            f"{target} is a directory; stoker.load reads one file, and "
            "stoker.Checkpointer(directory).restore(state) a directory of steps"
        ) from None
    with file:
        # The file is loaded through its descriptor, so that it is the one that was checked even if
        # a save has replaced it since.
        checked = f"/proc/self/fd/{file.fileno()}" if is_archive else stream
        return torch.load(checked, map_location, pickle_module, **options)
