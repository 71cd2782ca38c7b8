"""accelerate's `save_state` and `load_state`. Each function wraps the method that is `call`."""

import contextlib
import functools
import os
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from stoker import AlreadyExists, Corrupt, NotFound
from stoker._adapters.folders import choice, edits, file_list, slots
from stoker._adapters.folders.folder_save import FolderSaver
from stoker._adapters.folders.layout import Layout
from stoker._adapters.folders.ranks import Ranks
from stoker._patches.checkpoints import accelerator_methods, file_access, trainer_methods

_Call = Callable[..., Any]
_Accelerator = TypeVar("_Accelerator")

# Other ranks write their random states and loaders' positions when they please, so those are not
# listed. The folder may also hold anything of the script's own.
_OWN_NAME = re.compile(
    r"model(_\d+)?\.safetensors|(pytorch_model|optimizer)(_fsdp)?(_\d+)?(_rank\d+)?(\.bin)?"
    r"|(scheduler|sampler)(_\d+)?\.bin|scaler\.pt|custom_checkpoint_\d+\.pkl|random_states_0\.pkl"
    r"|latest"
)
_SMALL_FILE = re.compile(r"(scheduler|sampler|scaler|dl_state_dict|random_states)[^/]*")
LAYOUT = Layout(is_small=_SMALL_FILE.fullmatch, owns=_OWN_NAME.fullmatch)

_NUMBERED_FOLDER = re.compile(r"checkpoint_([0-9]+)")

_savers: weakref.WeakKeyDictionary[Any, FolderSaver] = weakref.WeakKeyDictionary()
_saved_folders: set[Path] = set()


def stage_saves(accelerator: _Accelerator) -> _Accelerator:
    """Sends this accelerator's `save_state` through the stager, and has `load_state` verify.

    `save_state` then returns once the checkpoint survives the process. Returns the accelerator.
    """
    if accelerator_methods.extend_instance(accelerator):
        _reserve(accelerator)
    return accelerator


def applies_to(accelerator: Any) -> bool:
    """XLA and Megatron have their own ways to save."""
    return accelerator.distributed_type not in ("XLA", "MEGATRON_LM")


def _is_sharded(accelerator: Any) -> bool:
    return accelerator.distributed_type in ("FSDP", "DEEPSPEED")


def _is_leader(accelerator: Any) -> bool:
    on_each_node = accelerator.project_configuration.save_on_each_node
    return bool(accelerator.is_local_main_process if on_each_node else accelerator.is_main_process)


def _saver(accelerator: Any) -> FolderSaver:
    if accelerator not in _savers:
        _savers[accelerator] = FolderSaver(LAYOUT)
    return _savers[accelerator]


def _allow_exports_to(folder: Any) -> None:
    """A script may save a model of its own over one of the folder's files, which is no damage."""
    _saved_folders.add(Path(os.path.realpath(folder)))
    file_access.before_tensors_are_written.add(_before_export)


def _before_export(file: str) -> None:
    if (path := Path(os.path.realpath(file))).parent in _saved_folders:
        edits.give_up_list(path)


def prepare(call: _Call, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = call(*args, **kwargs)
    # A Trainer that is left to save by itself calls this too, and would never use the slots.
    if trainer_methods.PATCH.failure is None:
        _reserve(accelerator)
    return prepared


def _reserve(accelerator: Any) -> None:
    models, optimizers = accelerator_methods.prepared_by(accelerator)
    if not (models and optimizers and _is_leader(accelerator)):
        return
    if _is_sharded(accelerator):
        slots.reserve([0])
        return
    weights = [slots.size_of([*each.parameters(), *each.buffers()]) for each in models]
    slots.reserve([*weights, *map(slots.optimizer_size, optimizers)])


def save_state(
    call: _Call, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    saver, project = _saver(accelerator), accelerator.project_configuration
    is_numbered, is_leader = project.automatic_checkpoint_naming, _is_leader(accelerator)
    # Otherwise the stock method has no collective, and many scripts call it on one rank only.
    ranks = Ranks(together=is_numbered or _is_sharded(accelerator), is_leader=is_leader)
    if not is_numbered:
        if output_dir is None:
            return call(output_dir, *args, **kwargs)
        if ranks.size == 1 and not is_leader:
            with saver.following(output_dir):
                return call(output_dir, *args, **kwargs)
        _allow_exports_to(output_dir)
        with saver.saving(output_dir, ranks):
            return call(output_dir, *args, **kwargs)

    root = Path(accelerator.project_dir, "checkpoints")
    folder, limit = root / f"checkpoint_{accelerator.save_iteration}", project.total_limit
    older: list[Path] = []
    _allow_exports_to(folder)

    def before() -> None:
        _refuse_if_whole(folder)
        older.extend(_numbered_in(root))

    # The stock method would remove older folders before it had saved this one.
    prune = functools.partial(choice.prune, older, limit, [folder], LAYOUT)
    with saver.saving(folder, ranks, before=before, on_success=prune), _unnumbered(project):
        return call(str(folder), *args, **kwargs)


@contextlib.contextmanager
def _unnumbered(project: Any) -> Iterator[None]:
    project.automatic_checkpoint_naming = False
    try:
        yield
    finally:
        project.automatic_checkpoint_naming = True


def _refuse_if_whole(folder: Path) -> None:
    """As the stock method does, except that what a killed save left is no obstacle."""
    choice.await_stagers(folder, Ranks())
    with contextlib.suppress(Corrupt, FileNotFoundError):
        file_list.check_whole(folder, LAYOUT)
        raise _FolderExists(
            f"Checkpoint directory {folder} already exists; set the project configuration's "
            "`iteration` to the number to go on from"
        )


class _FolderExists(AlreadyExists, ValueError):
    """Also a `ValueError`, which is what the stock method raises."""


def _numbered_in(root: Path) -> list[Path]:
    """The numbered folders, with the highest first."""
    names = filter(None, map(_NUMBERED_FOLDER.fullmatch, choice.names_in(root)))
    return [root / name[0] for name in sorted(names, key=lambda name: -int(name[1]))]


def load_state(
    call: _Call, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    ranks = Ranks(together=_is_sharded(accelerator))
    if ranks.size > 1:
        ranks.is_leader = _is_leader(accelerator)
    ranks.exchange(functools.partial(_saver(accelerator).wait, for_all_ranks=True))
    if input_dir is not None:
        folder = Path(os.path.expanduser(input_dir))
        if ranks.on_leaders((folder / file_list.NAME).exists):
            input_dir = str(choice.intact_version(folder, LAYOUT, ranks))
    elif accelerator.project_configuration.automatic_checkpoint_naming:
        root = Path(accelerator.project_dir, "checkpoints")
        # Where the library saved by itself, this is the last file that every checkpoint has.
        layout = LAYOUT._replace(last_file="random_states_0.pkl")
        found = choice.first_intact(ranks.on_leaders(lambda: _numbered_in(root)), layout, ranks)
        if found is None:
            raise NotFound(f"{root} has no whole checkpoint")
        input_dir = str(found)
    return call(input_dir, *args, **kwargs)
