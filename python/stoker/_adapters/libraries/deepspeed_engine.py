"""A checkpoint engine for DeepSpeed."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

from stoker import Corrupt
from stoker._adapters.folders import choice, file_list, slots
from stoker._adapters.folders.folder_save import FolderSaver
from stoker._adapters.folders.layout import Layout
from stoker._adapters.folders.ranks import Ranks
from stoker._adapters.paths import NoSuchPath, local, sync
from stoker._patches.checkpoints import deepspeed_methods, file_writers

LAYOUT = Layout()

_LATEST = "latest"
_NEXT_LATEST = ".stoker-latest"


class CheckpointEngine(TorchCheckpointEngine):  # type: ignore[misc]
    """Has DeepSpeed write its own files through the stager, and verifies them when it loads.

        engine.checkpoint_engine = stoker.deepspeed.CheckpointEngine(engine)

    `engine.save_checkpoint` then returns once the checkpoint survives the processes, and the file
    `latest` names it once it is durable.
    """

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self.zipfile_serialization = True
        self._saver = FolderSaver(LAYOUT)
        self._own_root: Path | None = None  # No dead job is still writing there.
        if deepspeed_methods.wrap(engine, self._save_checkpoint, self._load_checkpoint):
            slots.reserve(_file_sizes(engine))

    def _save_checkpoint(
        self,
        call: Callable[..., Any],
        engine: Any,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        save_latest: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        tag = str(f"global_step{engine.global_steps}" if tag is None else tag)
        save = functools.partial(call, save_dir, tag, client_state or {})
        # The Trainer or accelerate may be staging a folder of which this is a part.
        if not save_dir or file_writers.is_redirected():
            return save(save_latest, *args, **kwargs)
        root, ranks = Path(local(save_dir)), _ranks(engine)

        def before() -> None:
            if root != self._own_root:
                choice.await_stagers(root, Ranks())
                self._own_root = root
            _finish_dead_jobs_save(root)
            if save_latest:
                root.mkdir(parents=True, exist_ok=True)
                (root / _NEXT_LATEST).write_text(tag)

        with self._saver.saving(
            root / tag,
            ranks,
            before=before,
            on_success=lambda: _advance_latest(root),
            on_failure=lambda: (root / _NEXT_LATEST).unlink(missing_ok=True),
            also_changes=[str(root / _LATEST)],
        ):
            return save(False, *args, **kwargs)

    def _load_checkpoint(
        self,
        call: Callable[..., Any],
        engine: Any,
        load_dir: Any,
        tag: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        root, ranks = Path(local(load_dir)), _ranks(engine)
        ranks.exchange(self._saver.wait)
        choice.await_stagers(root, ranks)

        def listed_folder() -> Path | None:
            _finish_dead_jobs_save(root)
            name = tag
            if (
                tag is None
                and (root / _LATEST).is_file()
                and not engine.load_universal_checkpoint()
            ):
                name = (root / _LATEST).read_text().strip()
            has_list = name is not None and (root / str(name) / file_list.NAME).exists()
            return root / str(name) if has_list else None

        if (folder := ranks.on_leaders(listed_folder)) is not None:
            tag = os.path.relpath(choice.intact_version(folder, LAYOUT, ranks), root)
        return call(load_dir, tag, *args, **kwargs)


def _file_sizes(engine: Any) -> list[int]:
    """Foresees this rank's files with ZeRO 1 or 2: the weights, and its share of the optimizer."""
    with contextlib.suppress(AttributeError):
        if engine.zero_optimization_stage() in (1, 2):
            weights = list(engine.module.parameters())
            # ZeRO saves its copy of each trained weight in float32, beside the optimizer's state.
            trained = sum(each.numel() for each in weights if each.requires_grad)
            states = 2 if "betas" in engine.optimizer.param_groups[0] else 0
            share = trained * 4 * (1 + states) // engine.dp_world_size
            return [slots.size_of(weights), share] if engine.save_non_zero_checkpoint else [share]
    return [0, 0]


def _ranks(engine: Any) -> Ranks:
    rank = engine.local_rank if engine.use_node_local_storage() else engine.global_rank
    return Ranks(together=True, is_leader=rank == 0)


def _advance_latest(root: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        sync(root / _NEXT_LATEST)
        (root / _NEXT_LATEST).replace(root / _LATEST)
        sync(root)


def _finish_dead_jobs_save(root: Path) -> None:
    """Has `latest` name the checkpoint that the stagers completed after their job had died."""
    try:
        tag, began = (root / _NEXT_LATEST).read_text(), (root / _NEXT_LATEST).stat().st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return
    with contextlib.suppress(Corrupt, NoSuchPath, FileNotFoundError):
        # DeepSpeed may since have saved by itself, or the list may be an older save's.
        is_overtaken = (root / _LATEST).exists() and (root / _LATEST).stat().st_mtime_ns > began
        if not is_overtaken and (root / tag / file_list.NAME).stat().st_mtime_ns >= began:
            file_list.check_whole(root / tag, LAYOUT)
            _advance_latest(root)
    (root / _NEXT_LATEST).unlink(missing_ok=True)
