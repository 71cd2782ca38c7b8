"""Measures whether a save or a restore takes longer in a directory that keeps many steps."""

import collections
import os
import shutil
import time
import warnings
from pathlib import Path

import report
import torch

import stoker

from . import machine

FEW, MANY = 50, 5000
TENSORS, FLOATS = 64, 1 << 20
SAMPLES_PER_ROUND, WARM_UP = 3, 2


def _time(folder: Path, rounds: int) -> dict[tuple[int, str], list[float]]:
    warnings.simplefilter("ignore")
    runs = {count: folder / str(count) for count in (FEW, MANY)}
    # The old steps are small, since only their number matters.
    for count, run in runs.items():
        with stoker.Checkpointer(run) as checkpoints:
            for step in range(count):
                checkpoints.save(2 * step, {"step": step})
    os.sync()
    state = {f"layer{number}": torch.rand(FLOATS) for number in range(TENSORS)}
    # The old steps are even, and stay. Each new one is odd, and has the one before it pruned.
    jobs = {count: stoker.Checkpointer(run, keep=1, keep_every=2) for count, run in runs.items()}
    times = collections.defaultdict(list)
    turns = report.interleaved(list(jobs), WARM_UP + SAMPLES_PER_ROUND * rounds)
    for turn, count in enumerate(turns):
        for tensor in state.values():
            tensor.add_(1)
        start = time.perf_counter()
        jobs[count].save(2 * (MANY + turn) + 1, state).wait()
        durable = time.perf_counter()
        machine.await_idle(machine.stager_pid())
        began = time.perf_counter()
        jobs[count].restore(state)
        if turn >= WARM_UP * len(jobs):
            times[count, "restore from memory"].append(time.perf_counter() - began)
            times[count, "save until durable"].append(durable - start)
    for count, checkpoints in jobs.items():
        checkpoints.close()
        shutil.rmtree(runs[count])
    return times


def kept_steps(folder: Path, rounds: int) -> report.Section:
    """The state is 256 MiB."""
    times = machine.in_new_process(_time, folder, rounds)
    stages = "save until durable", "restore from memory"
    rows = [[f"{n:,}", *(report.spread(times[n, stage]) for stage in stages)] for n in (FEW, MANY)]
    return report.Section(
        report.table(["Seconds, by the steps kept", *map(str.capitalize, stages)], rows),
        [
            report.at_most(
                f"{MANY:,} kept steps, {stage}",
                times[MANY, stage],
                f"{FEW} steps",
                times[FEW, stage],
                1.2,
            )
            for stage in stages
        ],
    )
