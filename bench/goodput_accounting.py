"""Works out where a killed and restarted job's time went, and how often it should save."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

CAUSES = ["Start-up", "Compiling", "Saving", "Restoring", "Repeated steps"]


@dataclass
class Attempt:
    """One process of a job, with the events that it printed. It began when the last was killed."""

    began: float
    events: list[dict[str, Any]] = field(default_factory=list)

    def times(self, kind: str) -> list[float]:
        return [event["at"] for event in self.events if event["event"] == kind]

    def startup_seconds(self) -> float:
        return self.times("started")[0] - self.began

    def restore_seconds(self) -> float:
        return self.times("restored")[0] - self.times("started")[0]

    def first_step_seconds(self) -> float:
        return self.times("step")[0] - self.times("restored")[0]

    def mean_step_seconds(self) -> float:
        """The mean over the steps after the first, including the saves between them."""
        steps = self.times("step")
        return (steps[-1] - steps[0]) / (len(steps) - 1)

    def time_until(self, kind: str) -> float:
        """The mean time from the end of a step until an event of its save.

        At "unblocked" the training goes on, and at "safe" the checkpoint would survive a kill.
        """
        ends = {event["step"]: event["at"] for event in self.events if event["event"] == "step"}
        saves = [event for event in self.events if event["event"] == kind]
        return float(statistics.mean(save["at"] - ends[save["step"]] for save in saves))


def wall_time(attempts: Sequence[Attempt]) -> float:
    """The time until the last step has finished. A save after that is counted for nobody."""
    return attempts[-1].times("step")[-1] - attempts[0].began


def time_lost(attempts: Sequence[Attempt], uninterrupted: Attempt) -> dict[str, float]:
    """Returns the seconds lost to each cause, compared with the uninterrupted run.

    Saving also slows the steps that run beside it, so its share is what the other causes leave.
    """
    step, kills = uninterrupted.mean_step_seconds(), len(attempts) - 1
    lost = dict.fromkeys(CAUSES, 0.0)
    lost["Start-up"] = (
        sum(attempt.startup_seconds() for attempt in attempts) - uninterrupted.startup_seconds()
    )
    lost["Compiling"] = (
        sum(attempt.first_step_seconds() for attempt in attempts)
        - uninterrupted.first_step_seconds()
        - kills * step
    )
    lost["Restoring"] = sum(attempt.restore_seconds() for attempt in attempts)
    steps = sum(len(attempt.times("step")) for attempt in attempts)
    lost["Repeated steps"] = (steps - len(uninterrupted.times("step"))) * step
    lost["Saving"] = wall_time(attempts) - wall_time([uninterrupted]) - sum(lost.values())
    return lost


@dataclass
class SaveCost:
    """The training that a save loses, and the time until it would survive a kill, in steps."""

    lost: float
    until_safe: float

    @classmethod
    def measured(cls, trial: Attempt, step: float) -> "SaveCost":
        """Compares a run that saved with `step`, the seconds of a step in a run that did not."""
        slower = (trial.mean_step_seconds() - step) * (len(trial.times("step")) - 1)
        # Noise between two runs can hide the slowing, but not the time for which a save blocks.
        lost = max(slower / len(trial.times("safe")), trial.time_until("unblocked"))
        return cls(lost / step, trial.time_until("safe") / step)

    def predicted_loss(self, interval: int, steps: int, kills: Sequence[int]) -> float:
        """Returns the steps lost to saving and to repeating work, at this interval."""
        lag = math.ceil(self.until_safe)
        repeated = sum(kill - max(0, kill - lag) // interval * interval for kill in kills)
        return repeated + (steps - 1) // interval * self.lost

    def interval_in_hindsight(self, steps: int, kills: Sequence[int]) -> int:
        """Returns the best interval for someone who knows exactly when the kills will come."""
        possible = range(math.ceil(self.until_safe), steps)
        return min(possible, key=lambda interval: self.predicted_loss(interval, steps, kills))
