"""The Hugging Face `Trainer`. Each function wraps the method of its name, which is `call`."""

import contextlib
import dataclasses
import functools
import os
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import sort_checkpoints
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from stoker import Corrupt, InvalidArgument
from stoker._adapters import job_log
from stoker._adapters.folders import choice, contents, edits, file_list, slots
from stoker._adapters.folders.folder_save import FolderSaver
from stoker._adapters.folders.layout import Layout
from stoker._adapters.folders.ranks import Ranks
from stoker._adapters.paths import AnyPath, local
from stoker._patches.checkpoints import trainer_methods
from stoker._patches.patch import replaced

_Call = Callable[..., Any]

_SMALL_FILE = re.compile(r"rng_state(_\d+)?\.pth|scheduler\.pt|scaler\.pt|training_args\.bin")
LAYOUT = Layout(is_small=_SMALL_FILE.fullmatch, last_file="trainer_state.json")

# A training may still be resumed exactly after such a file has been edited.
_DESCRIPTIONS = "config.json", ".md"
_REPLACED_PREFIX = "replaced-"
_FOLDER_NAME = re.compile(rf"({_REPLACED_PREFIX})?checkpoint-([0-9]+)")


@dataclasses.dataclass
class _Run:
    """What is kept for one trainer."""

    saver: FolderSaver = dataclasses.field(default_factory=lambda: FolderSaver(LAYOUT))
    # For each output directory, this has the checkpoints that this run found there or wrote. Only
    # those may be pruned, since any other may belong to another run.
    prunable: dict[Path, set[str]] = dataclasses.field(default_factory=dict)
    training: job_log.Training | None = None
    lacks_callback_states: bool = False
    is_saving: bool = False
    # The folders as they were when a save handed them to the script's own code.
    handed_over: list[edits.Snapshot] = dataclasses.field(default_factory=list)

    def prunable_in(self, output_dir: Path) -> set[str]:
        if output_dir not in self.prunable:
            self.prunable[output_dir] = {each.name for each in _checkpoints_in(output_dir)}
        return self.prunable[output_dir]


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()


def _run_of(trainer: Any) -> _Run:
    return _runs.setdefault(trainer, _Run())


def _ranks(trainer: Any) -> Ranks:
    return Ranks(together=trainer.args.world_size > 1, is_leader=trainer.args.should_save)


def applies_to(trainer: Any) -> bool:
    """XLA and SageMaker have their own ways to save, and to reach other ranks."""
    return trainer.args.device.type != "xla" and not is_sagemaker_mp_enabled()


def get_last_checkpoint(output_dir: AnyPath) -> str | None:
    """The highest checkpoint in `output_dir` that is whole and intact, or None if there is none.

    It waits for what a dead trainer left with the stager, and warns of the checkpoints that it
    passes over. If some were completed and none is intact, it raises `stoker.Corrupt`.
    """
    choice.await_stagers(output_dir, Ranks())
    found = choice.first_intact(_checkpoints_in(Path(os.fsdecode(output_dir))), LAYOUT, Ranks())
    return None if found is None else str(found)


def _checkpoints_in(output_dir: Path) -> list[Path]:
    """All that are there, whole or not, with the highest step first."""
    names = filter(None, map(_FOLDER_NAME.fullmatch, choice.names_in(output_dir)))
    found = sorted((int(name[2]), not name[1], output_dir / name[0]) for name in names)
    return [folder for _, _, folder in reversed(found)]


def train(
    call: _Call, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    run, ranks, output_dir = _run_of(trainer), _ranks(trainer), Path(trainer.args.output_dir)
    # The stager may still be writing a dead trainer's files. Wait for them, or they would appear in
    # this run's folders.
    choice.await_stagers(output_dir, ranks)
    # The trials of a search differ from one attempt to the next.
    is_trial = (args[0] if args else kwargs.get("trial")) is not None
    resume = None if is_trial else _own_checkpoint(trainer, ranks)
    run.lacks_callback_states = resume is not None
    resume = resume or _named_checkpoint(resume_from_checkpoint, output_dir, ranks)
    run.prunable.clear()
    ranks.on_leaders(lambda: len(run.prunable_in(output_dir)))
    handler = trainer.callback_handler
    on_save = functools.partial(_on_save, handler.on_save, run)
    try:
        with slots.reserving_only(_file_sizes(trainer)), replaced(handler, "on_save", on_save):
            return call(resume and str(resume), *args, **kwargs)
    except BaseException:
        # The script should see the trainer's own exception. A checkpoint's failure is only warned
        # of here, and is reported again at exit.
        if (failure := run.saver.outcome()) is not None:
            warnings.warn(f"a checkpoint failed too: {failure}", RuntimeWarning, stacklevel=3)
        raise
    finally:
        run.training = None


def _own_checkpoint(trainer: Any, ranks: Ranks) -> Path | None:
    """Returns the newest that an earlier attempt of this job wrote, under `--checkpoints`."""
    run = _run_of(trainer)

    def begin() -> list[job_log.Line]:
        # Without the optimizer's state, a resumed run would silently differ from an unbroken one.
        if not trainer.args.save_only_model:
            settings = {k: v for k, v in vars(trainer.args).items() if k[0] != "_"}
            size = job_log.size_of(trainer.train_dataset)
            run.training = job_log.begin_training(trainer.model, (settings, size))
        return run.training.saves() if run.training else []

    if not (saves := ranks.on_leaders(begin)):
        return None
    for directory in job_log.directories(saves):
        choice.await_stagers(directory, ranks)
    candidates = ranks.on_leaders(
        lambda: [f for f in job_log.that_arrived(saves) if not file_list.is_outdated(f, LAYOUT)]
    )
    with contextlib.suppress(Corrupt):  # Each has been warned of.
        if (found := choice.first_intact(candidates, LAYOUT, ranks)) and ranks.rank == 0:
            print(f"stoker: resuming from {found}", file=sys.stderr, flush=True)
        return found
    return None


def _named_checkpoint(wanted: Any, output_dir: Path, ranks: Ranks) -> Path | None:
    if wanted is None or wanted is False:
        return None
    if wanted is True:
        candidates = ranks.on_leaders(lambda: _checkpoints_in(output_dir))
        if (found := choice.first_intact(candidates, LAYOUT, ranks)) is None:
            raise InvalidArgument(
                f"No valid checkpoint found in output directory ({output_dir}); to start afresh "
                "when there is none, pass resume_from_checkpoint="
                "stoker.huggingface.get_last_checkpoint(output_dir)"
            )
        return found
    folder = Path(os.fsdecode(wanted))
    choice.await_stagers(folder, ranks)
    if ranks.on_leaders(lambda: _is_output_dir(folder)):
        raise InvalidArgument(
            f"{folder} holds checkpoints and is not one; name one of them, or pass "
            "stoker.huggingface.get_last_checkpoint() of it"
        )
    return choice.intact_version(folder, LAYOUT, ranks)


def _is_output_dir(folder: Path) -> bool:
    is_checkpoint = {file_list.NAME, LAYOUT.last_file} & set(choice.names_in(folder))
    return not is_checkpoint and bool(_checkpoints_in(folder))


def _file_sizes(trainer: Any) -> list[int]:
    """Foresees the sizes of the weights, the optimizer's state and the trainer's state."""
    args = trainer.args
    if args.save_strategy == "no" or not args.should_save:
        return []
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return [0]
    model = trainer.model
    trained = slots.size_of(each for each in model.parameters() if each.requires_grad)
    everything = slots.size_of([*model.parameters(), *model.buffers()])
    weights = trained if hasattr(model, "peft_config") else everything
    if args.save_only_model:
        return [weights, 0]
    if trainer.optimizer is not None:
        return [weights, slots.optimizer_size(trainer.optimizer), 0]
    is_adam = args.optim in ("adamw_torch", "adamw_torch_fused")
    return [weights, 2 * trained * is_adam, 0]


def _run_epoch(call: _Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if (run := _run_of(trainer)).lacks_callback_states:
        run.lacks_callback_states = False
        _restore_callbacks(trainer)
    return call(*args, **kwargs)


def _restore_callbacks(trainer: Any) -> None:
    """The library's option for this would replace the objects, which the script may still hold."""
    for name, stored in trainer.state.stateful_callbacks.items():
        alike = [each for each in trainer.callback_handler.callbacks if type(each).__name__ == name]
        # Where there are several of one class, each save adds their states to a list.
        states = stored[-len(alike) :] if isinstance(stored, list) else [stored]
        for callback, state in zip(alike, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _on_save(call: _Call, run: _Run, *args: Any, **kwargs: Any) -> Any:
    """Runs the callbacks. What they have changed in a checkpoint is no damage."""
    control = call(*args, **kwargs)
    while run.handed_over:
        snapshot = run.handed_over.pop()
        changed = snapshot.changes()
        if run.training and not all(
            name.endswith(_DESCRIPTIONS) and changed[name] for name in changed
        ):
            run.training.rule_out(local(snapshot.folder))
        snapshot.accept(changed)
    return control


def _save_checkpoint(
    call: _Call, trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> None:
    run = _run_of(trainer)
    folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
    link = folder.with_name(_REPLACED_PREFIX + folder.name)
    prunable: frozenset[str] = frozenset()
    kept = [folder]

    def before() -> None:
        nonlocal prunable
        run.prunable_in(folder.parent).add(folder.name)
        prunable = frozenset(run.prunable_in(folder.parent))
        if folder.is_symlink():  # It may lead to another run, so nothing is written through it.
            contents.remove(link)
            folder.rename(link)
        if run.training is None:
            return
        step = trainer.state.global_step
        # From its last checkpoint, a training would not end as it did.
        if trainer.control.should_training_stop or step >= trainer.state.max_steps:
            run.training.rule_out(local(folder))
        else:
            run.training.note(local(folder), local(folder / file_list.NAME), step)

    def on_success() -> None:
        contents.remove(link)
        _prune(folder.parent, limit, kept, prunable)

    def on_failure() -> None:
        if link.is_symlink():
            link.rename(folder)

    limit = trainer.args.save_total_limit
    with run.saver.saving(
        folder, _ranks(trainer), before=before, on_success=on_success, on_failure=on_failure
    ):
        run.is_saving = True
        try:
            with trainer_methods.without_pruning():
                call(model, trial, *args, **kwargs)
        finally:
            run.is_saving = False
        kept += filter(None, [trainer.state.best_model_checkpoint])
    if trainer.args.push_to_hub or _may_read_checkpoints(trainer):
        run.saver.wait(for_all_ranks=True)
        run.handed_over = edits.snapshots((folder.parent / name for name in prunable), LAYOUT)
    if trainer.args.push_to_hub:
        trainer._push_from_checkpoint(str(folder))


def _prune(
    output_dir: Path, limit: int | None, kept: Collection[AnyPath], prunable: Collection[str]
) -> None:
    newest_first = reversed(sort_checkpoints(str(output_dir), use_mtime=True))
    found = (*map(Path, newest_first), *output_dir.glob(f"{_REPLACED_PREFIX}checkpoint-*"))
    choice.prune([folder for folder in found if folder.name in prunable], limit, kept, LAYOUT)


def _may_read_checkpoints(trainer: Any) -> bool:
    """Whether a subclass or a callback may hand the folder to code whose reads cannot be seen."""
    extenders = [kind for kind in type(trainer).__mro__ if "_save_checkpoint" in vars(kind)]
    if {kind.__module__.partition(".")[0] for kind in extenders} - {
        "stoker",
        "transformers",
        "trl",
    }:
        return True
    return any(map(_reads_checkpoints, trainer.callback_handler.callbacks))


def _reads_checkpoints(callback: Any) -> bool:
    kind = type(callback)
    if getattr(callback.on_save, "__func__", None) is transformers.TrainerCallback.on_save:
        return False
    if kind.__name__ == "WandbCallback":
        return bool(getattr(callback, "_log_model", "checkpoint") == "checkpoint")
    if kind.__name__ == "MLflowCallback":
        return bool(getattr(callback, "_log_artifacts", True))
    return bool(getattr(callback, "reads_checkpoints", True))


def _push_from_checkpoint(call: _Call, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if not _run_of(trainer).is_saving:
        call(*args, **kwargs)


def _load_best_model(call: _Call, trainer: Any) -> None:
    choice.verify(trainer.state.best_model_checkpoint, LAYOUT, _ranks(trainer))
    call()


def _finalize_training(call: _Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    run, ranks = _run_of(trainer), _ranks(trainer)
    ranks.exchange(run.saver.wait)
    if run.training is not None:
        run.training.finish(trainer.state.global_step)
    limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
    if limit == 1 and best is not None:
        # The stock method would remove every other folder, even if the best one is damaged.
        parent = Path(best).parent
        ranks.on_leaders(lambda: _prune(parent, limit, [best], run.prunable.get(parent, ())))
        trainer.args.save_total_limit = None
    try:
        return call(*args, **kwargs)
    finally:
        trainer.args.save_total_limit = limit
