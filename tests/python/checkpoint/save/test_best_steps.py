"""Metrics on steps, keeping and restoring the best, and following a run from outside."""

import math
import os
import signal
import threading

import numpy as np
import pytest
import torch
from support.checkpoint.exactness import flip_byte_of
from support.checkpoint.jobs import KILLED, run_job

import stoker


def weights(step):
    return torch.arange(100.0) + 1000 * step


def save_run(directory, losses, first=0, **options):
    with stoker.Checkpointer(directory, **options) as checkpoints:
        checkpoints.restore({"w": weights(0)})
        for step, loss in enumerate(losses, first):
            metrics = None if loss is None else {"loss": loss}
            checkpoints.save(step, {"w": weights(step)}, metrics=metrics)


def steps_in(directory):
    return [each.step for each in stoker.list_steps(directory)]


def test_metrics_come_back_as_they_were_given(tmp_path):
    plain = {"é": "a\n\0b", "count": 2**62, "done": True, "low": -math.inf, "whole": 1.0}
    given = plain | {"tensor": torch.tensor([0.5]), "numpy": np.float32(2), "nan": math.nan}
    with stoker.Checkpointer(tmp_path, storage_every=10) as checkpoints:
        checkpoints.save(1, {"w": weights(1)}, metrics=given)
        listings = [stoker.list_steps(tmp_path)]
    listings.append(stoker.list_steps(tmp_path))
    for (found,), status in zip(listings, ["staged", "committed"], strict=True):
        assert (found.step, found.status, found.path) == (1, status, str(tmp_path / "step-1"))
        assert math.isnan(found.metrics.pop("nan"))
        assert found.metrics == plain | {"tensor": 0.5, "numpy": 2.0}
        assert [type(found.metrics[name]) for name in plain] == list(map(type, plain.values()))
    assert stoker.list_steps(tmp_path / "missing") == []


@pytest.mark.parametrize(
    "metrics",
    [
        [1],
        {1: 2},
        {"a": [1]},
        {"a": torch.ones(2)},
        {"a": 2**63},
        {"a": "\udc80"},
        {"a": "x" * 70_000},
    ],
)
def test_what_is_no_metric_is_refused_and_costs_no_later_step(tmp_path, metrics):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(stoker.InvalidArgument, match="metric"):
            checkpoints.save(1, {"w": weights(1)}, metrics=metrics)
        checkpoints.save(1, {"w": weights(1)})
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize(("mode", "kept"), [("min", [1, 5, 7]), ("max", [0, 4, 7])])
def test_the_best_steps_stay_across_a_restart(tmp_path, mode, kept):
    options = {"keep": 1, "keep_best": 2, "metric": "loss", "mode": mode}
    save_run(tmp_path, [9, 1.0, math.nan, None], **options)
    save_run(tmp_path, [8.0, 2, 5, 6], first=4, **options)
    assert steps_in(tmp_path) == kept
    state = {"w": weights(0)}
    assert stoker.Checkpointer(tmp_path).restore(state, step="best") == kept[0]
    assert torch.equal(state["w"], weights(kept[0]))


def test_a_damaged_best_step_gives_way_to_the_next_and_no_longer_counts(tmp_path):
    options = {"keep": 3, "keep_best": 1, "metric": "loss"}
    save_run(tmp_path, [1, 2, 3], **options)
    flip_byte_of(tmp_path / "step-0", weights(0))
    with pytest.warns(RuntimeWarning, match="skipped step 0"):
        assert stoker.Checkpointer(tmp_path).restore({"w": weights(9)}, step="best") == 1
    save_run(tmp_path, [4], first=3, **options | {"keep": 1})
    assert steps_in(tmp_path) == [1, 3]


def test_a_rewind_to_the_best_step_lasts_and_abandons_better_ones_after_it(tmp_path):
    save_run(tmp_path, [3, 2, 1, 4], metric="loss")
    state = {"w": weights(0)}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(state, step="best", rewind=True) == 2
        assert checkpoints.restore(state) == 2
        checkpoints.restore(state, step=1, rewind=True)
        assert checkpoints.restore(state, step="best") == 1


def test_a_best_step_that_cannot_be_told_is_an_error(tmp_path):
    state = {"w": weights(0)}
    with pytest.raises(stoker.NotFound):
        stoker.Checkpointer(tmp_path).restore(state, step="best")
    save_run(tmp_path, [1, 2])
    with pytest.raises(stoker.InvalidArgument, match="give the Checkpointer a metric"):
        stoker.Checkpointer(tmp_path).restore(state, step="best")
    with pytest.raises(stoker.NotFound, match="'accuracy'"):
        stoker.Checkpointer(tmp_path, metric="accuracy").restore(state, step="best")
    with pytest.raises(stoker.InvalidArgument, match="metric must name"):
        stoker.Checkpointer(tmp_path, keep_best=1)
    with pytest.warns(UserWarning, match="ranked by 'los'"):
        save_run(tmp_path, [1], first=2, metric="los")


def report_on_rank_one(rank, directory, every):
    checkpoints = stoker.Checkpointer(directory, storage_every=100, keep=1, keep_best=1, metric="a")
    state = {"w": weights(0)}
    for step in checkpoints.steps(state, 9, every=every):
        if step in (3, 5):
            checkpoints.report(**{"a": step} if rank == 1 else {})
            checkpoints.report(**{"metrics": "kept"} if rank == 1 else {})
    return stoker.Checkpointer(directory).restore(state, step="best")


@pytest.mark.parametrize("every", [None, 100])
def test_a_report_has_its_step_stored_by_every_rank(tmp_path, every):
    assert run_job(2, report_on_rank_one, tmp_path, every) == [3, 3]
    found = {each.step: each.metrics for each in stoker.list_steps(tmp_path)}
    assert found == {3: {"a": 3, "metrics": "kept"}, 8: {}}


def save_and_die(_, directory):
    checkpoints = stoker.Checkpointer(directory, storage_every=100, metric="loss")
    checkpoints.save(1, {"w": weights(1)}, metrics={"loss": 0.5})
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_metrics_of_a_dead_trainers_step_are_written_with_it(tmp_path):
    assert run_job(1, save_and_die, tmp_path, backend=None) == [KILLED]
    assert next(stoker.follow(tmp_path)).metrics == {"loss": 0.5}


def test_follow_gives_each_step_once_as_it_commits(tmp_path):
    steps = stoker.follow(tmp_path / "run")
    job = threading.Thread(target=save_run, args=(tmp_path / "run", [5, 6, 7]))
    job.start()
    assert [next(steps).metrics["loss"] for _ in range(3)] == [5, 6, 7]
    job.join()
    save_run(tmp_path / "run", [8], first=2)
    again = next(steps)
    assert (again.step, again.metrics) == (2, {"loss": 8})
    assert [each.step for each in stoker.follow(tmp_path / "run", timeout=0)] == [0, 1, 2]


def test_the_best_step_is_by_the_saved_mode_unless_one_is_given(tmp_path):
    save_run(tmp_path, [3, 9, 1], metric="loss", mode="max")
    for options, best in [({"metric": "loss"}, 1), ({"metric": "loss", "mode": "min"}, 2)]:
        assert stoker.Checkpointer(tmp_path, **options).restore({"w": weights(0)}, "best") == best


def test_a_step_that_is_saved_again_at_once_keeps_its_metrics(tmp_path):
    with stoker.Checkpointer(tmp_path, keep=1, keep_best=1, metric="loss") as checkpoints:
        for step, metrics in [(1, {"loss": 1}), (1, None), (2, None), (3, {"loss": 9})]:
            checkpoints.save(step, {"w": weights(step)}, metrics)
    assert steps_in(tmp_path) == [1, 3]


def test_a_break_after_a_report_warns_and_the_best_step_is_restored_after_the_loop(tmp_path):
    checkpoints, state = stoker.Checkpointer(tmp_path, metric="loss"), {"w": weights(0)}
    with pytest.warns(RuntimeWarning, match="last report was not saved"):
        for step in checkpoints.steps(state, 9):
            state["w"].copy_(weights(step))
            checkpoints.report(loss=abs(step - 1))
            if step == 3:
                break
    assert checkpoints.restore(state, step="best") == 1
    assert torch.equal(state["w"], weights(1))
