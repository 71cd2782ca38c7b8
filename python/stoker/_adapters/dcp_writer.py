"""A storage writer for `torch.distributed.checkpoint`."""

import dataclasses
import inspect
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter, SerializationFormat
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from stoker import InvalidArgument, Unsupported
from stoker._checkpoint import signals
from stoker._checkpoint.accelerator import streams
from stoker._checkpoint.ranks import world
from stoker._checkpoint.state.shards import is_dtensor
from stoker._checkpoint.state.tensors import is_dense
from stoker._native import checkpoint as native
from stoker._patches import dcp_arguments, dcp_future

from .dcp_copy_barrier import CopyBarrier
from .dcp_direct import Declined, Request, StagedPart, stage_directly
from .dcp_groups import groups
from .dcp_parts import check_is_new, check_timeout, stage_part
from .dcp_reader import save_id_of
from .paths import AnyPath, local


class StorageWriter(storage.StorageWriter, AsyncStager):
    """Stands in for `FileSystemWriter`, and writes what stock `dcp.load` reads.

    `dcp.async_save` returns once this rank's part survives the process. Its future, like
    `dcp.save`, ends once the checkpoint is durable. An old one is replaced whole or not at all.

    Args:
        path: The checkpoint's directory. It may be given as `checkpoint_id` instead.
        overwrite: With False, a checkpoint that exists is an error.
        timeout: Seconds that a written part waits for the other ranks' before the save fails.

    The other arguments are stock's. Those that tune its writing have no effect. With `_extensions`
    or a `serialization_format` of another kind, this makes a stock writer, since the stager writes
    only plain records.
    """

    _synchronize_after_execute = True
    _last_barrier: ClassVar[CopyBarrier | None] = None

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        # A subclass has methods of its own, which a stock writer would lack.
        if cls is StorageWriter:
            given = inspect.signature(cls.__init__).bind(None, *arguments, **named).arguments
            if _needs_stock(given.get("_extensions"), given.get("serialization_format")):
                options = {k: v for k, v in given.items() if k not in ("self", "path", "timeout")}
                if path := given.get("path"):
                    native.await_queued_writes(path := local(path))
                return FileSystemWriter(path or "", **options)
        return super().__new__(cls)

    def __init__(
        self,
        path: AnyPath | None = None,
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        _extensions: Sequence[Any] | None = None,
        serialization_format: SerializationFormat = SerializationFormat.TORCH_SAVE,
        *,
        timeout: float = 600.0,
    ) -> None:
        if _needs_stock(_extensions, serialization_format):
            raise Unsupported("the stager writes only plain records; subclass FileSystemWriter")
        check_timeout(timeout)
        self._path = None if path is None else local(path)
        self._overwrite = overwrite
        self._timeout = timeout
        self._barrier: CopyBarrier | None = None
        # The path and barrier of each save are kept by thread, because a new save may begin while
        # an earlier one's thread is still using its own.
        self._saving = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """DCP's process-based executor pickles the writer to send it to a child process.

        The pickling thread becomes the barrier's worker, so the caller waits until the whole save
        ends.
        """
        self._barrier_of_this_thread()
        return _unpickle_writer, (type(self), self._path, self._overwrite, self._timeout)

    @property
    def checkpoint_id(self) -> str | None:
        return self._path

    @property
    def path(self) -> Path | None:
        return None if self._path is None else Path(self._path)

    @property
    def save_id(self) -> str | None:
        """The id that a reader's metadata gives for the checkpoint at `path`, if there is one."""
        step = None if self._path is None else native.find_step(self._path)
        return save_id_of(step) if step is not None and step.status == "committed" else None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Stages this rank's part if it can. Otherwise that is left to DCP's thread."""
        # The previous save ends with collectives on its own thread. Wait for it, or ranks could run
        # those and this save's first collectives in different orders.
        last = StorageWriter._last_barrier
        if last is not None and last.worker is not None:
            signals.join(last.worker)
        if streams.in_use():
            # The copy may be made on DCP's thread, whose streams do not wait for the caller's.
            tensors = list(_local_tensors(state_dict))
            for device in filter(streams.owns, {tensor.device for tensor in tensors}):
                torch.accelerator.synchronize(device)
            streams.await_pinned(filter(is_dense, tensors))
        staged = self._stage_before_planning(state_dict)
        StorageWriter._last_barrier = self._barrier = CopyBarrier(staged)
        # DCP still plans, for the metadata that it returns, while the caller changes its state.
        return state_dict if staged is None else _copy_containers(state_dict)

    def _stage_before_planning(self, state_dict: dict[str, Any]) -> StagedPart | None:
        """Returns None if the save is left to DCP's thread, which also reports what is wrong."""
        call = dcp_arguments.of_async_save()
        if call is None or call["storage_writer"] is not self or call["no_dist"]:
            return None
        group = call["process_group"]
        # A rank that saves alone has no collective to wait for.
        if world()[1] == 1 or not call["use_collectives"] or dist.get_world_size(group) <= 1:
            return None

        def request() -> Request:
            path = local(call["checkpoint_id"]) if call["checkpoint_id"] else self._path
            planner = call["planner"] or DefaultSavePlanner()
            is_on_thread = call["async_checkpointer_type"] == AsyncCheckpointerType.THREAD
            # A subclass of either may change what is written, in a method that only DCP calls.
            is_stock = type(planner) is DefaultSavePlanner and type(self) is StorageWriter
            if path is None or not is_stock or not is_on_thread:
                raise Unsupported("this save needs DCP's planning")
            own_planner = DefaultSavePlanner(
                flatten_state_dict=planner.flatten_state_dict,
                flatten_sharded_tensors=planner.flatten_sharded_tensors,
                dedup_save_to_lowest_rank=planner.dedup_save_to_lowest_rank,
            )
            return Request(path, state_dict, own_planner, self._overwrite)

        try:
            return stage_directly(request, group, self._timeout)
        except Declined:
            return None

    def synchronize_staging(self) -> None:
        if (barrier := self._barrier) is not None:
            barrier.wait_for_copy()
            if self._barrier is barrier:
                self._barrier = None

    def close(self) -> None:
        """Does nothing. Slots belong to the process, so that a new writer for each save is free."""

    def _barrier_of_this_thread(self) -> CopyBarrier | None:
        """Returns the barrier if this thread is its worker. The first to ask becomes the worker."""
        dcp_future.watch()
        barrier = self._barrier
        # A save on the caller's own thread is a signal handler's, and not the one for which the
        # caller is waiting.
        if barrier and barrier.worker is None and barrier.caller != threading.get_ident():
            barrier.worker = threading.current_thread()
        return barrier if barrier and barrier.worker is threading.current_thread() else None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._barrier_of_this_thread()
        if checkpoint_id:
            self._path = local(checkpoint_id)

    def storage_meta(self) -> StorageMeta:
        barrier = self._saving.barrier = self._barrier_of_this_thread()
        self._saving.path = self._path
        self._saving.staged = barrier and barrier.staged
        if barrier and barrier.staged:
            barrier.copied.set()
        return StorageMeta(checkpoint_id=self._path)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if (path := self._saving.path) is None:
            raise InvalidArgument("give the StorageWriter a path, or the save a checkpoint_id")
        if not kwargs.get("use_collectives", True) and world()[1] > 1:
            raise Unsupported(
                "use_collectives=False makes a checkpoint for each rank in one directory; leave it "
                "out, or use stoker.Checkpointer, whose saves need no collective"
            )
        if not self._overwrite and self._saving.staged is None:
            check_is_new(path)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        groups.received.assignment = None
        return dataclasses.replace(plan, storage_data=groups.process_id)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if self._saving.staged is not None:
            return plans
        assignments = groups.assign([plan.storage_data for plan in plans])
        return [
            dataclasses.replace(p, storage_data=a) for p, a in zip(plans, assignments, strict=True)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        part = self._saving.staged or self._stage_as_planned(plan, planner)
        self._saving.assignment = part.assignment
        # Every rank waits, since each must resubmit its own part if its stager dies.
        part.wait()
        results = [
            WriteResult(each.index, each.tensor_storage_size() or 0, None) for each in plan.items
        ]
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written

    def _stage_as_planned(self, plan: SavePlan, planner: SavePlanner) -> StagedPart:
        assignment, barrier = groups.received.assignment, self._saving.barrier
        writer, path = groups.writer(assignment, self._timeout), self._saving.path
        with signals.Hold() as hold:
            save = stage_part(
                hold,
                writer,
                path,
                plan,
                planner,
                before_reading=barrier.check_caller_waits if barrier else lambda: None,
                before_copy=barrier.begin_copy if barrier else lambda: None,
            )
        if barrier is not None:
            barrier.copied.set()
        return StagedPart(assignment, save)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The stagers have committed the checkpoint already."""
        groups.confirm(self._saving.assignment)


def _needs_stock(extensions: Sequence[Any] | None, form: SerializationFormat | None) -> bool:
    return bool(extensions) or form not in (None, SerializationFormat.TORCH_SAVE)


def _unpickle_writer(
    cls: type[StorageWriter], path: str, overwrite: bool, timeout: float
) -> StorageWriter:
    return cls(path, overwrite=overwrite, timeout=timeout)


def _local_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield cast(Any, value)._local_tensor if is_dtensor(value) else value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _local_tensors(each)


def _copy_containers(value: Any) -> Any:
    """Copies the mappings and lists into which DCP's planner descends, and nothing in them."""
    if isinstance(value, Mapping):
        return {key: _copy_containers(each) for key, each in value.items()}
    return [_copy_containers(each) for each in value] if isinstance(value, list) else value
