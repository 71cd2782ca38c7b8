"""The Hugging Face `Trainer`, with its weights and optimizer state written by the stager."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

import stoker
from stoker import Error, InvalidArgument, Unsupported
from stoker._checkpoint import exit_status, signals
from stoker._native import checkpoint as native

from . import files, trainer_folders
from .paths import local
from .pending import FileSaveHandle, pending

_PRIVATE_METHODS_USED = (
    *("_finalize_training", "_get_output_dir", "_load_best_model", "_push_from_checkpoint"),
    *("_save", "_save_checkpoint", "_save_optimizer_and_scheduler"),
)
if _missing := [name for name in _PRIVATE_METHODS_USED if not hasattr(transformers.Trainer, name)]:
    raise Unsupported(
        f"the Trainer of transformers {transformers.__version__} has no {_missing[0]}, which "
        "stoker.huggingface needs; use transformers.Trainer, or the version in Stoker's docs"
    )


class _CommitThread(threading.Thread):
    """Waits for a folder's staged files, then commits it and prunes, or discards it."""

    def __init__(
        self, folder: Path, handles: list[FileSaveHandle], prune: Callable[[], None]
    ) -> None:
        super().__init__(name="stoker-trainer")
        self._folder = folder
        self._handles = handles
        self._prune = prune
        self.failure: Exception | None = None

    def run(self) -> None:
        self.failure = self._commit()
        if self.failure is not None:
            exit_status.note(self, self.failure)

    def _commit(self) -> Exception | None:
        failures = []
        for handle in self._handles:
            try:
                handle.wait()
            except Error as error:
                failures.append(error)
        if failures:
            trainer_folders.discard(self._folder)
            return failures[0]
        try:
            trainer_folders.commit(self._folder)
            self._prune()
        except (Error, OSError) as error:
            return stoker.StorageError(f"cannot complete {self._folder}: {error}")
        return None


class Trainer(transformers.Trainer):
    """Stands in for `transformers.Trainer`. For a subclass of that, list this one first:

        class MyTrainer(stoker.huggingface.Trainer, Seq2SeqTrainer): ...

    Training goes on once a checkpoint survives the process. The folders are the usual ones.
    """

    # While a checkpoint is being made, this collects the state dicts that the stager is to write,
    # by file name. At other times it is None.
    _to_stage: dict[str, Any] | None = None
    _commit_thread: _CommitThread | None = None
    # For each output directory, this has the checkpoints that this run found there or wrote. Only
    # those may be pruned, since any other may belong to another run.
    _prunable: dict[Path, set[str]] | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As the stock method, but it resumes only from a checkpoint that is whole and intact."""
        resume = self._choose_checkpoint(resume_from_checkpoint)
        self._prunable = None
        self._on_saving_ranks(lambda: len(self._prunable_in(Path(str(self.args.output_dir)))))
        try:
            return super().train(resume, *args, **kwargs)
        except BaseException:
            # The script should see the trainer's own exception. A checkpoint's failure is only
            # warned of here, and is reported again at exit.
            if (failure := self._checkpoint_failure()) is not None:
                warnings.warn(f"a checkpoint failed too: {failure}", RuntimeWarning, stacklevel=2)
            raise

    def _prunable_in(self, output_dir: Path) -> set[str]:
        self._prunable = self._prunable or {}
        if output_dir not in self._prunable:
            self._prunable[output_dir] = trainer_folders.names_in(output_dir)
        return self._prunable[output_dir]

    def _choose_checkpoint(self, wanted: Any) -> str | None:
        output_dir = str(self.args.output_dir)
        # The stager may still be writing a dead trainer's files. Wait for them, or they would
        # appear in this run's folders.
        if self.args.should_save:
            native.await_queued_writes(local(output_dir))
        if wanted is None or wanted is False:
            return None
        if wanted is not True:
            self._on_saving_ranks(lambda: _verify_named(Path(os.fsdecode(wanted))))
            return os.fsdecode(wanted)
        # With `save_on_each_node`, nodes may have different checkpoints. The ceiling is lowered to
        # the oldest of their choices until every node has the same step.
        found = trainer_folders.intact_checkpoints(output_dir)
        own: Path | None = None
        ceiling: int | None = None

        def newest_step_within_ceiling() -> int | None:
            nonlocal own
            while own is None or (ceiling is not None and _step(own) > ceiling):
                if (own := next(found, None)) is None:
                    raise InvalidArgument(
                        f"No valid checkpoint found in output directory ({output_dir}); to start "
                        "afresh when there is none, pass resume_from_checkpoint="
                        "stoker.huggingface.get_last_checkpoint(output_dir)"
                    )
            return _step(own)

        while len(steps := set(self._on_saving_ranks(newest_step_within_ceiling))) > 1:
            ceiling = min(steps)
        first = self._on_saving_ranks(lambda: str(own))[0]
        return str(own or first)

    def _on_saving_ranks(self, action: Callable[[], Any]) -> list[Any]:
        """Runs `action` on the ranks that save, and returns their results to every rank.

        If it raises on one rank, it raises on all, so that none is left waiting in a collective.
        """
        outcomes: list[Any] = []
        try:
            outcomes = [action()] if self.args.should_save else []
        except (Error, OSError) as error:
            outcomes = [error]
        if self.args.world_size > 1:
            outcomes = gather_object(outcomes)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def _checkpoint_failure(self) -> Exception | None:
        """Waits for the checkpoint in progress, and returns its failure without raising it."""
        if (thread := self._commit_thread) is None:
            return None
        signals.join(thread)
        self._commit_thread = None
        return thread.failure

    def _wait_for_checkpoint(self) -> None:
        thread = self._commit_thread
        if (failure := self._checkpoint_failure()) is not None:
            exit_status.forget(thread)
            raise failure

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        folder = Path(self._get_output_dir(trial=trial), name)

        def prepare_folder() -> None:
            self._wait_for_checkpoint()
            self._prunable_in(folder.parent).add(name)
            trainer_folders.clear_earlier_save(folder)

        self._on_saving_ranks(prepare_folder)
        before: dict[str, int] = {}
        self._on_saving_ranks(lambda: before.update(trainer_folders.mark_unfinished(folder)))
        try:
            with self._staging() as to_stage:
                super()._save_checkpoint(model, trial, *args, **kwargs)
            if self.args.should_save and (folder / TRAINING_ARGS_NAME).exists():
                # The stock method saved the arguments while `_staging` had hidden
                # `save_total_limit`.
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
            # Every rank must have written its random state before the folder's files are listed.
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                self._stage(folder, before, to_stage)
        except BaseException:
            if self.args.should_save and self._commit_thread is None:
                for staged in (OPTIMIZER_NAME, WEIGHTS_NAME):
                    with contextlib.suppress(Error):
                        pending.wait(local(folder / staged))
                trainer_folders.discard(folder)
            raise
        # A subclass's own method may use the folder as soon as this one returns.
        is_extended = type(self)._save_checkpoint is not Trainer._save_checkpoint
        callbacks = self.callback_handler.callbacks
        if self.args.push_to_hub or is_extended or any(map(_reads_checkpoints, callbacks)):
            self._wait_for_checkpoint()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))

    @contextlib.contextmanager
    def _staging(self) -> Iterator[dict[str, Any]]:
        """Keeps the stock method from writing the large files, pushing to the Hub and pruning."""
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        self._to_stage = {}
        try:
            yield self._to_stage
        finally:
            self.args.save_total_limit, self._to_stage = limit, None

    def _stage(self, folder: Path, before: dict[str, int], to_stage: dict[str, Any]) -> None:
        trainer_folders.write_file_list(folder, before, list(to_stage))
        # The weights are written last. No Trainer resumes from a folder without them, whereas a
        # stock one would resume from a folder without `optimizer.pt`, and silently start a fresh
        # optimizer.
        names = sorted(to_stage, key=WEIGHTS_NAME.__eq__)
        handles = [files.save(to_stage[name], folder / name, wait=False) for name in names]
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        kept = [folder] if best is None else [folder, Path(best)]
        prunable = frozenset(self._prunable_in(folder.parent))
        with signals.Hold():
            self._commit_thread = _CommitThread(
                folder, handles, lambda: trainer_folders.prune(folder.parent, limit, kept, prunable)
            )
            self._commit_thread.start()

    def _has_plain_state(self) -> bool:
        """Whether the state is ordinary tensors, and not sharded or held by another runtime."""
        return not (
            self.is_deepspeed_enabled
            or self.is_fsdp_enabled
            or getattr(self, "is_distributed_loading_by_transformers", False)
            or is_torch_xla_available()
            or is_sagemaker_mp_enabled()
        )

    def _has_plain_weights(self) -> bool:
        """Whether the stock method would do nothing but write the model's state dict."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        stock_saver = transformers.PreTrainedModel.save_pretrained
        offloaded = {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values())
        return (
            self._has_plain_state()
            and getattr(super()._save, "__func__", None) is transformers.Trainer._save
            and getattr(type(model), "save_pretrained", stock_saver) is stock_saver
            and getattr(model, "hf_quantizer", None) is None
            and not (getattr(model, "_hf_peft_config_loaded", False) or offloaded)
            and not self.args.push_to_hub
        )

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._to_stage is None or not (self.args.should_save and self._has_plain_weights()):
            super()._save(output_dir, state_dict=state_dict)
            return
        assert output_dir is not None and self.model is not None
        super()._save(output_dir, state_dict={})
        Path(output_dir, SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
        self._to_stage[WEIGHTS_NAME] = self.model.state_dict() if state_dict is None else state_dict

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        inherited = super()._save_optimizer_and_scheduler
        is_stock = inherited.__func__ is transformers.Trainer._save_optimizer_and_scheduler  # type: ignore[attr-defined]
        if self._to_stage is None or not (is_stock and self._has_plain_state()):
            inherited(output_dir)
        elif self.args.should_save:
            assert self.optimizer is not None and self.lr_scheduler is not None
            self._to_stage[OPTIMIZER_NAME] = self.optimizer.state_dict()
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._to_stage is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_best_model(self) -> None:
        self._on_saving_ranks(lambda: trainer_folders.verify(str(self.state.best_model_checkpoint)))
        super()._load_best_model()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._on_saving_ranks(self._wait_for_checkpoint)
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        if limit == 1 and best is not None:
            # The stock method would remove every other folder, even if the best one is damaged.
            parent = Path(best).parent
            prunable = (self._prunable or {}).get(parent, ())
            self._on_saving_ranks(lambda: trainer_folders.prune(parent, limit, [best], prunable))
            self.args.save_total_limit = None
        try:
            return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self.args.save_total_limit = limit


def _verify_named(folder: Path) -> None:
    """Verifies a checkpoint that the script named, which may be an output directory by mistake."""
    try:
        trainer_folders.verify(folder)
    except stoker.Corrupt:
        if any(folder.glob(f"{PREFIX_CHECKPOINT_DIR}-*/")):
            raise InvalidArgument(
                f"{folder} holds checkpoints and is not one; name one of them, or pass "
                "stoker.huggingface.get_last_checkpoint() of it"
            ) from None
        raise


def _step(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _reads_checkpoints(callback: Any) -> bool:
    """Whether a callback's `on_save` may open the checkpoint, which must then be there."""
    kind = type(callback)
    if getattr(callback.on_save, "__func__", None) is transformers.TrainerCallback.on_save:
        return False
    if kind.__name__ == "WandbCallback":
        return bool(getattr(callback, "_log_model", "checkpoint") == "checkpoint")
    if kind.__name__ == "MLflowCallback":
        return bool(getattr(callback, "_log_artifacts", True))
    return bool(getattr(callback, "reads_checkpoints", True))
