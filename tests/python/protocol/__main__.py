"""Tests the checkpoint protocol against its model. Exits with 1 if a property was broken."""

import argparse
import collections
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

from .cluster import Cluster
from .search import describe, search

_PROGRESS_SECONDS = 30


def _one_copy(seed, operations, shrinks):
    shown = time.monotonic()

    def show_progress():
        nonlocal shown
        if time.monotonic() - shown > _PROGRESS_SECONDS:
            shown = time.monotonic()
            done = cluster.operations.total()
            print(f"seed {seed}: {done} of {operations} operations", file=sys.stderr, flush=True)

    try:
        with Cluster() as cluster:
            search(cluster, seed, operations, shrinks, show_progress)
        return cluster.operations, cluster.situations
    except Exception:
        print(
            f"With --seed {seed} --operations {operations}:\n{traceback.format_exc()}", flush=True
        )
        return None


def main():
    parser = argparse.ArgumentParser("scripts/protocol-test", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="of the first copy (default 1)")
    parser.add_argument("--operations", type=int, default=10_000, help="in all (default 10000)")
    parser.add_argument("--copies", type=int, default=1, help="side by side (default 1)")
    parser.add_argument("--shrink", action="store_true", help="look for a shorter failure")
    options = parser.parse_args()
    if options.operations < 1 or options.copies < 1:
        parser.error("--operations and --copies must be positive")
    share = -(-options.operations // options.copies)
    started = time.monotonic()
    with ProcessPoolExecutor(options.copies, multiprocessing.get_context("fork")) as pool:
        seeds = range(options.seed, options.seed + options.copies)
        copies = [pool.submit(_one_copy, seed, share, options.shrink) for seed in seeds]
    passed = [counts for copy in copies if (counts := copy.result())]
    print(describe(*(sum((each[n] for each in passed), collections.Counter()) for n in (0, 1))))
    print(f"{len(passed)} of {len(copies)} copies passed, in {time.monotonic() - started:.0f} s")
    return 0 if len(passed) == len(copies) else 1


if __name__ == "__main__":
    sys.exit(main())
