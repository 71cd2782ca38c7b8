"""Lightning's checkpoint plugin, and the wrappers that `ModelCheckpoint` needs beside it.

`ModelCheckpoint` assumes that a file exists as soon as it has been saved. With the plugin it may
appear later, so each method that depends on the file is wrapped to wait for it.
"""

import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any

from fsspec.core import split_protocol  # type: ignore[import-untyped]
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from stoker._native import checkpoint as native
from stoker._patches import lightning_callback

from . import files
from .paths import local, replacing
from .pending import pending
from .removals import removals

# This is true while `ModelCheckpoint` makes a save whose file nobody will open at once.
_may_write_later = contextvars.ContextVar("may_write_later", default=False)


def _unresolved_path(path: _PATH) -> str | None:
    """Returns the absolute path without following links, or None for a URL."""
    protocol, rest = split_protocol(os.fspath(path))
    is_local = protocol in (None, "file", "local")
    return os.path.join(os.getcwd(), os.path.expanduser(rest)) if is_local else None


def _resolved_path(path: _PATH) -> str | None:
    unresolved = _unresolved_path(path)
    return None if unresolved is None else local(unresolved)


def _on_cpu(storage: Any, _location: str) -> Any:
    return storage


class CheckpointIO(TorchCheckpointIO):
    """Writes ordinary `.ckpt` files through the stager, and checks them when they are loaded.

    `ModelCheckpoint`'s saves return once they survive the process, unless a logger may read them.
    Any other save waits until it is durable, since its caller may open the file next.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _PATH, storage_options: Any = None
    ) -> None:
        if storage_options is not None or (unresolved := _unresolved_path(path)) is None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        removals.wait(local(unresolved))
        if os.path.islink(unresolved):
            # The link itself is replaced, since its target is some other checkpoint.
            with replacing(unresolved) as draft:
                files.save(checkpoint, draft)
        else:
            os.makedirs(os.path.dirname(unresolved), exist_ok=True)
            files.save(checkpoint, unresolved, wait=not _may_write_later.get())

    def load_checkpoint(
        self, path: _PATH, map_location: Any = _on_cpu, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if (target := _resolved_path(path)) is None:
            return super().load_checkpoint(path, map_location, weights_only)
        loaded: dict[str, Any] = files.load(target, map_location, weights_only=weights_only)
        return loaded

    def remove_checkpoint(self, path: _PATH) -> None:
        remove = functools.partial(super().remove_checkpoint, path)
        if (target := _resolved_path(path)) is None:
            remove()
        else:
            removals.request(target, remove)

    def teardown(self) -> None:
        removals.wait()
        pending.wait()


_around = functools.partial(lightning_callback.around, CheckpointIO)


@_around("_save_checkpoint")
def _save_in_background(call: Callable[[], None], self: Any, trainer: Any, **_: Any) -> None:
    # A subclass's own method may use the file as soon as this one returns.
    is_stock = type(self)._save_checkpoint is ModelCheckpoint._save_checkpoint
    may_write_later = is_stock and not any(map(_reads_checkpoints, trainer.loggers))
    token = _may_write_later.set(may_write_later)
    try:
        call()
    finally:
        _may_write_later.reset(token)


def _reads_checkpoints(logger: Any) -> bool:
    """Whether a logger's `after_save_checkpoint` may open a file, which must then be there."""
    method = getattr(logger.after_save_checkpoint, "__func__", None)
    if method in (Logger.after_save_checkpoint, TensorBoardLogger.after_save_checkpoint):
        return False
    if getattr(method, "__module__", "").startswith("lightning.pytorch.loggers."):
        return bool(getattr(logger, "_log_model", True))
    return bool(getattr(logger, "reads_checkpoints", True))


@_around("file_exists")
def _count_pending_files(call: Callable[[], bool], filepath: _PATH, **_: Any) -> bool:
    """Waits for a pending file, or its name would look free and be used for another checkpoint."""
    if (target := _resolved_path(filepath)) is not None:
        removals.wait(target)
        if not os.path.exists(target):
            pending.wait(target)
    return call()


@_around("_link_checkpoint")
def _link_once_durable(call: Callable[[], None], filepath: _PATH, **_: Any) -> None:
    if (target := _resolved_path(filepath)) is not None:
        pending.wait(target)
    call()


@_around("_find_last_checkpoints")
def _wait_for_a_dead_jobs_files(call: Callable[[], set[str]], self: Any, trainer: Any) -> set[str]:
    """Waits for what a dead job left with the stager, so that `ckpt_path="last"` finds it."""
    if (folder := _resolved_path(self._ModelCheckpoint__resolve_ckpt_dir(trainer))) is not None:
        native.await_queued_writes(folder)
    trainer.strategy.barrier()
    return call()


@_around("on_train_end")
def _finish_on_every_rank(call: Callable[[], None], trainer: Any, **_: Any) -> None:
    """Makes every rank wait until the files are durable, since any of them may load one next."""
    call()
    trainer.strategy.checkpoint_io.teardown()
    trainer.strategy.barrier()
