"""Many small tensors, and how time grows with the number of tensors and with their size."""

import collections
import os
import shutil
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import report
import torch

import stoker

from . import machine

SMALL_COUNT, SMALL_FLOATS = 10_000, 1024
LARGE_FLOATS, BASE_BYTES = 4 << 20, 1_490_000_000
# Growth counts as linear while a tensor costs at most this much more in the larger state.
LINEAR_TOLERANCE = 1.5
STAGES = ("blocked", "durable", "restore")


def _state(count: int, floats: int) -> dict[str, torch.Tensor]:
    pattern = torch.randn(floats)
    return {f"layer{index}.weight": pattern + index for index in range(count)}


def _time_small_tensors(folder: Path, rounds: int) -> dict[str, list[float]]:
    warnings.simplefilter("ignore")
    state = _state(SMALL_COUNT, SMALL_FLOATS)
    times = collections.defaultdict(list)
    with stoker.Checkpointer(folder / "steps", keep=1) as checkpoints:
        savers: dict[str, Callable[[int], Any]] = {
            "`Checkpointer.save`": lambda step: checkpoints.save(step, state),
            "`stoker.save`, not waiting": lambda _: stoker.save(
                state, folder / "stoker.pt", wait=False
            ),
            "`torch.save`": lambda _: torch.save(state, folder / "torch.pt"),
        }
        for step, name in enumerate(report.interleaved(list(savers), 1 + rounds)):
            start = time.perf_counter()
            handle = savers[name](step)
            times[name].append(time.perf_counter() - start)
            if handle is not None:
                handle.wait()
            os.sync()
    return times


def small_tensors(folder: Path, rounds: int) -> report.Section:
    times = machine.in_new_process(_time_small_tensors, folder, rounds)
    what, peer = f"{SMALL_COUNT:,} small tensors, blocked", "`torch.save`"
    return report.Section(
        report.table(
            [f"Seconds; {what}", "First save", "Later saves"],
            [[name, f"{first:.3f}", report.spread(rest)] for name, (first, *rest) in times.items()],
        ),
        [report.at_most(what, times["`Checkpointer.save`"][1:], peer, times[peer][1:], 1 / 4)],
    )


def _time_two_sizes(
    folder: Path, rounds: int, counts: tuple[int, int], floats: int
) -> dict[tuple[int, str], list[float]]:
    warnings.simplefilter("ignore")
    whole = _state(max(counts), floats)
    states = {count: dict(list(whole.items())[:count]) for count in counts}
    checkpointers = {count: stoker.Checkpointer(folder / str(count)) for count in counts}
    times = collections.defaultdict(list)
    # The first save into each of the two slots also allocates it, so those are not timed.
    warm_up = 2
    for step, count in enumerate(report.interleaved(counts, warm_up + rounds)):
        state, checkpoints = states[count], checkpointers[count]
        start = time.perf_counter()
        handle = checkpoints.save(step, state)
        blocked = time.perf_counter()
        handle.wait()
        durable = time.perf_counter()
        if step >= warm_up * len(counts):
            checkpoints.restore(state)
            times[count, "restore"].append(time.perf_counter() - durable)
            times[count, "blocked"].append(blocked - start)
            times[count, "durable"].append(durable - start)
        shutil.rmtree(folder / str(count) / f"step-{step}")
        os.sync()
        machine.await_idle(machine.stager_pid())
    for checkpoints in checkpointers.values():
        checkpoints.close()
    return times


def _growth_section(
    folder: Path, rounds: int, counts: tuple[int, int], floats: int, names: list[str]
) -> report.Section:
    times = machine.in_new_process(_time_two_sizes, folder, rounds, counts, floats)
    factor, checks = counts[1] / counts[0], []
    for stage in STAGES:
        less, more = (statistics.median(times[count, stage]) for count in counts)
        checks.append(
            report.Check(
                f"{names[1]}, {stage}",
                f"{more:.3f} s",
                f"{less:.3f} s for {names[0]}",
                f"{more / less:.1f} times as long for {factor:.1f} times as much",
                f"at most {LINEAR_TOLERANCE * factor:.1f}x",
                more / less <= LINEAR_TOLERANCE * factor,
            )
        )
    rows = [
        [name, *(report.spread(times[count, stage]) for stage in STAGES)]
        for name, count in zip(names, counts, strict=True)
    ]
    header = ["Seconds, with no training", "Blocked", "Durable", "Restore from memory"]
    return report.Section(report.table(header, rows), checks)


def more_tensors(folder: Path, rounds: int) -> report.Section:
    counts = SMALL_COUNT, 10 * SMALL_COUNT
    return _growth_section(folder, rounds, counts, SMALL_FLOATS, [f"{n:,} tensors" for n in counts])


def more_bytes(folder: Path, rounds: int) -> report.Section:
    """Compares a 1.49 GB state with the largest whose slots fit beside it in the default budget."""
    budget = machine.sizes("/proc/meminfo")["MemTotal"] // 2
    largest = int(0.98 * budget / 2) - BASE_BYTES
    if largest <= BASE_BYTES:
        raise SystemExit("this machine has too little memory for the section more-bytes")
    counts = round(BASE_BYTES / (4 * LARGE_FLOATS)), largest // (4 * LARGE_FLOATS)
    names = [f"{count * 4 * LARGE_FLOATS / 1e9:.2f} GB" for count in counts]
    return _growth_section(folder, rounds, counts, LARGE_FLOATS, names)
