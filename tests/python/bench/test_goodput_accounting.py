"""The goodput benchmark's accounting, on a timeline whose losses are known."""

import runpy

import pytest
from support.private_stack import REPOSITORY

accounting = runpy.run_path(str(REPOSITORY / "bench/goodput_accounting.py"))


def attempt(began, starting, restoring, step_times):
    at = began + starting
    events = [
        {"event": "started", "at": at},
        {"event": "restored", "at": (at := at + restoring)},
    ]
    events += [{"event": "step", "at": (at := at + taken)} for taken in step_times]
    return accounting["Attempt"](began, events)


def test_each_second_lost_is_charged_to_its_cause():
    uninterrupted = attempt(0, 5, 0, [3 + 1, 1, 1, 1, 1])
    killed = attempt(100, 5, 0, [3 + 1, 1, 1.5, 1])
    resumed = attempt(112.5, 6, 2, [30 + 1, 1, 1.25])
    assert accounting["time_lost"]([killed, resumed], uninterrupted) == pytest.approx(
        {"Start-up": 6, "Compiling": 30, "Saving": 0.75, "Restoring": 2, "Repeated steps": 2}
    )


def test_hindsight_saves_just_soon_enough_before_the_kills():
    cost = accounting["SaveCost"](lost=2, until_safe=2.5)
    assert cost.predicted_loss(20, steps=50, kills=[22, 43]) == 22 + 3 + 2 * 2
    assert cost.interval_in_hindsight(steps=50, kills=[23, 43]) == 20


@pytest.mark.parametrize(("plain_step", "lost"), [(1, 1.5), (2, 0.25)])
def test_a_save_costs_what_it_slowed_the_run_and_no_less_than_it_blocked(plain_step, lost):
    times = [
        ("step", 1, 1),
        ("unblocked", 1, 1.5),
        ("safe", 1, 3),
        ("step", 2, 3),
        ("step", 3, 4.5),
    ]
    events = [{"event": kind, "step": step, "at": at} for kind, step, at in times]
    trial = accounting["Attempt"](0, events)
    cost = accounting["SaveCost"].measured(trial, plain_step)
    assert (cost.lost, cost.until_safe) == (lost, 2 / plain_step)
