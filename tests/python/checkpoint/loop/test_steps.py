"""`Checkpointer.steps` on one rank."""

import multiprocessing
import os
import signal
import threading

import pytest
import torch
from support.checkpoint.loops import committed, run_alone
from support.checkpoint.training import new_run, train

import stoker


def counter():
    return {"count": torch.zeros(1)}


def restored(directory):
    state = counter()
    return stoker.Checkpointer(directory).restore(state), state["count"].item()


def test_a_run_that_is_broken_off_resumes_bit_for_bit(tmp_path):
    expected = train(new_run(seed=1), 9)
    state = new_run(seed=1)
    for step in stoker.Checkpointer(tmp_path).steps(state, 9, every=2):
        train(state, 1)
        if step == 6:
            break
    assert committed(tmp_path) == [0, 2, 4]

    state, checkpoints, steps = new_run(seed=2), stoker.Checkpointer(tmp_path), []
    for step in checkpoints.steps(state, 9, every=5):
        steps.append(step)
        train(state, 1)
    assert (steps, checkpoints.restored_from) == ([5, 6, 7, 8], "memory")
    assert state["losses"] == expected
    assert committed(tmp_path) == [0, 2, 4, 5, 8]
    with pytest.raises(stoker.InvalidArgument, match="is closed"):
        checkpoints.save(9, state)


@pytest.mark.parametrize("every", [None, 100])
def test_the_first_the_last_and_those_to_keep_are_saved_even_after_continue(tmp_path, every):
    checkpoints = stoker.Checkpointer(tmp_path, keep=1, keep_every=7, storage_every=50)
    for _ in checkpoints.steps(counter(), 17, every):
        continue
    assert committed(tmp_path) == [0, 7, 14, 16]


@pytest.mark.parametrize("stop", [0, 2, 3])
def test_a_finished_run_is_restored_and_yields_nothing(tmp_path, stop):
    state = counter()
    for _ in stoker.Checkpointer(tmp_path).steps(state, 3, every=10):
        state["count"] += 1
    again = counter()
    assert list(stoker.Checkpointer(tmp_path).steps(again, stop)) == []
    assert (again["count"].item(), committed(tmp_path)) == (3, [0, 2])


def test_a_body_that_raises_is_not_saved_and_the_rest_is_durable(tmp_path):
    state = counter()
    checkpoints = stoker.Checkpointer(tmp_path, storage_every=100)
    with pytest.raises(ZeroDivisionError), checkpoints:
        for step in checkpoints.steps(state, 10, every=1):
            state["count"] += 1
            1 / (3 - step)
    assert committed(tmp_path) == [0, 2]
    assert restored(tmp_path) == (2, 3)


def test_overlapped_saves_hold_their_own_steps(tmp_path):
    def make():
        weight = torch.nn.Parameter(torch.zeros(1 << 18))
        weight.grad = torch.ones_like(weight)
        return {"weight": weight, "optim": torch.optim.SGD([weight], lr=1)}

    state = make()
    for _ in stoker.Checkpointer(tmp_path, overlap=state["optim"]).steps(state, 4, every=1):
        state["optim"].step()
    for step in range(4):
        stoker.Checkpointer(tmp_path).restore(state := make(), step)
        assert state["weight"].unique().tolist() == [-1 - step]


def test_a_named_state_has_its_values_replaced_and_an_unnamed_one_filled(tmp_path):
    first = torch.ones(3)
    state = {"x": first}
    for _ in stoker.Checkpointer(tmp_path).steps(state, 2):
        state["x"] = state["x"] + first

    first = torch.ones(3)
    state = {"x": first}
    stoker.Checkpointer(tmp_path).steps(state, 2)
    assert (state["x"].tolist(), first.tolist()) == ([3] * 3, [1] * 3)

    del state
    stoker.Checkpointer(tmp_path).steps({"x": first}, 2, cast=True)
    assert first.tolist() == [3] * 3


def test_the_options_of_restore_are_passed_on(tmp_path):
    list(stoker.Checkpointer(tmp_path).steps(counter(), 4, every=1))
    assert list(stoker.Checkpointer(tmp_path).steps(counter(), 4, step=1, rewind=True)) == [2, 3]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((counter(), -1), {}, "stop must be an integer from 0"),
        ((counter(), 1e4), {}, "stop must be an integer"),
        ((counter(), 5, 0), {}, "every must be an integer from 1"),
        ((5, counter()), {}, "the state comes first"),
        ((counter(), 5), {"keep": 3}, "options of restore.*'keep'"),
        ((counter(), 5), {"per_rank": "last"}, "per_rank must be"),
    ],
)
def test_bad_arguments_are_refused_by_the_call_itself(tmp_path, arguments, options, message):
    checkpoints = stoker.Checkpointer(tmp_path)
    with pytest.raises(stoker.InvalidArgument, match=message):
        checkpoints.steps(*arguments, **options)
    loop = checkpoints.steps(counter(), 1)
    with pytest.raises(stoker.InvalidArgument, match="one loop"):
        checkpoints.steps(counter(), 1)
    assert list(loop) == [0]


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]


def test_handlers_are_put_back_however_the_loop_ends(tmp_path):
    before = handlers()
    for _ in stoker.Checkpointer(tmp_path / "finished").steps(counter(), 1):
        assert handlers() != before
    assert handlers() == before
    for _ in stoker.Checkpointer(tmp_path / "broken").steps(counter(), 9):
        break
    assert handlers() == before
    with stoker.Checkpointer(tmp_path / "kept") as checkpoints:
        loop = checkpoints.steps(counter(), 9)
        next(loop)
    assert handlers() == before


def test_it_runs_off_the_main_thread_without_handlers(tmp_path):
    seen = []

    def run():
        seen.extend(handlers() for _ in stoker.Checkpointer(tmp_path).steps(counter(), 3, every=9))

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert (seen, committed(tmp_path)) == ([handlers()] * 3, [0, 2])


def signalled(directory, number, handler=None, *, installed_at=None, then_break=False):
    def note(*_):
        (directory / "seen by handler").write_text(str(committed(directory)))
        if handler == "exits":
            raise SystemExit(7)

    if handler and installed_at is None:
        signal.signal(number, note)
    state = counter()
    for step in stoker.Checkpointer(directory, storage_every=100).steps(state, 10, every=4):
        if step == installed_at:
            signal.signal(number, note)
        if step == 5:
            signal.raise_signal(number)
            signal.raise_signal(number)
            if then_break:
                break
        state["count"] += 1
    threading.Event().wait()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_has_the_step_finished_and_made_durable(tmp_path, number):
    assert run_alone(signalled, tmp_path, number) == 128 + number
    assert restored(tmp_path) == (5, 6)


@pytest.mark.parametrize(
    ("handler", "installed_at", "status"),
    [("returns", None, 143), ("exits", None, 7), ("returns", 2, 143)],
)
def test_the_scripts_handler_runs_once_the_step_is_durable(tmp_path, handler, installed_at, status):
    arguments = tmp_path, signal.SIGTERM, handler
    assert run_alone(signalled, *arguments, installed_at=installed_at) == status
    assert (tmp_path / "seen by handler").read_text() == "[0, 5]"


@pytest.mark.parametrize(("handler", "status"), [(None, -signal.SIGTERM), ("exits", 7)])
def test_a_signal_is_not_lost_when_the_body_breaks(tmp_path, handler, status):
    assert run_alone(signalled, tmp_path, signal.SIGTERM, handler, then_break=True) == status
    assert committed(tmp_path) == [0, 4]


def terminate_children(directory):
    for _ in stoker.Checkpointer(directory).steps(counter(), 20):
        child = multiprocessing.get_context("fork").Process(target=threading.Event().wait)
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM


def test_a_forked_child_dies_of_sigterm_as_ever(tmp_path):
    assert run_alone(terminate_children, tmp_path) == 0


def loader():
    data = torch.utils.data.DataLoader(range(99), num_workers=2, multiprocessing_context="fork")
    return iter(data)


def signal_the_group(directory):
    os.setsid()
    state, batches = counter(), loader()
    for step in stoker.Checkpointer(directory).steps(state, 10, every=100):
        if step == 3:
            os.killpg(0, signal.SIGTERM)
        for _ in range(8):  # More than the workers have made ahead.
            next(batches)
        state["count"] += 1


def signal_every_process(directory):
    state, batches = counter(), loader()
    for step in stoker.Checkpointer(directory).steps(state, 10, every=100):
        next(batches)
        if step == 3:
            signal.raise_signal(signal.SIGUSR1)
            for worker in multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGUSR1)
                os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        state["count"] += 1


@pytest.mark.parametrize(
    ("job", "status"), [(signal_the_group, 143), (signal_every_process, 128 + signal.SIGUSR1)]
)
def test_a_signal_that_is_for_the_loaders_workers_too_costs_no_step(tmp_path, job, status):
    assert run_alone(job, tmp_path) == status
    assert restored(tmp_path) == (3, 4)
