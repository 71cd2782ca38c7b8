"""A storage writer for `torch.distributed.checkpoint`."""

import dataclasses
import io
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from stoker import AlreadyExists, InvalidArgument, Unsupported
from stoker._checkpoint import signals
from stoker._checkpoint.ranks import world
from stoker._checkpoint.state import tensors
from stoker._native import checkpoint as native
from stoker._patches import dcp_future

from .dcp_copy_barrier import CopyBarrier
from .dcp_groups import groups
from .paths import AnyPath, local


class StorageWriter(storage.StorageWriter, AsyncStager):
    """Stands in for `FileSystemWriter`, and writes what stock `dcp.load` reads.

    `dcp.async_save` returns once this rank's part survives the process. Its future, like
    `dcp.save`, ends once the checkpoint is durable. An old one is replaced whole or not at all.

    Args:
        path: The checkpoint's directory. It may be given as `checkpoint_id` instead.
        overwrite: With False, a checkpoint that exists is an error.
        timeout: Seconds that a written part waits for the other ranks' before the save fails.
    """

    _synchronize_after_execute = True
    _last_barrier: ClassVar[CopyBarrier | None] = None

    def __init__(
        self, path: AnyPath | None = None, *, overwrite: bool = True, timeout: float = 600.0
    ) -> None:
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")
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

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copies nothing: DCP's thread copies the live tensors while the caller waits for it."""
        # The previous save ends with collectives on its own thread. Wait for it, or ranks could run
        # those and this save's first collectives in different orders.
        last = StorageWriter._last_barrier
        if last is not None and last.worker is not None:
            signals.join(last.worker)
        if torch.cuda.is_initialized():
            for gpu in set(_gpus_of(state_dict)):
                # The copy is made on DCP's thread, whose CUDA stream does not wait for the
                # caller's.
                torch.cuda.synchronize(gpu)
        StorageWriter._last_barrier = self._barrier = CopyBarrier()
        return state_dict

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
        self._saving.barrier = self._barrier_of_this_thread()
        self._saving.path = self._path
        return StorageMeta(checkpoint_id=self._path)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if (path := self._saving.path) is None:
            raise InvalidArgument("give the StorageWriter a path, or the save a checkpoint_id")
        if not kwargs.get("use_collectives", True) and world()[1] > 1:
            raise Unsupported(
                "use_collectives=False makes a checkpoint for each rank in one directory; leave it "
                "out, or use stoker.Checkpointer, whose saves need no collective"
            )
        if not self._overwrite:
            native.await_queued_writes(path)
            if os.path.exists(os.path.join(path, ".metadata")):
                raise AlreadyExists(f"{path} holds a checkpoint already, and overwrite is False")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        groups.received.assignment = None
        return dataclasses.replace(plan, storage_data=groups.process_id)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        assignments = groups.assign([plan.storage_data for plan in plans])
        return [
            dataclasses.replace(p, storage_data=a) for p, a in zip(plans, assignments, strict=True)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        writer, barrier = groups.writer(self._timeout), self._saving.barrier
        path = self._saving.path
        try:
            if barrier is not None:
                barrier.check_caller_waits()
            data = [planner.resolve_data(item) for item in plan.items]
            values = [d.getvalue() for d in data if isinstance(d, io.BytesIO)]
            data = [_dense_data(d, item) for d, item in zip(data, plan.items, strict=True)]
            paths = plan.planner_data or getattr(planner, "mappings", None)
            items = [_native_item(i, d, paths) for i, d in zip(plan.items, data, strict=True)]
            layout = native.Plan(items)
        except BaseException as error:
            writer.abandon(path, str(error) or type(error).__name__)
            raise
        dense = [d for d in data if isinstance(d, torch.Tensor)]
        before_copy = barrier.begin_copy if barrier is not None else lambda: None
        with signals.Hold() as hold:
            save = writer.stage(hold, path, layout, dense, values, before_copy=before_copy)
        results = [
            WriteResult(item.index, d.nbytes if isinstance(d, torch.Tensor) else d.tell(), None)
            for item, d in zip(plan.items, data, strict=True)
        ]
        del data, dense, values
        if barrier is not None:
            barrier.copied.set()
        # Every rank waits, since each must resubmit its own part if its stager dies.
        if (failure := signals.outcome_of(save, None)) is not None:
            raise failure
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The stagers have committed the checkpoint already."""
        groups.confirm()


def _unpickle_writer(
    cls: type[StorageWriter], path: str, overwrite: bool, timeout: float
) -> StorageWriter:
    return cls(path, overwrite=overwrite, timeout=timeout)


def _gpus_of(value: Any) -> Iterator[torch.device]:
    if isinstance(value, torch.Tensor):
        # A ShardedTensor has a `device`, and no `is_cuda`.
        if value.device.type == "cuda":
            yield value.device
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _gpus_of(each)


def _dense_data(data: Any, item: WriteItem) -> Any:
    if isinstance(data, io.BytesIO):
        return data
    tensor = data if tensors.is_dense(data) else tensors.own_memory(data)
    if tensor is None or not tensors.is_dense(tensor) or (tensor.numel() and not tensor.data_ptr()):
        raise InvalidArgument(
            f"{item.index.fqn} ({type(data).__qualname__}, {tensors.kind_of(data)}) has no dense "
            "memory of its own; save a dense tensor, or use stoker.Checkpointer"
        )
    return tensor


def _native_item(item: WriteItem, data: Any, paths: Any) -> native.Item:
    key = item.index.fqn
    path = paths.get(key, ()) if isinstance(paths, dict) else ()
    if not (isinstance(path, tuple) and all(type(part) in (str, int) for part in path)):
        path = ()
    if isinstance(data, io.BytesIO):
        return native.Item(key, "bytes", path=path)
    tensor_data = item.tensor_data
    if tensor_data is None or tuple(tensor_data.chunk.sizes) != tuple(data.shape):
        raise InvalidArgument(f"the planner gave {key} a shape other than the one that it planned")
    return native.Item(
        key,
        dtype=tensors.dtype_name(data.dtype),
        shape=tensor_data.size,
        offsets=tensor_data.chunk.offsets,
        sizes=tensor_data.chunk.sizes,
        device=str(data.device),
        path=path,
    )
