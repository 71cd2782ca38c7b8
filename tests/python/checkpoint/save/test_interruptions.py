"""Any call may be interrupted, by Ctrl-C or by a signal handler that saves."""

import contextlib
import os
import signal
import sys
import threading

import pytest
import torch
from support.checkpoint.jobs import run_job
from support.checkpoint.page_watching import needs_page_watch
from support.private_stack import eventually

import stoker
from stoker._checkpoint import signals
from stoker._checkpoint.restore.restoration import Restoration
from stoker._checkpoint.save.staging import Staging


def weights(step):
    return {name: torch.full((1 << 16,), float(step)) for name in "ab"}


def stored(directory):
    """Each step's one value, and the step that a restart would take."""
    values = {}
    with stoker.Checkpointer(directory) as checkpoints:
        for path in directory.glob("step-*"):
            step = checkpoints.restore(state := {}, step=int(path.name[5:]))
            (values[step],) = torch.cat(list(state.values())).unique().tolist()
        return values, checkpoints.restore({})


@contextlib.contextmanager
def handling(handler):
    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


@contextlib.contextmanager
def signal_when_blocked(number, function):
    """Sends one signal, once the main thread is waiting somewhere under `function`."""

    def is_blocked():
        frame, names = sys._current_frames()[threading.main_thread().ident], []
        while frame is not None:
            names.append(frame.f_code.co_name)
            frame = frame.f_back
        return function in names and not {"attempt", "join"}.isdisjoint(names)

    sender = threading.Thread(
        target=lambda: eventually(is_blocked) and os.kill(os.getpid(), number)
    )
    sender.start()
    try:
        yield
    finally:
        sender.join()


def signal_before(monkeypatch, owner, name, number):
    """Has the next call of a method begin with a signal."""
    method = getattr(owner, name)

    def signalling(*arguments):
        monkeypatch.setattr(owner, name, method)
        signal.raise_signal(number)
        return method(*arguments)

    monkeypatch.setattr(owner, name, signalling)


def test_a_handler_waits_for_the_copy_and_then_saves(tmp_path, monkeypatch):
    state = weights(1)

    def handler():
        for tensor in state.values():
            tensor.add_(1)
        checkpoints.save(2, state).wait()

    signal_before(monkeypatch, Staging, "_copy_now", signal.SIGUSR1)
    with handling(handler), stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state).wait()
    assert stored(tmp_path) == ({1: 1, 2: 2}, 2)


def test_ctrl_c_during_the_copy_is_raised_once_the_step_is_safe(tmp_path, monkeypatch):
    signal_before(monkeypatch, Staging, "_copy_now", signal.SIGINT)
    with stoker.Checkpointer(tmp_path) as checkpoints, pytest.raises(KeyboardInterrupt):
        checkpoints.save(1, weights(1))
    assert stored(tmp_path) == ({1: 1}, 1)


def fill_both_slots(checkpoints, storage):
    storage.hold(".distcp")
    for step in (1, 2):
        checkpoints.save(step, weights(step))


@pytest.mark.parametrize("then", ["returns", "exits", "closes"])
def test_a_handler_first_completes_the_save_that_waited_for_a_slot(tmp_path, storage, then):
    def handler():
        storage.release()
        checkpoints.save(4, weights(4))
        if then == "exits":
            sys.exit(0)
        if then == "closes":
            checkpoints.close()

    with contextlib.suppress(SystemExit), stoker.Checkpointer(tmp_path) as checkpoints:
        fill_both_slots(checkpoints, storage)
        with handling(handler), signal_when_blocked(signal.SIGUSR1, "_serve"):
            checkpoints.save(3, weights(3)).wait()
    assert stored(tmp_path) == ({1: 1, 2: 2, 3: 3, 4: 4}, 4)


def test_a_handler_may_give_a_waiting_saves_tensors_other_memory(tmp_path, storage):
    state = weights(0)

    def handler():
        for name, tensor in weights(3).items():
            state[name].data = tensor
        storage.release()

    with stoker.Checkpointer(tmp_path) as checkpoints:
        fill_both_slots(checkpoints, storage)
        with handling(handler), signal_when_blocked(signal.SIGUSR1, "_serve"):
            checkpoints.save(3, state)
    assert stored(tmp_path)[0][3] == 3


def test_calls_that_wait_for_stalled_storage_can_be_interrupted_and_repeated(tmp_path, storage):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        storage.hold(".distcp")
        handle = checkpoints.save(1, weights(1))
        checkpoints.save(2, weights(2))
        calls = {
            "_serve": lambda: checkpoints.save(3, weights(3)),
            "wait": handle.wait,
            "close": checkpoints.close,
        }
        for name, call in calls.items():
            with pytest.raises(KeyboardInterrupt), signal_when_blocked(signal.SIGINT, name):
                call()
        storage.release()
        for call in calls.values():
            call()
    assert stored(tmp_path) == ({1: 1, 2: 2, 3: 3}, 3)


def test_a_handlers_save_while_close_waits_is_stored(tmp_path, storage):
    def handler():
        checkpoints.save(2, weights(2))
        storage.release()

    checkpoints = stoker.Checkpointer(tmp_path, storage_every=10)
    storage.hold(".distcp")
    checkpoints.save(1, weights(1))
    with handling(handler), signal_when_blocked(signal.SIGUSR1, "close"):
        checkpoints.close()
    assert (tmp_path / "step-2/stoker.json").exists()


def test_a_handlers_save_at_the_very_end_of_close_is_stored(tmp_path, monkeypatch):
    checkpoints = stoker.Checkpointer(tmp_path, storage_every=10)
    checkpoints.save(1, weights(1))
    signal_before(monkeypatch, Staging, "close", signal.SIGUSR1)
    with handling(lambda: checkpoints.save(2, weights(2))):
        checkpoints.close()
    assert (tmp_path / "step-2/stoker.json").exists()
    with pytest.raises(stoker.InvalidArgument, match="closed"):
        checkpoints.save(3, weights(3))


@needs_page_watch
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_at_the_fence_of_an_overlapped_copy_loses_nothing(tmp_path, monkeypatch, number):
    state = torch.nn.ParameterDict(weights(1))
    optimizer = torch.optim.SGD(state.values(), lr=1.0)
    for parameter in state.values():
        parameter.grad = torch.ones_like(parameter)
    may_copy, finish = threading.Event(), Staging._finish
    monkeypatch.setattr(Staging, "_finish", lambda *given: may_copy.wait(60) and finish(*given))

    def save_again():
        may_copy.set()
        checkpoints.save(2, state)

    with handling(save_again), stoker.Checkpointer(tmp_path, overlap=optimizer) as checkpoints:
        checkpoints.save(1, state)
        try:
            with signal_when_blocked(number, "fence"):
                optimizer.step()
        except KeyboardInterrupt:
            save_again()
    assert stored(tmp_path) == ({1: 1, 2: 1}, 2)


@pytest.fixture
def resuming(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(5, weights(5) | {"epoch": 5})
    with stoker.Checkpointer(tmp_path) as checkpoints:
        yield checkpoints, weights(0) | {"epoch": 0}


def test_a_handler_saves_only_once_the_whole_state_is_restored(resuming, monkeypatch):
    checkpoints, state = resuming
    signal_before(monkeypatch, Restoration, "apply", signal.SIGUSR1)
    with handling(lambda: checkpoints.save(6, state)):
        assert checkpoints.restore(state) == 5
    assert checkpoints.restore(saved := {}) == 6
    assert (saved["a"][0], saved["epoch"]) == (5, 5)


def test_a_handler_cannot_save_what_was_restored_as_an_earlier_step(resuming, monkeypatch):
    checkpoints, state = resuming
    signal_before(monkeypatch, Restoration, "apply", signal.SIGUSR1)
    with handling(lambda: checkpoints.save(1, state)), pytest.raises(stoker.Error, match="step 5"):
        checkpoints.restore(state)
    assert checkpoints.restore({}) == 5


def test_nothing_is_saved_after_half_a_restore_until_it_is_repeated(resuming, monkeypatch):
    checkpoints, state = resuming
    signal_before(monkeypatch, Restoration, "apply", signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        checkpoints.restore(state)
    with pytest.raises(stoker.InvalidArgument, match="call restore again"):
        checkpoints.save(6, state)
    assert (checkpoints.restore(state), state["epoch"]) == (5, 5)
    checkpoints.save(6, state).wait()


class Fussy:
    def __init__(self, trouble):
        self.trouble = trouble

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        if self.trouble == "interrupted":
            signal.raise_signal(signal.SIGINT)
        elif self.trouble:
            raise ValueError("not today")


def restore_with_trouble_on_one_rank(rank, directory):
    outcomes = []
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.save(1, {"fussy": Fussy(None)}).wait()
        for state in ({"fussy": Fussy("raises")}, {"fussy": Fussy("interrupted")}, 7, {}):
            try:
                outcomes.append(checkpoints.restore(state if rank else {"fussy": Fussy(None)}))
            except (stoker.Error, KeyboardInterrupt) as error:
                outcomes.append(type(error).__name__)
    return outcomes


def test_a_restore_that_fails_on_one_rank_raises_on_all_and_can_be_repeated(tmp_path):
    assert run_job(2, restore_with_trouble_on_one_rank, tmp_path) == [
        ["InvalidArgument", "Cancelled", "InvalidArgument", 1],
        ["InvalidArgument", "KeyboardInterrupt", "InvalidArgument", 1],
    ]


def save_under_a_hail_of_signals(_rank, directory):
    steps, saved, busy = iter(range(1, 10_000)), [], []

    def save():
        checkpoints.save(step := next(steps), weights(step))
        saved.append(step)

    def handler(*_):
        if not busy:
            busy.append(True)
            save()
            busy.clear()
            signal.setitimer(signal.ITIMER_REAL, 0.0002 * (1 + len(saved) % 13))

    with stoker.Checkpointer(directory, overwrite=True) as checkpoints:
        save()
        signal.signal(signal.SIGALRM, handler)
        handler()
        while len(saved) < 40:
            save()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return saved


def test_no_save_is_lost_wherever_the_signals_land(tmp_path):
    (saved,) = run_job(1, save_under_a_hail_of_signals, tmp_path)
    assert stored(tmp_path)[0] == {step: step for step in saved}


def test_a_hold_leaves_handlers_and_their_flags_as_they_were():
    def flags():
        action = (signals.ctypes.c_char * 256)()
        signals._sigaction(int(signal.SIGUSR1), None, action)
        return action[:16], action[136:140]

    seen = []
    with handling(lambda: seen.append("handler")):
        signal.siginterrupt(signal.SIGUSR1, False)
        before = signal.getsignal(signal.SIGUSR1), flags()
        with signals.Hold():
            signal.raise_signal(signal.SIGUSR1)
            seen.append("held")
        assert (signal.getsignal(signal.SIGUSR1), flags()) == before
    assert seen == ["held", "handler"]


def test_a_later_ctrl_c_breaks_a_hold(monkeypatch):
    monkeypatch.setattr(signals, "_SECOND_CTRL_C_SECONDS", 3600)
    reached = []
    with pytest.raises(KeyboardInterrupt), signals.Hold():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        reached.append("two at once")
        monkeypatch.setattr(signals, "_SECOND_CTRL_C_SECONDS", 0)
        signal.raise_signal(signal.SIGINT)
        reached.append("a later one")
    assert reached == ["two at once"]
