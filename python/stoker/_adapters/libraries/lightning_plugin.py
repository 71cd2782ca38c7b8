"""Lightning's checkpoint plugin, and the wrappers that `ModelCheckpoint` needs beside it.

`ModelCheckpoint` assumes that a file exists as soon as it has been saved. With the plugin it may
appear later, so each method that depends on the file is wrapped to wait for it. A wrapper has the
name of its method, which is `call`. Nothing here imports Lightning, which has two packages.
"""

import contextvars
import copy
import functools
import importlib
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from fsspec.core import split_protocol  # type: ignore[import-untyped]

from stoker import Corrupt
from stoker._adapters import archive, files, job_log, readers
from stoker._adapters.folders import slots
from stoker._adapters.paths import local, replacing
from stoker._adapters.pending import FileSaveHandle, pending
from stoker._adapters.removals import removals
from stoker._checkpoint import read_retries
from stoker._native import checkpoint as native

_Path: TypeAlias = str | os.PathLike[str]

_LOGGER_PACKAGES = "lightning.pytorch.loggers.", "pytorch_lightning.loggers."

# This is true while `ModelCheckpoint` makes a save whose file nobody will open at once.
_may_write_later = contextvars.ContextVar("may_write_later", default=False)
# Under `stoker run --checkpoints`, this has the current training of each trainer that saves.
_trainings: weakref.WeakKeyDictionary[Any, job_log.Training] = weakref.WeakKeyDictionary()


def _unresolved_path(path: _Path) -> str | None:
    """Returns the absolute path without following links, or None for a URL."""
    protocol, rest = split_protocol(os.fspath(path))
    is_local = protocol in (None, "file", "local")
    return os.path.join(os.getcwd(), os.path.expanduser(rest)) if is_local else None


def _resolved_path(path: _Path) -> str | None:
    unresolved = _unresolved_path(path)
    return None if unresolved is None else local(unresolved)


def _on_cpu(storage: Any, _location: str) -> Any:
    return storage


class StagedIO:
    """The methods of the plugin, which each package's class puts before `TorchCheckpointIO`'s.

    `ModelCheckpoint`'s saves return once they survive the process, unless a logger may read them.
    Any other save waits until it is durable, since its caller may open the file next.
    """

    _is_staged = True

    @property
    def _stock(self) -> Any:
        return super()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None or (unresolved := _unresolved_path(path)) is None:
            self._stock.save_checkpoint(checkpoint, path, storage_options)
            return
        removals.wait(local(unresolved))
        with readers.not_waiting():
            if os.path.islink(unresolved):
                # The link itself is replaced, since its target is some other checkpoint.
                with replacing(unresolved) as draft:
                    files.save(checkpoint, draft)
            else:
                os.makedirs(os.path.dirname(unresolved), exist_ok=True)
                _watch(files.save(checkpoint, unresolved, wait=not _may_write_later.get()))

    def load_checkpoint(
        self, path: _Path, map_location: Any = _on_cpu, weights_only: bool | None = None
    ) -> Any:
        if (target := _resolved_path(path)) is None:
            return self._stock.load_checkpoint(path, map_location, weights_only)
        return files.load(target, map_location, weights_only=weights_only)

    def remove_checkpoint(self, path: _Path) -> None:
        remove = functools.partial(self._stock.remove_checkpoint, path)
        if (target := _resolved_path(path)) is None:
            remove()
        else:
            removals.request(target, remove)

    def teardown(self) -> None:
        removals.wait()
        pending.wait()


def _watch(handle: FileSaveHandle) -> None:
    def wait() -> None:
        if (failure := handle._outcome()) is not None:
            raise failure

    def is_over() -> bool:
        return handle._state == "durable" or handle._reported

    if not is_over():
        readers.watch(readers.Watch(readers.uses_of_file(handle.path), wait, is_over))


def on_train_start(call: Callable[[], None], trainer: Any, pl_module: Any, **_: Any) -> None:
    call()
    if trainer.is_global_zero:
        weights = slots.size_of([*pl_module.parameters(), *pl_module.buffers()])
        pending.reserve(weights + sum(map(slots.optimizer_size, trainer.optimizers)))


def _save_checkpoint(call: Callable[[], None], self: Any, trainer: Any, filepath: _Path) -> None:
    if (target := _resolved_path(filepath)) is not None and trainer in _trainings:
        # Without the optimizer's state, or from its very end, a training would not end as it did.
        if self.save_weights_only or _is_ending(trainer):
            _trainings[trainer].rule_out(target)
        else:
            folders = [os.fspath(each.dirpath) for each in _model_checkpoints(trainer)]
            with readers.not_waiting():
                _trainings[trainer].note(target, target, trainer.global_step, folders=folders)
    # A subclass's own method may use the file as soon as this one returns.
    is_stock = sum("_save_checkpoint" in vars(kind) for kind in type(self).__mro__) == 1
    token = _may_write_later.set(is_stock and not any(map(_reads_checkpoints, trainer.loggers)))
    try:
        call()
    finally:
        _may_write_later.reset(token)


def _is_ending(trainer: Any) -> bool:
    epochs = trainer.current_epoch + trainer.is_last_batch
    is_at_limit = 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= epochs
    return bool(trainer.should_stop or is_at_limit)


def _model_checkpoints(trainer: Any) -> list[Any]:
    callbacks = trainer.checkpoint_callbacks
    return [each for each in callbacks if hasattr(each, "_ModelCheckpoint__resolve_ckpt_dir")]


def _reads_checkpoints(logger: Any) -> bool:
    """Whether a logger's `after_save_checkpoint` may upload a file, which must then be there."""
    method = logger.after_save_checkpoint
    if not getattr(method, "__module__", "").startswith(_LOGGER_PACKAGES):
        return bool(getattr(logger, "reads_checkpoints", True))
    if method.__qualname__.partition(".")[0] in ("Logger", "TensorBoardLogger"):
        return False
    return bool(getattr(logger, "_log_model", True))


def file_exists(call: Callable[[], bool], filepath: _Path, **_: Any) -> bool:
    """Waits for a pending file, or its name would look free and be used for another checkpoint."""
    with readers.not_waiting():
        if (target := _resolved_path(filepath)) is not None:
            removals.wait(target)
            if not os.path.exists(target):
                pending.wait(target)
        return call()


def _link_checkpoint(call: Callable[[], None], filepath: _Path, **_: Any) -> None:
    if (target := _resolved_path(filepath)) is not None:
        pending.wait(target)
    call()


def _find_last_checkpoints(call: Callable[[], set[str]], self: Any, trainer: Any) -> set[str]:
    """Waits for what a dead job left with the stager, so that `ckpt_path="last"` finds it."""
    if (folder := _resolved_path(self._ModelCheckpoint__resolve_ckpt_dir(trainer))) is not None:
        native.await_queued_writes(folder)
    trainer.strategy.barrier()
    return call()


def on_train_end(call: Callable[[], None], trainer: Any, **_: Any) -> None:
    """Makes every rank wait until the files are durable, since any of them may load one next."""
    call()
    if (training := _trainings.pop(trainer, None)) is not None:
        training.finish(trainer.global_step)
    trainer.strategy.checkpoint_io.teardown()
    trainer.strategy.barrier()


def applies_to(connector: Any) -> bool:
    return bool(connector.trainer.state.fn == "fit")


def _restore_modules_and_callbacks(
    call: Callable[..., None],
    connector: Any,
    checkpoint_path: Any = None,
    weights_only: bool | None = None,
) -> None:
    """Gives a trainer the plugin if it has none of its own, and resumes a restarted `fit`."""
    trainer, strategy = connector.trainer, connector.trainer.strategy
    package = type(connector).__module__.partition(".")[0]
    plugin = importlib.import_module(f"stoker.{package}").CheckpointIO
    if type(strategy.checkpoint_io) is plugin.__bases__[-1]:
        strategy.checkpoint_io = plugin()
    own = strategy.broadcast(_own_checkpoint(trainer) if trainer.is_global_zero else None)
    if own is None:
        call(checkpoint_path, weights_only)
        return
    # A logger opens a new folder in each attempt, and a callback that has moved forgets its best.
    for callback, folder in zip(_model_checkpoints(trainer), own["folders"], strict=True):
        callback.dirpath = folder
    # This job made the file, which may hold any object of the script's.
    call(own["checkpoint"], bool(weights_only))


def _settings(trainer: Any) -> list[object]:
    """What tells one `fit` from another. Asking a module for its loader could change it."""
    source = getattr(getattr(trainer.fit_loop, "_data_source", None), "instance", None)
    return [
        trainer.lightning_module.hparams,
        (trainer.datamodule, getattr(trainer.datamodule, "hparams", None), job_log.size_of(source)),
        (trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches),
        (trainer.default_root_dir, trainer.callbacks),
        [_given_folder(each, trainer) for each in _model_checkpoints(trainer)],
    ]


def _given_folder(callback: Any, trainer: Any) -> Any:
    """The script's `dirpath`, which Lightning overwrites, or its own without a logger's version."""
    if not hasattr(callback, "_stoker_given_folder"):
        (unset := copy.copy(callback)).dirpath = None
        folder = callback.dirpath
        if trainer.loggers and folder == unset._ModelCheckpoint__resolve_ckpt_dir(trainer):
            folder = os.path.dirname(os.path.dirname(folder))
        callback._stoker_given_folder = folder
    return callback._stoker_given_folder


def _own_checkpoint(trainer: Any) -> job_log.Line | None:
    """Returns the note of the newest intact file that an earlier attempt of this job wrote."""
    if (training := job_log.begin_training(trainer.lightning_module, _settings(trainer))) is None:
        return None
    _trainings[trainer] = training
    saves = training.saves()
    for directory in job_log.directories(saves):
        native.await_queued_writes(directory)
    for path in filter(os.path.isfile, map(str, job_log.that_arrived(saves))):
        try:
            read_retries.retrying(path, functools.partial(_verify, path))
        except Corrupt as error:
            warnings.warn(f"skipped a checkpoint: {error}", RuntimeWarning, stacklevel=1)
        else:
            print(f"stoker: resuming from {path}", file=sys.stderr, flush=True)
            return next(each for each in saves if each["checkpoint"] == path)
    return None


def _verify(path: str) -> None:
    with open(path, "rb") as file:
        if not archive.verify(file, path):
            raise Corrupt(f"{path} is damaged: it is not an archive")
