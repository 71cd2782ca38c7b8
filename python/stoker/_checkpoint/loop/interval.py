"""Decides after which steps the loop saves, alike on every rank."""

import collections
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

from stoker._checkpoint.save.handle import SaveHandle

_SHARE_OF_TIME = 0.02
# A job that keeps failing saves more often, but never spends more than this on it.
_LARGEST_SHARE_OF_TIME = 0.1
_SAVES_REMEMBERED = 6
# The first save may have started the stager or waited for its slot, so the second comes within this
# time, to show what a save really costs.
_SECOND_SAVE_SECONDS = 5.0
# A save is put off for up to this long, to time a step that no write slows.
_QUIET_STEP_SECONDS = 60.0
# Decisions are this far apart for each rank of the job, so that the store is never kept busy.
_DECISION_SECONDS_PER_RANK = 0.005
# They are otherwise at most this many steps apart, since steps may become far slower.
_MOST_STEPS_UNDECIDED = 100
_SHORTEST_STEP_SECONDS = 0.001

_Save = Callable[[int], SaveHandle]


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class FixedInterval:
    """Saves the multiples of `every`, and those of `keep_every` unless that is 0."""

    def __init__(self, every: int, keep_every: int) -> None:
        self._every = every
        self._keep_every = keep_every

    def save_if_due(self, step: int, save: _Save, is_reported: bool = False) -> SaveHandle | None:
        is_due = _is_multiple(step, self._every) or _is_multiple(step, self._keep_every)
        return save(step) if is_due or is_reported else None


class SaveCost:
    """Estimates the seconds that a save takes from training.

    That is its *stall*, for which `save` blocks, and its *slowdown*: how much longer the steps
    take while it is being written than the *quiet* steps after them do.
    """

    def __init__(self) -> None:
        self.saves = 0
        self._stalls: collections.deque[float] = collections.deque(maxlen=_SAVES_REMEMBERED)
        self._slowdowns: collections.deque[float] = collections.deque(maxlen=_SAVES_REMEMBERED - 1)
        self._is_written: Callable[[], bool] | None = None
        # The steps since the last save.
        self._busy_steps = self._quiet_steps = 0
        self._busy_seconds = self._quiet_seconds = 0.0
        self._earlier_quiet_step: float | None = None
        self._saves_during_writes = 0  # In a row.

    def note_save(self, stall: float, is_written: Callable[[], bool]) -> None:
        self._saves_during_writes = self._saves_during_writes + 1 if self._is_written else 0
        self._slowdowns.extend(self._latest_slowdown())
        self._earlier_quiet_step = self._quiet_step()
        self._stalls.append(stall)
        self.saves += 1
        self._is_written = is_written
        self._busy_steps = self._quiet_steps = 0
        self._busy_seconds = self._quiet_seconds = 0.0

    def note_step(self, seconds: float) -> None:
        if self._is_written is None:
            self._quiet_steps += 1
            self._quiet_seconds += seconds
            return
        self._busy_steps += 1
        self._busy_seconds += seconds
        # To ask takes a round trip to the stager, so it is done after 1, 2, 4 and so on steps.
        if self._busy_steps.bit_count() == 1 and self._is_written():
            self._is_written = None

    @property
    def steps_since_save(self) -> int:
        return self._busy_steps + self._quiet_steps

    @property
    def seconds_since_save(self) -> float:
        return self._busy_seconds + self._quiet_seconds

    @property
    def needs_quiet_step(self) -> bool:
        """Without a recent one, saves that follow each other closely would seem to slow nothing."""
        is_stale = self._saves_during_writes >= _SAVES_REMEMBERED
        return self._quiet_steps == 0 and (self._earlier_quiet_step is None or is_stale)

    def seconds(self) -> float:
        """The longest stall is left out, as the first or an accident.

        Steps vary for many reasons, so a slowdown counts only if most saves were followed by it.
        """
        stall = statistics.fmean(sorted(self._stalls)[:-1] or self._stalls)
        slowdowns = sorted([*self._slowdowns, *self._latest_slowdown()])
        return stall + (max(0.0, slowdowns[(len(slowdowns) - 1) // 3]) if slowdowns[1:] else 0.0)

    def _quiet_step(self) -> float | None:
        if self._quiet_steps == 0:
            return self._earlier_quiet_step
        return self._quiet_seconds / self._quiet_steps

    def _latest_slowdown(self) -> list[float]:
        # The steps after the first save may still be compiling.
        if self.saves < 2 or (quiet_step := self._quiet_step()) is None:
            return []
        return [self._busy_seconds - self._busy_steps * quiet_step]


class MeasuredInterval:
    """Saves after the first step, and then as often as costs 2% of the time.

    A job that `stoker run` has had to restart saves more often, if that would lose it less.

    Clocks differ, so ranks *decide* at certain steps: whether to save there, and at which step to
    decide next. The first rank to get there posts its decision in the store, and the others follow
    it. No rank waits for another, and the steps in between cost no request.
    """

    def __init__(self, keep_every: int, store: Any, ranks: int) -> None:
        self._keep_every = keep_every
        self._store = store
        self._ranks = ranks
        self._cost = SaveCost()
        self._step_began = 0.0
        self._next_decision = 0
        self._last_interval = 1
        self._has_lost_store = False
        self._failures = int(os.environ.get("STOKER_ATTEMPT", "1")) - 1
        self._seconds_trained = float(os.environ.get("STOKER_SECONDS_TRAINED", "0"))

    def save_if_due(self, step: int, save: _Save, is_reported: bool = False) -> SaveHandle | None:
        cost, now = self._cost, time.perf_counter()
        if cost.saves:  # The first step is not timed, since it compiles.
            cost.note_step(now - self._step_began)
            self._seconds_trained += now - self._step_began
        self._step_began = now
        is_due = is_reported or not cost.saves or _is_multiple(step, self._keep_every)
        if not is_due and step >= self._next_decision:
            is_due = self._decide(step)
        if not is_due:
            return None
        handle = save(step)
        self._step_began = time.perf_counter()
        self._last_interval = max(1, cost.steps_since_save)
        # A step that stays in memory slows only the next, which may wait for an overlapped copy.
        is_written = handle.done if handle._goes_to_storage else lambda: True
        cost.note_save(self._step_began - now, is_written)
        return handle

    def _decide(self, step: int) -> bool:
        if not self._has_lost_store:
            try:
                is_due, steps = self._agree(step, *self._propose())
            except RuntimeError as error:
                self._has_lost_store = True
                self._last_interval = max(self._last_interval, self._cost.steps_since_save)
                warnings.warn(
                    f"the job's store was lost, so from now on one step in {self._last_interval} "
                    f"is saved, and none on a signal: {error}",
                    RuntimeWarning,
                    stacklevel=5,
                )
            else:
                self._next_decision = step + steps
                return is_due
        return self._cost.steps_since_save >= self._last_interval

    def _seconds_between_saves(self) -> float:
        cost = self._cost.seconds()
        usual = cost * (1 / _SHARE_OF_TIME - 1)
        if self._failures == 0:
            return usual
        # This is Young's interval, at which saving and repeated steps together cost the least.
        best = math.sqrt(2 * cost * self._seconds_trained / self._failures)
        return min(usual, max(best, cost * (1 / _LARGEST_SHARE_OF_TIME - 1)))

    def _propose(self) -> tuple[bool, int]:
        """Whether to save now, and after how many steps to decide again."""
        cost = self._cost
        interval = self._seconds_between_saves()
        if cost.saves == 1:
            interval = min(interval, _SECOND_SAVE_SECONDS)
        step_seconds = max(cost.seconds_since_save / cost.steps_since_save, 1e-9)
        is_due = cost.seconds_since_save + step_seconds / 2 >= interval
        if cost.needs_quiet_step and cost.seconds_since_save < _QUIET_STEP_SECONDS:
            is_due = False
        seconds = interval if is_due else interval - cost.seconds_since_save
        # A long wait is halved, so that a change of pace or of cost is seen in time.
        steps = min((seconds if seconds < 1 else seconds / 2) / step_seconds, _MOST_STEPS_UNDECIDED)
        if self._store is not None:
            apart = self._ranks * _DECISION_SECONDS_PER_RANK
            steps = max(steps, apart / max(step_seconds, _SHORTEST_STEP_SECONDS))
        return is_due, max(1, round(steps))

    def _agree(self, step: int, is_due: bool, steps: int) -> tuple[bool, int]:
        if self._store is None:
            return is_due, steps
        decision, readers = f"decision/{step}", f"readers/{step}"
        posted = self._store.compare_set(decision, "", f"{is_due:d} {steps}").split()
        if self._store.add(readers, 1) == self._ranks:
            self._store.delete_key(decision)
            self._store.delete_key(readers)
        return bool(int(posted[0])), int(posted[1])
