"""The interval that `Checkpointer.steps` picks, on a clock that only steps and saves advance."""

import itertools
import types

import pytest
from torch.distributed import HashStore

from stoker._checkpoint.loop import interval


class TimedRank:
    """A rank whose saves block for `stall`, and add `slowdown` to each step until written."""

    def __init__(self, patch, step, stall, slowdown=0.0, steps_to_write=4, store=None, ranks=1):
        self.step, self.stall, self.slowdown = step, stall, slowdown
        self.now = self.lost = 0.0
        self.saved = []
        self._patch, self._steps_to_write = patch, steps_to_write
        self._steps = itertools.count()
        self._slow_steps_left = 0
        self._interval = interval.MeasuredInterval(0, store, ranks)

    def run(self, steps):
        """Returns the share of these steps' time that went to saving."""
        self._patch.setattr(interval, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
        began, lost = self.now, self.lost
        for step in itertools.islice(self._steps, steps):
            self.now += self.step
            if self._slow_steps_left:
                self._slow_steps_left -= 1
                self._lose(self.slowdown)
            self._interval.save_if_due(step, self._save)
        return (self.lost - lost) / (self.now - began)

    def _lose(self, seconds):
        self.now += seconds
        self.lost += seconds

    def _save(self, step):
        self.saved.append(step)
        self._lose(self.stall)
        self._slow_steps_left = self._steps_to_write
        return types.SimpleNamespace(_goes_to_storage=True, done=lambda: not self._slow_steps_left)


@pytest.mark.parametrize(
    ("step", "stall", "slowdown"), [(0.01, 0.02, 0), (1, 0.5, 0), (1, 8, 0), (0.5, 0.05, 0.25)]
)
def test_saving_takes_a_fiftieth_of_the_time(monkeypatch, step, stall, slowdown):
    rank = TimedRank(monkeypatch, step, stall, slowdown)
    rank.run(1000)
    assert rank.saved[0] == 0
    assert rank.run(20_000) == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("failures", "seconds_trained", "seconds_apart"),
    [(1000, 100_000, 10), (1000, 0, 4.5), (1, 100_000, 24.5)],
    ids=["often", "always", "seldom"],
)
def test_a_job_that_fails_saves_as_often_as_loses_it_least(
    monkeypatch, failures, seconds_trained, seconds_apart
):
    monkeypatch.setenv("STOKER_ATTEMPT", str(failures + 1))
    monkeypatch.setenv("STOKER_SECONDS_TRAINED", str(seconds_trained))
    rank = TimedRank(monkeypatch, step=0.1, stall=0.5)
    rank.run(2000)
    assert (rank.saved[-1] - rank.saved[-2]) * 0.1 == pytest.approx(seconds_apart, rel=0.05)


def test_one_early_failure_is_forgotten(monkeypatch):
    monkeypatch.setenv("STOKER_ATTEMPT", "2")
    monkeypatch.setenv("STOKER_SECONDS_TRAINED", "5")
    rank = TimedRank(monkeypatch, step=0.1, stall=0.5)
    assert rank.run(500) > 0.05
    rank.run(10_000)
    assert rank.run(20_000) == pytest.approx(0.02, rel=0.1)


def test_every_step_is_saved_if_that_is_cheap_enough(monkeypatch):
    rank = TimedRank(monkeypatch, step=10, stall=0.05, steps_to_write=1)
    rank.run(30)
    assert rank.saved[-25:] == list(range(5, 30))


def test_a_slow_first_save_does_not_put_off_the_others(monkeypatch):
    rank = TimedRank(monkeypatch, step=1, stall=60)
    rank.run(1)
    rank.stall = 0.2
    rank.run(100)
    assert max(after - before for before, after in itertools.pairwise(rank.saved)) <= 10
    assert rank.saved[-1] > 90


@pytest.mark.parametrize("change", [{"step": 5}, {"step": 0.05}, {"stall": 3}, {"stall": 0.05}])
def test_it_follows_a_change_of_pace_or_of_cost(monkeypatch, change):
    rank = TimedRank(monkeypatch, step=0.5, stall=0.5)
    rank.run(1000)
    vars(rank).update(change)
    rank.run(3000)
    assert rank.run(20_000) == pytest.approx(0.02, rel=0.1)


def test_a_slowdown_is_found_though_the_first_steps_were_slow_too(monkeypatch):
    rank = TimedRank(monkeypatch, step=2, stall=0.02, slowdown=0.25)
    rank.run(7)
    rank.step = 0.5
    rank.run(1000)
    assert rank.run(20_000) == pytest.approx(0.02, rel=0.1)


def test_a_write_that_never_ends_does_not_stop_the_saves(monkeypatch):
    rank = TimedRank(monkeypatch, step=1, stall=0.1, steps_to_write=10_000)
    rank.run(1000)
    assert max(after - before for before, after in itertools.pairwise([*rank.saved, 999])) <= 60


def test_ranks_whose_clocks_differ_pick_the_same_steps_and_leave_no_keys(monkeypatch):
    store = HashStore()
    ranks = [TimedRank(monkeypatch, 0.1, stall, store=store, ranks=3) for stall in (0.01, 0.1, 0.3)]
    for first in range(200):  # They take turns at being ahead.
        for rank in ranks[first % 3 :] + ranks[: first % 3]:
            rank.run(7)
    assert ranks[0].saved == ranks[1].saved == ranks[2].saved
    assert 10 < len(ranks[0].saved) < 300
    assert store.num_keys() == 0


def test_saving_goes_on_when_the_store_is_lost(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Broken pipe")

    store = HashStore()
    calls = {name: getattr(store, name) for name in ("compare_set", "add", "delete_key")}
    failing = types.SimpleNamespace(**calls)
    rank = TimedRank(monkeypatch, step=1, stall=0.2, store=failing)
    rank.run(100)
    failing.compare_set = refuse
    with pytest.warns(RuntimeWarning, match="store was lost.*one step in 10 "):
        assert rank.run(1000) == pytest.approx(0.02, rel=0.1)
