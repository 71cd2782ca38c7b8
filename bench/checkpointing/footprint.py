"""The memory that the trainer and the stager take for saving, not counting the slots.

The slots are the only shared memory on either side, so that is what is subtracted.
"""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import report

import stoker

from . import machine
from .workload import Job

SAVES, SAVES_AT_EACH_END, STORAGE_EVERY = 100, 10, 4
LIMIT_MIB, FLAT_MIB = 100, 2


class Reading(NamedTuple):
    """A process's resident memory and its peak so far, in MiB."""

    now: float
    peak: float


def _read(pid: int, baseline: float = 0.0) -> Reading:
    sizes = machine.sizes(f"/proc/{pid}/status")
    now, peak = (
        (sizes[name] - sizes["RssShmem"]) / 2**20 - baseline for name in ("VmRSS", "VmHWM")
    )
    return Reading(now, peak)


def _run(folder: Path) -> dict[str, list[Reading]]:
    warnings.simplefilter("ignore")
    job = Job()
    job.allocate_optimizer_state()
    # This resets the kernel's record of the peak, which building the model has raised.
    Path("/proc/self/clear_refs").write_text("5")
    before = _read(os.getpid()).now
    readings: dict[str, list[Reading]] = {"trainer": [], "stager": []}
    stager = 0
    with stoker.Checkpointer(folder, keep=1, storage_every=STORAGE_EVERY) as checkpoints:
        for step in range(SAVES):
            checkpoints.save(step, job.state | {"step": step})
            stager = stager or machine.stager_pid()
            readings["trainer"].append(_read(os.getpid(), baseline=before))
            readings["stager"].append(_read(stager))
    return readings


def over_many_saves(folder: Path, _rounds: int) -> report.Section:
    rows, checks = [], []
    for side, readings in machine.in_new_process(_run, folder).items():
        peak = max(reading.peak for reading in readings)
        # Each end is the highest of several readings, since a reading may fall during a write.
        early = max(reading.now for reading in readings[:SAVES_AT_EACH_END])
        late = max(reading.now for reading in readings[-SAVES_AT_EACH_END:])
        rows.append([side, f"{early:.1f}", f"{late:.1f}", f"{peak:.1f}"])
        checks.append(
            report.Check(
                f"Memory beyond the slots, {side}",
                f"{peak:.0f} MiB at peak",
                "",
                f"{late - early:+.1f} MiB over {SAVES} saves",
                f"under {LIMIT_MIB} MiB; grows under {FLAT_MIB}",
                peak < LIMIT_MIB and late - early < FLAT_MIB,
            )
        )
    ends = [f"{end} {SAVES_AT_EACH_END} saves" for end in ("First", "Last")]
    return report.Section(report.table(["MiB beyond the slots", *ends, "Peak"], rows), checks)
