"""A seeded campaign of faults against real processes. Exits with 1 if a promise was broken."""

import argparse
import itertools
import sys
import time
from random import Random

from . import enclosure, report
from .faults import Faults
from .judge import BOUND

_SEATS = {"train": 1, "look_up": 2, "build": 2, "launch": 2}
_PAUSES = {"train": 0.01, "look_up": 0.015, "build": 0.1, "launch": 0.015}
_KERNELS_A_SECOND = 4
_ROUND = 12
_LONGEST_GAP = 0.25


def run(fleet, seed, total):
    """Rounds of faults that overlap, each followed by a calm in which everything must recover."""
    faults, schedule = Faults(fleet), Random(seed)
    kinds = itertools.chain.from_iterable(faults.deck(schedule) for _ in itertools.count())
    started = shown = time.monotonic()

    def calm():
        fleet.until(lambda: not faults.lasting(), BOUND, faults.heal)
        if not fleet.stalled:
            fleet.await_progress()

    def strike(kind, random, timeout):
        return fleet.until(lambda: faults.strike(kind, random), timeout, faults.heal)

    calm()
    for number, kind in enumerate(kinds, 1):
        if faults.count >= total or fleet.stalled:
            break
        random = Random(f"{seed} {number}")
        if not strike(kind, random, 0.5):
            calm()
            if not fleet.stalled and not strike(kind, random, BOUND):
                fleet.stall(f"target to {kind}")
        fleet.until(lambda: False, schedule.random() ** 2 * _LONGEST_GAP, faults.heal)
        if number % _ROUND == 0:
            calm()
        if time.monotonic() - shown > 5:
            shown = time.monotonic()
            checked = fleet.judge.checked.total()
            report.progress(
                f"{shown - started:4.0f} s: {faults.count} of {total} faults, {checked} results, "
                f"{len(fleet.judge.violations)} violations"
            )
    calm()
    fleet.finish()
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser("scripts/crash-test", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the order of faults (default 1)")
    parser.add_argument("--faults", type=int, default=2000, help="at least so many (default 2000)")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be positive")
    folder = enclosure.enter(__spec__.name)
    from .fleet import Fleet  # Only the process inside needs PyTorch.

    fleet = Fleet(folder, options.seed, _SEATS, _PAUSES, _KERNELS_A_SECOND)
    seconds = run(fleet, options.seed, options.faults)
    ok = not fleet.judge.violations
    if not ok:
        enclosure.keep_evidence(folder)
    head = {"seed": options.seed, "seconds": round(seconds), "total": fleet.judge.faults.total()}
    report.show({**head, **report.summary(fleet.judge), "ok": ok}, options.json)
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
