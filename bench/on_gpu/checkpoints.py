"""What saves cost the job, and how fast it restores."""

import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import report
import torch
import torch.distributed.checkpoint as dcp
from checkpointing import machine, savers, training
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import stoker

from .setting import Setting, verify
from .workload import Job

MOST_ROUNDS = 3
# The stager makes and pins its slots while a job takes its first steps.
STEPS_BEFORE_FIRST_SAVE = 5
LATER_SAVES = 4


def _trained(setting: Setting, job: Job | None = None) -> Job:
    job = job or Job(setting.device, setting.gigabytes)
    job.lengthen_step_to(0.01 if setting.is_rehearsal else 1)
    return job


def _seconds(job: Job, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    job.synchronize()
    return time.perf_counter() - start


def overlap(setting: Setting) -> None:
    warnings.simplefilter("ignore", UserWarning)
    training.init_lone_group()
    folder, job = Path(tempfile.mkdtemp()), _trained(setting)
    loop = training.Loop(job, folder)
    ours = savers.Stoker("Stoker", folder / "overlap", job.optimizer)
    # DCP costs training least when another process writes, which needs the state in /dev/shm.
    fits = shutil.disk_usage("/dev/shm").free > 2 * job.state_bytes()
    kind = AsyncCheckpointerType.PROCESS if fits else AsyncCheckpointerType.THREAD
    peer = savers.DcpPinnedSave(kind, job.optimizer, on_gpu=job.device.type == "cuda")

    lost: dict[savers.Saver, list[float]] = {ours: [], peer: []}
    saver: savers.Saver
    for saver in [ours, *lost]:  # These allocate what is reused. Stoker has two slots.
        durable = report.duration(loop.measure(saver, train=False).durable)
        setting.report(report.Check(f"Time to durable, warming up {saver.name}", durable, "", ""))
    loop.step_without_save()
    for _ in range(MOST_ROUNDS):
        start = time.monotonic()
        for saver, samples in lost.items():
            samples.append(loop.measure(saver, train=True).lost)
        if setting.seconds_left < 3 * (time.monotonic() - start):
            break

    what = f"Training lost per save with overlap, median of {len(lost[ours])}"
    setting.report(report.at_most(what, lost[ours], peer.name, lost[peer], 1 / 2))
    step = statistics.median(loop.steps_without_save)
    check = report.under("The same, of a second", 100 * statistics.median(lost[ours]), 1, "%")
    setting.report(check._replace(figure=f"{report.spread(lost[ours])} s; steps of {step:.2f} s"))
    ours.checkpoints.close()


def _save_and_die(setting: Setting, folder: Path) -> str:
    """Times a process's saves, and leaves the last in memory and in a checkpoint of stock DCP's."""
    job = Job(setting.device, setting.gigabytes)
    # Steps stay in memory, so that no save waits for the disk.
    checkpoints = stoker.Checkpointer(folder / "stoker", storage_every=1000)
    machine.kept_until_killed.append(checkpoints)
    checkpoints.restore(job.state)
    _trained(setting, job)
    for _ in range(STEPS_BEFORE_FIRST_SAVE):
        job.step()
    blocked = []
    for step in range(1, LATER_SAVES + 2):
        job.step()
        blocked.append(_seconds(job, lambda: checkpoints.save(step, job.state)))  # noqa: B023
    what = "The first save of a process"
    setting.report(report.at_most(what, blocked[:1], "a later one", blocked[1:], 1.5))

    warnings.simplefilter("ignore", UserWarning)
    model, optim = get_state_dict(job.model, job.optimizer)
    writer = dcp.filesystem.FileSystemWriter(folder / "stock", sync_files=False)
    dcp.state_dict_saver.save({"model": model, "optim": optim}, storage_writer=writer)
    return job.fingerprint()


def _upload_seconds(job: Job) -> float:
    """How long the state would take at the best rate of plain uploads from pinned memory."""
    size = min(job.state_bytes(), 1 << 30)
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=job.device.type == "cuda")
    target = torch.empty_like(host, device=job.device)
    best = min(_seconds(job, lambda: target.copy_(host, non_blocking=True)) for _ in range(5))
    return best * job.state_bytes() / size


def _restore(setting: Setting, folder: Path, saved: str) -> None:
    job = Job(setting.device, setting.gigabytes)
    job.step()  # Both restores fill tensors that are allocated already.
    machine.await_idle(machine.stager_pid())

    def restore() -> None:
        machine.kept_until_killed.append(checkpoints := stoker.Checkpointer(folder / "stoker"))
        checkpoints.restore(job.state)
        assert checkpoints.restored_from == "memory"

    what, ours = "Restore from memory, verified", [_seconds(job, restore)]
    verify("The restored state equals the saved one, bit for bit", job.fingerprint() == saved)
    setting.report(report.faster(what, ours, "a pinned upload", [_upload_seconds(job)], 0.7))

    job.step()
    warnings.simplefilter("ignore", UserWarning)
    state = dict(zip(["model", "optim"], get_state_dict(job.model, job.optimizer), strict=True))
    stock = _seconds(job, lambda: dcp.state_dict_loader.load(state, checkpoint_id=folder / "stock"))
    assert job.fingerprint() == saved, "dcp.load restored other values"
    setting.report(report.faster("The same", ours, "`dcp.load`, from the page cache", [stock], 3))


def restore(setting: Setting) -> None:
    folder = Path(tempfile.mkdtemp())
    saved = machine.in_new_process(_save_and_die, setting, folder, then_kill=True)
    os.sync()
    machine.in_new_process(_restore, setting, folder, saved, then_kill=True)
