"""Lightning's checkpoint plugin, and what `ModelCheckpoint` must know of files that come later."""

import contextvars
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from fsspec.core import split_protocol  # type: ignore[import-untyped]
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.callbacks import ModelCheckpoint

from stoker import Unsupported
from stoker._native import checkpoint as native

from . import files
from .paths import local
from .pending import pending
from .removals import removals

_by_model_checkpoint = contextvars.ContextVar("by_model_checkpoint", default=False)


def _local(path: _PATH) -> str | None:
    """None for a URL, which is left to Lightning."""
    protocol, rest = split_protocol(os.fspath(path))
    return local(os.path.expanduser(rest)) if protocol in (None, "file", "local") else None


def _on_cpu(storage: Any, _location: str) -> Any:
    return storage


class CheckpointIO(TorchCheckpointIO):
    """Writes ordinary `.ckpt` files through the stager, and checks them when they are loaded.

    `ModelCheckpoint`'s saves return once they survive the process. Any other save also waits until
    it is durable, since its caller may open the file next.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _PATH, storage_options: Any = None
    ) -> None:
        if storage_options is not None or (target := _local(path)) is None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        removals.wait(target)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        handle = files.save(checkpoint, target)
        if not _by_model_checkpoint.get():
            handle.wait()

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


def _around(name: str) -> Callable[[Callable[..., Any]], None]:
    """Wraps a method of `ModelCheckpoint`, for trainers that have the plugin and no others.

    The wrapper gets the original call, and its arguments by name.
    """
    if not hasattr(ModelCheckpoint, name):
        raise Unsupported(
            f"this Lightning's ModelCheckpoint has no {name}, which stoker.lightning needs; use "
            "the version in Stoker's docs"
        )
    original = getattr(ModelCheckpoint, name)
    is_static = isinstance(inspect.getattr_static(ModelCheckpoint, name), staticmethod)

    def install(wrapper: Callable[..., Any]) -> None:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            call = functools.partial(original, *args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            plugin = getattr(getattr(given["trainer"], "strategy", None), "_checkpoint_io", None)
            return wrapper(call, **given) if isinstance(plugin, CheckpointIO) else call()

        setattr(ModelCheckpoint, name, staticmethod(method) if is_static else method)

    return install


@_around("_save_checkpoint")
def _save_in_background(call: Callable[[], None], **_: Any) -> None:
    token = _by_model_checkpoint.set(True)
    try:
        call()
    finally:
        _by_model_checkpoint.reset(token)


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
