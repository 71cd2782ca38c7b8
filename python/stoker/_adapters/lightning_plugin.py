"""Lightning's checkpoint plugin, and what `ModelCheckpoint` must know of files that come later."""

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

_may_come_later = contextvars.ContextVar("may_come_later", default=False)


def _named(path: _PATH) -> str | None:
    """The absolute path, with no link followed. None for a URL, which is left to Lightning."""
    protocol, rest = split_protocol(os.fspath(path))
    is_local = protocol in (None, "file", "local")
    return os.path.join(os.getcwd(), os.path.expanduser(rest)) if is_local else None


def _local(path: _PATH) -> str | None:
    named = _named(path)
    return None if named is None else local(named)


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
        if storage_options is not None or (named := _named(path)) is None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        removals.wait(local(named))
        if os.path.islink(named):
            # The link itself is replaced, since its target is some other checkpoint.
            with replacing(named) as draft:
                files.save(checkpoint, draft)
        else:
            os.makedirs(os.path.dirname(named), exist_ok=True)
            files.save(checkpoint, named, wait=not _may_come_later.get())

    def load_checkpoint(
        self, path: _PATH, map_location: Any = _on_cpu, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if (target := _local(path)) is None:
            return super().load_checkpoint(path, map_location, weights_only)
        loaded: dict[str, Any] = files.load(target, map_location, weights_only=weights_only)
        return loaded

    def remove_checkpoint(self, path: _PATH) -> None:
        remove = functools.partial(super().remove_checkpoint, path)
        if (target := _local(path)) is None:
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
    may_come_later = is_stock and not any(map(_reads_checkpoints, trainer.loggers))
    token = _may_come_later.set(may_come_later)
    try:
        call()
    finally:
        _may_come_later.reset(token)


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
    """Or a name that is taken would look free, and one checkpoint would overwrite another."""
    if (target := _local(filepath)) is not None:
        removals.wait(target)
        if not os.path.exists(target):
            pending.wait(target)
    return call()


@_around("_link_checkpoint")
def _link_once_durable(call: Callable[[], None], filepath: _PATH, **_: Any) -> None:
    if (target := _local(filepath)) is not None:
        pending.wait(target)
    call()


@_around("_find_last_checkpoints")
def _see_a_dead_jobs_last(call: Callable[[], set[str]], self: Any, trainer: Any) -> set[str]:
    if (folder := _local(self._ModelCheckpoint__resolve_ckpt_dir(trainer))) is not None:
        native.settle(folder)
    trainer.strategy.barrier()
    return call()


@_around("on_train_end")
def _finish_on_every_rank(call: Callable[[], None], trainer: Any, **_: Any) -> None:
    call()
    trainer.strategy.checkpoint_io.teardown()
    trainer.strategy.barrier()
