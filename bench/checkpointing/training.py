"""Training time lost to a save, and the time until that save is durable.

A save is followed by training steps until it is durable. The time lost is all of that, less what
as many steps take with no save in flight, which is measured before and after each save.
"""

import collections
import os
import shutil
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import report
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from . import machine, savers
from .workload import Job

PLAIN, OVERLAP = "Stoker", "Stoker with overlap"


class Sample(NamedTuple):
    blocked: float
    lost: float
    durable: float


class Times(NamedTuple):
    """One saver's samples, by column."""

    blocked: tuple[float, ...]
    lost: tuple[float, ...]
    durable: tuple[float, ...]


class Loop:
    def __init__(self, job: Any, folder: Path) -> None:
        self.job = job
        self.steps_without_save: list[float] = []
        self._folder = folder
        self._saves = 0

    def step_without_save(self) -> None:
        start = time.perf_counter()
        self.job.step()
        self.steps_without_save.append(time.perf_counter() - start)

    def measure(self, saver: savers.Saver, train: bool) -> Sample:
        self._saves += 1
        start = time.perf_counter()
        wait = saver.save(self.job, self._saves, self._folder / f"step-{self._saves}")
        blocked = time.perf_counter() - start

        def time_to_durable() -> float:
            wait()
            return time.perf_counter() - start

        steps = 0
        with ThreadPoolExecutor(1) as watcher:
            durable = watcher.submit(time_to_durable)
            while train and not durable.done():
                self.job.step()
                steps += 1
            elapsed = time.perf_counter() - start
        sample = Sample(blocked, blocked, durable.result())
        if train:
            self.step_without_save()
            sample = sample._replace(
                lost=elapsed - steps * statistics.mean(self.steps_without_save[-2:])
            )
        self._remove_saved()
        return sample

    def _remove_saved(self) -> None:
        for path in list(self._folder.glob(f"**/step-{self._saves}")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        os.sync()


def init_lone_group() -> None:
    """DCP's process mode needs a group, and makes another for itself."""
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)


def _run(folder: Path, rounds: int, threads: int) -> tuple[dict[str, Times], float]:
    warnings.simplefilter("ignore")
    machine.keep_freed_memory()
    init_lone_group()
    loop = Loop(Job.trained(), folder)
    torch.set_num_threads(threads)
    ours = [
        savers.Stoker(PLAIN, folder / "plain"),
        savers.Stoker(OVERLAP, folder / "overlap", loop.job.optimizer),
    ]
    metas = savers.TorchCheckpointing(loop.job)
    reusing: list[savers.Saver] = [*ours, metas, *map(savers.DcpAsyncSave, AsyncCheckpointerType)]
    others: list[savers.Saver] = [savers.TorchSave()]
    if threads == 1:
        reusing.append(savers.CopyThenWrite(loop.job))
        others.append(savers.DcpSave())
    # These untimed saves allocate the memory that is reused. Stoker needs two, one for each slot.
    for saver in [*reusing, *ours]:
        loop.measure(saver, train=False)
    machine.await_idle(machine.stager_pid())
    loop.step_without_save()

    samples = collections.defaultdict(list)
    for saver in report.interleaved([*reusing, *others], rounds):
        samples[saver.name].append(loop.measure(saver, saver.in_background))
    for own in ours:
        own.checkpoints.close()
    metas.manager.close()
    times = {name: Times(*zip(*rows, strict=True)) for name, rows in samples.items()}
    return times, statistics.median(loop.steps_without_save)


def _section(folder: Path, rounds: int, threads: int, has_targets: bool) -> report.Section:
    times, step = machine.in_new_process(_run, folder, rounds, threads)
    loop = "one-thread loop" if has_targets else "all-core loop"
    details = report.table(
        [f"Seconds; {loop} of {step:.2f} s steps", "Blocked", "Training lost", "Durable"],
        [[name, *map(report.spread, columns)] for name, columns in times.items()],
    )
    stock = [name for name in times if name.startswith("`")]
    best = min(stock, key=lambda name: statistics.median(times[name].lost))
    quickest = min(
        (name for name in stock if "async_save" in name or name == savers.TorchCheckpointing.name),
        key=lambda name: statistics.median(times[name].durable),
    )

    def lost(what: str, name: str, limit: float) -> report.Check:
        target = limit if has_targets else None
        return report.at_most(f"{what}, {loop}", times[name].lost, best, times[best].lost, target)

    what, durable = f"Time to durable, {loop}", times[PLAIN].durable
    checks = [
        lost("Training lost", PLAIN, 1 / 2),
        lost("Training lost with overlap", OVERLAP, 1 / 4),
        report.faster(
            what, durable, quickest, times[quickest].durable, 2.5 if has_targets else None
        ),
    ]
    if has_targets:
        floor = savers.CopyThenWrite.name
        checks.append(report.at_most("The same", durable, floor, times[floor].durable, 1.5))
    return report.Section(details, checks)


def one_thread(folder: Path, rounds: int) -> report.Section:
    return _section(folder, rounds, 1, has_targets=True)


def all_core(folder: Path, rounds: int) -> report.Section:
    return _section(folder, rounds, machine.cores(), has_targets=False)
