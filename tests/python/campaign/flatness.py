"""Samples what the daemons hold, and says whether it stayed flat.

The first quarter of the samples is the warm-up. A series is flat if the median of the last third of
the rest is above the median of the first third by no more than a twentieth, or than its allowance.
Medians leave out the bursts of clients that come and go, and of compaction.
"""

import os
import shutil
import statistics

from . import processes

_MIB = 1 << 20
_SHARE = 0.05
_ALLOWANCES = {"memory MiB": 2, "descriptors": 8, "threads": 2, "disk MiB": 2}
FEWEST_SAMPLES = 12


def sample(folder, pids):
    """By `(owner, measure)`."""
    found = {}
    for name in processes.DAEMONS:
        with open(f"/proc/{pids[name]}/statm") as statm:
            pages = int(statm.read().split()[1])
        found[name, "memory MiB"] = pages * os.sysconf("SC_PAGE_SIZE") / _MIB
        found[name, "descriptors"] = len(os.listdir(f"/proc/{pids[name]}/fd"))
        found[name, "threads"] = len(os.listdir(f"/proc/{pids[name]}/task"))
    # A volume's use includes files that are deleted but still open.
    for volume in ("cache", "checkpoints", "home"):
        found[volume, "disk MiB"] = shutil.disk_usage(folder / volume).used / _MIB
    return found


def trends(samples):
    assert len(samples) >= FEWEST_SAMPLES, "too few samples to show a trend"
    warm = samples[len(samples) // 4 :]
    third = len(warm) // 3
    found = []
    for series in samples[0]:
        early = statistics.median(sample[series] for sample in warm[:third])
        late = statistics.median(sample[series] for sample in warm[-third:])
        limit = early + max(_SHARE * early, _ALLOWANCES[series[1]])
        figures = {"early": round(early, 1), "late": round(late, 1), "limit": round(limit, 1)}
        found.append({"series": " ".join(series), **figures, "flat": late <= limit})
    return found
