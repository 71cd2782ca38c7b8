"""Runs 64 clients with no faults. Exits with 1 unless the daemons' use of resources stays flat."""

import argparse
import json
import sys
import time

from . import enclosure, flatness, processes, report

# A job has two ranks, so there are 16 clients of each kind.
_SEATS = {"train": 8, "look_up": 16, "build": 16, "launch": 16}
# Slow enough to leave two cores unsaturated.
_PAUSES = {"train": 0.3, "look_up": 0.15, "build": 3.0, "launch": 0.3}
_KERNELS_A_SECOND = 0.5
_SAMPLE_SECONDS = 1.0
_ROUND_SECONDS = 15


class Sampler:
    """Also leaves the samples in `samples.jsonl`."""

    def __init__(self, folder):
        self.samples = []
        self._folder = folder
        self._pids = {name: processes.daemon(name)[0] for name in processes.DAEMONS}
        self._due = 0

    def sample_if_due(self):
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _SAMPLE_SECONDS
        try:
            self.samples.append(flatness.sample(self._folder, self._pids))
        except FileNotFoundError:
            enclosure.keep_evidence(self._folder)
            sys.exit("a daemon ended during the soak")
        with open(self._folder / "samples.jsonl", "a") as kept:
            print(json.dumps({" ".join(key): n for key, n in self.samples[-1].items()}), file=kept)


def run(fleet, seconds):
    sampler = Sampler(fleet.folder)
    samples, started = sampler.samples, time.monotonic()

    def is_over():
        enough = time.monotonic() >= started + seconds and len(samples) >= flatness.FEWEST_SAMPLES
        return enough or fleet.judge.violations

    while not is_over():
        fleet.until(is_over, _ROUND_SECONDS, sampler.sample_if_due)
        fleet.await_progress(sampler.sample_if_due)  # Daemons that do nothing are flat too.
        memory = (f"{name} {samples[-1][name, 'memory MiB']:.0f}" for name in processes.DAEMONS)
        report.progress(
            f"{time.monotonic() - started:4.0f} of {seconds:.0f} s: "
            f"{fleet.judge.checked.total()} results; MiB of memory: {', '.join(memory)}"
        )
    fleet.finish()
    return samples


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="how long (default 20)")
    parser.add_argument("--seed", type=int, default=1, help="of the clients' choices (default 1)")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be positive")
    folder = enclosure.enter(__spec__.name)
    from .fleet import Fleet  # Only the process inside needs PyTorch.

    fleet = Fleet(folder, options.seed, _SEATS, _PAUSES, _KERNELS_A_SECOND)
    samples = run(fleet, 60 * options.minutes)
    trends = [] if fleet.judge.violations else flatness.trends(samples)
    ok = not fleet.judge.violations and all(trend["flat"] for trend in trends)
    if not ok:
        enclosure.keep_evidence(folder)
    head = {"minutes": options.minutes, "samples": len(samples)}
    report.show({**head, **report.summary(fleet.judge), "trends": trends, "ok": ok}, options.json)
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
