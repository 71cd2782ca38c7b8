"""What a run measures on, and how it prints what it finds."""

import time
from dataclasses import dataclass
from pathlib import Path

from report import Check


@dataclass(frozen=True)
class Setting:
    device: str
    #: The size of the model's and the optimizer's state together. Zero means a rehearsal.
    gigabytes: float
    #: Where the parts of one run leave figures for each other.
    notes: Path
    #: By `time.monotonic`. A part that could take more samples stops in time for this.
    deadline: float

    @property
    def is_rehearsal(self) -> bool:
        return self.gigabytes == 0

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def job_options(self) -> list[str]:
        return [f"--device={self.device}", f"--gigabytes={self.gigabytes}"]

    def report(self, check: Check) -> None:
        """Prints a figure. A rehearsal's would mislead, so only its name is printed."""
        if self.is_rehearsal:
            print(f"rehearsed: {check.what}", flush=True)
            return
        verdict = {True: "met", False: "missed", None: "measured"}[check.holds]
        parts = [check.figure, check.peer, check.ratio, check.target and f"target: {check.target}"]
        print(f"{verdict}: {check.what}: {'; '.join(filter(None, parts))}", flush=True)


def verify(what: str, holds: bool) -> None:
    """Prints a check of correctness, which counts in a rehearsal too."""
    print(f"{'passed' if holds else 'failed'}: {what}", flush=True)
