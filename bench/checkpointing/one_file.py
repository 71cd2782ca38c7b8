"""Times saving the whole state to one durable `.pt` file, on a process's first call and later."""

import collections
import os
import time
import warnings
from pathlib import Path

import report

import stoker

from . import machine
from .savers import TorchSave
from .workload import Job

OURS, PEER = "`stoker.save`", "`torch.save` and `fsync`"
CALLS = 3


def _save_repeatedly(folder: Path, name: str) -> list[float]:
    warnings.simplefilter("ignore")
    job = Job.trained()
    save, times = stoker.save, []
    for step in range(CALLS):
        target = folder / f"{step}.pt"
        start = time.perf_counter()
        if name == OURS:
            save(job.state_dict(), target)
        else:
            TorchSave().save(job, step, target)()
        times.append(time.perf_counter() - start)
        target.unlink()
        os.sync()
    return times


def durable_file(folder: Path, rounds: int) -> report.Section:
    """The first call is reported apart, because it also starts the stager and makes a slot."""
    times: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for name in report.interleaved([OURS, PEER], rounds):
        first, *later = machine.in_new_process(_save_repeatedly, folder, name)
        machine.stoker("down")
        times[name, "first call"].append(first)
        times[name, "later calls"] += later
    calls = "first call", "later calls"
    rows = [[name, *(report.spread(times[name, call]) for call in calls)] for name in (OURS, PEER)]
    return report.Section(
        report.table(["Seconds until the file is durable", "First call", "Later calls"], rows),
        [
            report.faster(f"{OURS}, {call}", times[OURS, call], PEER, times[PEER, call], 2)
            for call in calls
        ],
    )
