"""The ways to save a job that are compared.

Each `save` blocks for as long as it would block a trainer, and returns a function that waits until
the save is durable.
"""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import stoker

from . import machine
from .workload import Job

Wait = Callable[[], object]


class Saver(Protocol):
    name: str
    # Whether training steps are run during the wait. If not, the wait is assumed to cost training
    # nothing, which favours that saver.
    in_background: bool

    def save(self, job: Job, step: int, target: Path) -> Wait: ...


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class TorchSave:
    name = "`torch.save`"
    in_background = False

    def save(self, job: Job, step: int, target: Path) -> Wait:
        torch.save(job.state_dict(), target)
        return lambda: _sync(target)


class DcpSave:
    name = "`dcp.save`"
    in_background = False

    def save(self, job: Job, step: int, target: Path) -> Wait:
        dcp.state_dict_saver.save(job.state_dict(), checkpoint_id=target)
        return lambda: None


class DcpAsyncSave:
    """`dcp.async_save` at its best: staging memory and plans are kept between saves."""

    in_background = True

    def __init__(self, kind: AsyncCheckpointerType) -> None:
        self.name = f"`dcp.async_save`, {kind.value}"
        self._kind = kind
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=kind is AsyncCheckpointerType.PROCESS,
                use_async_staging=False,
                use_non_blocking_copy=False,
            )
        )

    def save(self, job: Job, step: int, target: Path) -> Wait:
        wait: Wait = self._start(job, target).result
        return wait

    def _start(self, job: Job, target: Path) -> Any:
        # DCP's stager reuses its memory only for storages that are still alive, so they are kept.
        self._state = job.state_dict()
        return dcp.state_dict_saver.async_save(
            self._state,
            checkpoint_id=target,
            planner=dcp.default_planner.DefaultSavePlanner(enable_plan_caching=True),
            async_stager=self._stager,
            async_checkpointer_type=self._kind,
        )


class DcpPinnedSave(DcpAsyncSave):
    """Its best on a GPU: the copy to pinned memory runs until the optimizer's next step."""

    def __init__(self, kind: AsyncCheckpointerType, optimizer: Any, *, on_gpu: bool) -> None:
        self.name = f"`dcp.async_save`, {kind.value}, pinned and non-blocking"
        self._kind = kind
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=on_gpu,
                use_shared_memory=kind is AsyncCheckpointerType.PROCESS,
                use_async_staging=True,
                use_non_blocking_copy=on_gpu,
            )
        )
        # Torch 2.11 closes this after each save, which frees its memory and fails the next one.
        vars(self._stager._state_dict_stager)["close"] = lambda: None
        optimizer.register_step_pre_hook(lambda *_: self._stager.synchronize_staging())

    def save(self, job: Job, step: int, target: Path) -> Wait:
        wait: Wait = self._start(job, target).upload_completion.result
        return wait


class TorchCheckpointing:
    """Meta's torch-checkpointing, which copies beside the next step and writes in a process."""

    name = "`torch-checkpointing`"
    in_background = True

    def __init__(self, job: Job) -> None:
        # The GPU suite imports this module on hosts that lack the package.
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        # Its direct writes are not aligned, which ext4 and XFS refuse.
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self.manager = CheckpointManager.Config(storage_config=storage).build()
        job.optimizer.register_step_pre_hook(self._await_copy)

    def _await_copy(self, *_: object) -> None:
        with self.manager.lock():
            pass

    def save(self, job: Job, step: int, target: Path) -> Wait:
        self._state = job.state_dict()
        written: Any = self.manager.save(str(target), self._state)

        def wait() -> None:
            written.result()
            for path in target.rglob("*"):
                _sync(path)

        return wait


class Stoker:
    in_background = True

    def __init__(self, name: str, directory: Path, overlap: Any = None) -> None:
        self.name = name
        self.checkpoints = stoker.Checkpointer(directory, overlap=overlap)

    def save(self, job: Job, step: int, target: Path) -> Wait:
        return self.checkpoints.save(step, job.state).wait


class CopyThenWrite:
    """A lower bound: one copy on all cores into reused memory, and then direct writes."""

    name = "a copy, then a direct write"
    in_background = False
    _WRITE_BYTES, _WRITES_IN_FLIGHT = 8 << 20, 4

    def __init__(self, job: Job) -> None:
        self._sizes = [tensor.numel() for tensor in job.tensors()]
        pages = -(-4 * sum(self._sizes) // mmap.PAGESIZE)
        self._memory = mmap.mmap(-1, pages * mmap.PAGESIZE)
        floats = torch.frombuffer(self._memory, dtype=torch.float32, count=sum(self._sizes))
        self._parts = floats.split(self._sizes)

    def save(self, job: Job, step: int, target: Path) -> Wait:
        threads = torch.get_num_threads()
        torch.set_num_threads(machine.cores())
        for part, tensor in zip(self._parts, job.tensors(), strict=True):
            part.copy_(tensor.view(-1))
        torch.set_num_threads(threads)
        return lambda: self._write(target)

    def _write(self, target: Path) -> None:
        data, size = memoryview(self._memory), self._WRITE_BYTES
        file = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(file, 0, len(data))
        with ThreadPoolExecutor(self._WRITES_IN_FLIGHT) as pool:
            offsets = range(0, len(data), size)
            written = sum(pool.map(lambda at: os.pwrite(file, data[at : at + size], at), offsets))
        assert written == len(data)
        os.fsync(file)
        os.close(file)
