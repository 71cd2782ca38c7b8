"""The files of one folder that one rank hands to the stager."""

import contextlib
import functools
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stoker._adapters import archive, readers, safetensors_file
from stoker._adapters.pending import FileSaveHandle
from stoker._native import checkpoint as native

from . import file_list, slots
from .commit import Write
from .layout import Layout


class StagedFiles:
    """Each `save` method stages a file and returns True, or leaves it to the library."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder = folder
        self._layout = layout
        self._writes: dict[str, Write] = {}
        self._watches: list[readers.Watch] = []
        self.entries: file_list.Entries = {}

    @property
    def writes(self) -> list[Write]:
        return list(self._writes.values())

    def save_object(self, obj: object, file: Any) -> bool:
        if (name := self._name_of(file)) is None:
            return False
        records = archive.records(obj, pickle, torch.serialization.DEFAULT_PROTOCOL)
        plan = native.Plan.archive([(key, data.numel()) for key, data in records.items()])
        self._stage(name, plan, list(records.values()))
        self.entries[name] = {}
        return True

    def save_tensors(self, tensors: Any, file: Any, metadata: Any) -> bool:
        if (name := self._name_of(file)) is None:
            return False
        if (pieces := safetensors_file.pieces(tensors, metadata)) is None:
            self._make_way(name)
            return False
        self._stage_plain(name, pieces)
        return True

    def save_shards(self, state_dict: dict[str, Any], directory: Any) -> bool:
        """Every rank calls this, for a Distributed Checkpoint in a folder of its own."""
        from . import shards  # DCP is slow to import, and most jobs never need it.

        if (name := self._name_of(directory)) is None:
            return False
        (self._folder / name).mkdir(parents=True, exist_ok=True)
        self._make_way(manifest := name + file_list.MANIFEST_SUFFIX)
        with readers.not_waiting():
            part = shards.stage(state_dict, str(self._folder / name))
        if part is not None:
            self._writes[manifest], self.entries[manifest] = part, {}
        return part is not None

    def move_behind_the_rest(self, name: str) -> None:
        """Takes back a file that the library wrote, so that the stager writes it last."""
        is_written = name not in self.entries and (self._folder / name).is_file()
        if is_written and (contents := bytearray((self._folder / name).read_bytes())):
            self._stage_plain(name, [torch.frombuffer(contents, dtype=torch.uint8)])

    def stop_watching(self) -> None:
        for watch in self._watches:
            readers.forget(watch)

    def _name_of(self, file: Any) -> str | None:
        if not isinstance(file, str | os.PathLike):
            return None
        directory, base = os.path.split(os.path.normpath(os.fsdecode(file)))
        path = Path(os.path.realpath(directory), base)
        if self._folder not in path.parents or not path.parent.is_dir():
            return None
        name = str(path.relative_to(self._folder))
        return None if self._layout.is_small(name) else name

    def _stage_plain(self, name: str, pieces: Sequence[torch.Tensor]) -> None:
        sizes = [piece.nbytes for piece in pieces]
        plan = native.Plan.plain([(str(at), size) for at, size in enumerate(sizes)])
        crc = self._stage(name, plan, pieces)._file_crc
        self.entries[name] = {"size": sum(sizes), "crc32": crc, "staged": True}

    def _stage(self, name: str, plan: native.Plan, data: Sequence[torch.Tensor]) -> FileSaveHandle:
        self._make_way(name)
        path = str(self._folder / name)
        with readers.not_waiting():
            handle = slots.for_file(len(self._writes)).stage(path, plan, data, awaited=False)
        self._writes[name] = handle
        watches = (
            readers.Watch(lambda _, used: used == path, functools.partial(self._hand_back, name)),
            readers.Watch(readers.uses_of_folders_around(path, str(self._folder)), handle.wait),
        )
        for watch in watches:
            self._watches.append(watch)
            readers.watch(watch)
        return handle

    def _hand_back(self, name: str) -> None:
        """The library is about to use a file that it has saved, and may change or remove it."""
        self._writes[name].wait()
        self.entries.pop(name, None)

    def _make_way(self, name: str) -> None:
        """Removes an older file of that name, which would make the folder seem whole too soon."""
        if name in self._writes:
            self._hand_back(name)
        with readers.not_waiting(), contextlib.suppress(FileNotFoundError):
            (self._folder / name).unlink()
