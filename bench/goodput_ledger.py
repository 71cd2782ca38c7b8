"""Where the time of a job that was killed and restarted went, and how often it should save."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

CAUSES = ["Start-up", "Compiling", "Saving", "Restoring", "Repeated steps"]


@dataclass
class Life:
    """One process of a job. It began when the one before it was killed."""

    began: float
    events: list[dict[str, Any]] = field(default_factory=list)

    def times(self, kind: str) -> list[float]:
        return [event["at"] for event in self.events if event["event"] == kind]

    def starting(self) -> float:
        return self.times("started")[0] - self.began

    def restoring(self) -> float:
        return self.times("restored")[0] - self.times("started")[0]

    def first_step(self) -> float:
        return self.times("step")[0] - self.times("restored")[0]

    def mean_step(self) -> float:
        """Of those after the first, with all that happened between and after them."""
        steps = self.times("step")
        return (self.times("finished")[0] - steps[0]) / (len(steps) - 1)

    def time_until(self, kind: str) -> float:
        """The mean time from the end of a step until an event of its save.

        At "unblocked" the training goes on, and at "safe" the checkpoint would survive a kill.
        """
        ends = {event["step"]: event["at"] for event in self.events if event["event"] == "step"}
        saves = [event for event in self.events if event["event"] == kind]
        return float(statistics.mean(save["at"] - ends[save["step"]] for save in saves))


def wall_time(lives: Sequence[Life]) -> float:
    return lives[-1].times("finished")[0] - lives[0].began


def time_lost(lives: Sequence[Life], ideal: Life) -> dict[str, float]:
    """By cause. Saving also slows steps down, so it is whatever the other causes leave."""
    step, kills = ideal.mean_step(), len(lives) - 1
    lost = dict.fromkeys(CAUSES, 0.0)
    lost["Start-up"] = sum(life.starting() for life in lives) - ideal.starting()
    lost["Compiling"] = sum(life.first_step() for life in lives) - ideal.first_step() - kills * step
    lost["Restoring"] = sum(life.restoring() for life in lives)
    steps = sum(len(life.times("step")) for life in lives)
    lost["Repeated steps"] = (steps - len(ideal.times("step"))) * step
    lost["Saving"] = wall_time(lives) - wall_time([ideal]) - sum(lost.values())
    return lost


@dataclass
class SaveCost:
    """Both are in steps."""

    lost: float
    until_safe: float

    @classmethod
    def measured(cls, trial: Life, step: float) -> "SaveCost":
        """From a run that saved, and the seconds that a step takes in one that does not."""
        slower = (trial.mean_step() - step) * (len(trial.times("step")) - 1)
        # Noise between two runs can hide the slowing, but not the time for which a save blocks.
        lost = max(slower / len(trial.times("safe")), trial.time_until("unblocked"))
        return cls(lost / step, trial.time_until("safe") / step)

    def predicted_loss(self, interval: int, steps: int, kills: Sequence[int]) -> float:
        lag = math.ceil(self.until_safe)
        repeated = sum(kill - max(0, kill - lag) // interval * interval for kill in kills)
        return repeated + (steps - 1) // interval * self.lost

    def interval_in_hindsight(self, steps: int, kills: Sequence[int]) -> int:
        """The best for one who knows when the kills will come."""
        possible = range(math.ceil(self.until_safe), steps)
        return min(possible, key=lambda interval: self.predicted_loss(interval, steps, kills))

    def interval_by_young(self, steps: int, kills: Sequence[int]) -> int:
        """The best for one who knows only how often they come."""
        return max(1, round(math.sqrt(2 * self.lost * steps / len(kills))))
