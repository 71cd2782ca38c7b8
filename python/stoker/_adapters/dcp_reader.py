"""A storage reader for `torch.distributed.checkpoint`."""

import contextlib
import dataclasses
import functools
import io
import os
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from stoker import Corrupt, InvalidArgument, NotFound, Unavailable, Unsupported
from stoker._checkpoint import read_retries
from stoker._checkpoint.accelerator import streams, uploads
from stoker._checkpoint.ranks import world
from stoker._checkpoint.restore.sources import stock
from stoker._checkpoint.state import buffers, pickling, tensors
from stoker._native import checkpoint as native

from . import archive, dcp_pickles
from .paths import AnyPath, local


class StorageReader(FileSystemReader):
    """Stands in for `FileSystemReader`: waits for a pending save, and checks every checksum.

    It reads from the stager's memory where it can, and reads stock DCP's checkpoints too.

    Args:
        path: The checkpoint's directory. It may be given as `checkpoint_id` instead.
        weights_only: Unpickle only PyTorch's safe types, and those given to `add_safe_globals`.
    """

    def __init__(
        self,
        path: AnyPath | None = None,
        _extension_registry: Any = None,
        *,
        weights_only: bool = True,
    ) -> None:
        self._weights_only = weights_only
        self._path = None if path is None else local(path)
        super().__init__(self._path or "", _extension_registry)
        self._step: native.Step | None = None
        self._entries: dict[str, tuple[int, native.Entry]] = {}
        self._failure: Exception | None = None
        # A checkpoint written with `use_collectives=False` has separate files for each rank. For
        # such a checkpoint this is the rank whose files are read.
        self._own_rank: int | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._path = local(checkpoint_id)
        super().reset(self._path)

    def exists(self) -> bool:
        """Whether a checkpoint was committed here, once a pending save of it has ended."""
        step = self._find()
        if step is not None and step.status != "incomplete":
            return True
        return stock.ranks_without_collectives(str(self._path)) > 0

    def _find(self) -> native.Step | None:
        if self._path is None:
            raise InvalidArgument("give the StorageReader a path, or the load a checkpoint_id")
        native.await_queued_writes(self._path)
        return native.find_step(self._path)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # After a failure DCP asks again for this rank's own metadata. If that worked, this rank
        # alone would load without collectives, and the others would wait for it for ever.
        failure, self._failure = self._failure, None
        if failure is not None and kwargs.get("rank") is not None:
            raise failure
        try:
            return self._read_metadata()
        except Exception as error:
            self._failure = error
            raise

    def _read_stock_metadata(self, found: bool) -> Metadata:
        path = str(self._path)
        rank, size = world()
        if (ranks := stock.ranks_without_collectives(path)) not in (0, size):
            raise Unsupported(
                f"{path} was written with use_collectives=False, so each rank can read only its "
                f"own files; it has those of {ranks}, and this job has {size}"
            )
        self._own_rank = rank if ranks else None
        try:
            metadata = read_retries.retrying(path, self._unpickle_metadata)
        except read_retries.ABSENT:
            state = "was never completed" if found else "holds no checkpoint"
            raise NotFound(f"{path} {state}") from None
        if ranks == 1:
            stock.check_one_rank_is_whole(path, metadata.state_dict_metadata)
        return metadata

    def _unpickle_metadata(self) -> Metadata:
        if not self._weights_only:
            return super().read_metadata(rank=self._own_rank)
        metadata = dcp_pickles.load_metadata(self._get_metadata_path(self._own_rank))
        metadata.storage_meta = metadata.storage_meta or StorageMeta()
        metadata.storage_meta.load_id = self.load_id
        return metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._own_rank not in (None, kwargs.get("rank", self._own_rank)):
            raise Unsupported(
                f"{self._path} was written with use_collectives=False; load it on the default "
                "process group"
            )
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)

    def _read_metadata(self) -> Metadata:
        step, self._step, self._own_rank = self._find(), None, None
        if step is not None and step.status == "damaged":
            raise Corrupt(step.problem)
        if step is None or step.status != "committed":
            return self._read_stock_metadata(found=step is not None)
        self._step, self._entries = step, {}
        with contextlib.closing(native.Snapshot(step, memory=False)) as snapshot:
            # A Checkpointer may have saved a different value on each rank. Like stock DCP, this
            # reader takes the value of the lowest rank that has one.
            for rank in range(snapshot.world_size):
                for entry in snapshot.entries(rank):
                    self._entries.setdefault(entry.key, (rank, entry))
                if not snapshot.structure(rank):
                    break
        entries = {key: entry for key, (_, entry) in self._entries.items()}
        return Metadata(
            {key: _describe(entry) for key, entry in entries.items()},
            planner_data={key: tuple(entry.path) or (key,) for key, entry in entries.items()},
            storage_data={},
            storage_meta=StorageMeta(self._path, save_id_of(step), self.load_id),
        )

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        step = self._step
        return dataclasses.replace(plan, storage_data=step and (step.attempt, step.sequence))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise Unavailable(
                f"the ranks found different saves in {self._path}: it was being replaced, or they "
                "do not share it; load again"
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if self._weights_only:
            planner = cast(LoadPlanner, dcp_pickles.CheckedPlanner(planner))
        if (step := self._step) is None:
            self._verify_stock(plan.items)
            return read_retries.retrying(
                self.path, functools.partial(super().read_data, plan, planner)
            )
        try:
            self._read(step, True, plan.items, planner)
        except Corrupt as damage:
            if not step.in_memory:
                raise
            warnings.warn(f"reading {step.path} from storage: {damage}", RuntimeWarning, 2)
            self._read(step, False, plan.items, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _verify_stock(self, items: Sequence[ReadItem]) -> None:
        """Verifies the records that are about to be read from a checkpoint of stock DCP."""
        for index in dict.fromkeys(item.storage_index for item in items):
            record = self.storage_data[index]
            if not record.transform_descriptors:
                path = os.path.join(self.path, record.relative_path)
                try:
                    data = stock.read_range(path, record.offset, record.length)
                except (*read_retries.ABSENT, EOFError) as error:
                    raise Corrupt(f"{path} is damaged at {index.fqn}: {error}") from error
                archive.verify(io.BytesIO(data), f"{index.fqn} in {path}")

    def _read(
        self, step: native.Step, memory: bool, items: Sequence[ReadItem], planner: LoadPlanner
    ) -> None:
        by_rank: dict[int, list[ReadItem]] = {}
        for item in items:
            by_rank.setdefault(self._entries[item.storage_index.fqn][0], []).append(item)
        with contextlib.closing(native.Snapshot(step, memory)) as snapshot:
            for rank, own in by_rank.items():
                values = []
                for item in (item for item in own if item.type is LoadItemType.BYTE_IO):
                    if (entry := self._entries[item.storage_index.fqn][1]).loads_as:
                        planner.load_bytes(item, _buffer_as_archive(snapshot, rank, entry))
                    else:
                        values.append(item)
                keys = [item.storage_index.fqn for item in values]
                for item, key, data in zip(values, keys, snapshot.values(keys, rank), strict=True):
                    is_pickle = self._entries[key][1].kind == "pickle"
                    planner.load_bytes(
                        item, _as_torch_archive(data) if is_pickle else io.BytesIO(data)
                    )
                dense = [item for item in own if item.type is not LoadItemType.BYTE_IO]
                for batch in self._batches(self._upload(snapshot, rank, dense, planner), planner):
                    snapshot.read([_read_request(item, into) for item, into, _ in batch], rank)
                    for item, into, target in batch:
                        if into is target:
                            torch.autograd.graph.increment_version(target)
                        elif into.dtype is target.dtype and tensors.is_dense(target):
                            tensors.copy_bits(target, into)
                        else:
                            target.copy_(into)
                        planner.commit_tensor(item, target)

    def _upload(
        self, snapshot: native.Snapshot, rank: int, items: list[ReadItem], planner: LoadPlanner
    ) -> list[ReadItem]:
        """Fills the targets that are on a GPU through pinned memory, and returns the rest."""
        if not (streams.in_use() and _can_read_together(planner)):
            return items
        taken, targets, rest = [], [], []
        for item in items:
            target = planner.resolve_tensor(item).detach()
            dtype = tensors.dtype_named(self._entries[item.storage_index.fqn][1].dtype)
            if (
                _is_whole(target)
                and target.shape == item.lengths
                and uploads.can_fill(target, dtype)
            ):
                taken.append(item)
                targets.append(target)
            else:
                rest.append(item)
        uploads.fill(
            targets,
            lambda hosts: snapshot.read(
                [_read_request(taken[at], hosts[at]) for at in hosts], rank
            ),
        )
        torch.autograd.graph.increment_version(targets)
        return rest

    def _batches(
        self, items: Sequence[ReadItem], planner: LoadPlanner
    ) -> Iterator[list[tuple[ReadItem, torch.Tensor, torch.Tensor]]]:
        """Yields lists of (item, memory to read into, target). Each list is read in one call.

        The memory is the target itself where it can be filled directly, and otherwise a temporary.
        """
        can_read_together = _can_read_together(planner)
        direct = []
        for item in items:
            target = planner.resolve_tensor(item).detach()
            dtype = tensors.dtype_named(self._entries[item.storage_index.fqn][1].dtype)
            if target.shape != item.lengths:
                raise InvalidArgument(
                    f"the planner gave {item.dest_index.fqn} the shape {list(target.shape)}, and "
                    f"asked for {list(item.lengths)}"
                )
            if not _is_plain_memory(target, dtype):
                yield [(item, torch.empty(item.lengths, dtype=dtype, device="cpu"), target)]
            elif can_read_together:
                direct.append((item, target, target))
            else:
                yield [(item, target, target)]
        yield direct


def save_id_of(step: native.Step) -> str:
    return f"{step.attempt}-{step.sequence}"


def _can_read_together(planner: LoadPlanner) -> bool:
    """A custom planner may hand out the same buffer again once it has been committed."""
    return all(
        getattr(getattr(planner, name), "__func__", None) is getattr(DefaultLoadPlanner, name)
        for name in ("resolve_tensor", "commit_tensor")
    )


def _is_whole(target: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor, with memory for each of its elements."""
    return (
        tensors.is_dense(target)
        and 0 not in target.stride()
        and target.untyped_storage().nbytes() >= target.nbytes
    )


def _is_plain_memory(target: torch.Tensor, dtype: torch.dtype) -> bool:
    is_flagged = target.is_conj() or target.is_neg()
    return _is_whole(target) and target.is_cpu and target.dtype is dtype and not is_flagged


def _read_request(item: ReadItem, into: torch.Tensor) -> Any:
    strides = None if into.is_contiguous() else into.stride()
    return item.storage_index.fqn, into.data_ptr(), item.storage_offsets, item.lengths, strides


def _describe(entry: native.Entry) -> TensorStorageMetadata | BytesStorageMetadata:
    """A tensor is shown as one chunk, since a snapshot reads any region however it was sharded."""
    if entry.kind != "tensor" or entry.loads_as:
        return BytesStorageMetadata()
    shape = torch.Size(entry.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
    return TensorStorageMetadata(TensorProperties(tensors.dtype_named(entry.dtype)), shape, [whole])


def _buffer_as_archive(snapshot: native.Snapshot, rank: int, entry: native.Entry) -> io.BytesIO:
    """Reads an array or a byte string that a Checkpointer saved as a tensor."""
    if not buffers.describes(entry.loads_as, entry.dtype, entry.shape):
        raise Corrupt(f"{entry.key} does not have the shape of a {entry.loads_as!r}")
    value = buffers.empty(entry.loads_as, entry.shape)
    snapshot.read([(entry.key, buffers.as_tensor(value).data_ptr(), None, None, None)], rank)
    return _as_torch_archive(pickling.dumps(value)[0])


def _as_torch_archive(pickled: bytes) -> io.BytesIO:
    """Wraps a value that a Checkpointer pickled in the `torch.save` archive that planners read."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as zipped:
        zipped.writestr("archive/data.pkl", pickled)
        zipped.writestr("archive/version", "3\n")
    stream.seek(0)
    return stream
