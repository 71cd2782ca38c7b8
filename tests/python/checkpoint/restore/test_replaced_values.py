"""A restore does to a plain value what the run did: it fills it, or puts another in its place."""

import argparse
import collections
import copy
import dataclasses
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from support.checkpoint.exactness import assert_same, round_trip
from support.checkpoint.jobs import run_job
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import stoker

STEPS = 4


class Run:
    """One start of a script. It stops after `steps`, and a later one goes on from there."""

    def __init__(self, checkpoints, steps, always_restores):
        self.checkpoints, self.steps = checkpoints, steps
        self.save = checkpoints.save
        self.restore = checkpoints.restore if always_restores else lambda _: None

    def after(self, last):
        return range(0 if last is None else last + 1, self.steps)


def resumes(directory, script, stops=(1, 2, 3), first_restores=True):
    """Checks that what `script` returns is the same when it is restarted at each of `stops`."""

    def start(name, steps, restores):
        torch.manual_seed(0)
        with stoker.Checkpointer(directory / name) as checkpoints:
            return script(Run(checkpoints, steps, restores))

    unbroken = start("unbroken", STEPS, True)
    for stop in stops:
        start("broken", stop, first_restores or stop != stops[0])
    assert_same(start("broken", STEPS, True), unbroken)


def view_of_the_data(run):
    data = torch.arange(12.0)
    state = {"previous": data[:2], "total": 0.0}
    for step in run.after(run.restore(state)):
        state["total"] += (state["previous"].sum() + data.sum()).item()
        state["previous"] = data[2 * step + 2 : 2 * step + 4]
        run.save(step, state)
    return data, state


def view_of_an_array(run):
    data = np.arange(12.0)
    state = {"previous": data[:2]}
    for step in run.after(run.restore(state)):
        state["previous"] = data[step + 1 : step + 3] * 2
        run.save(step, state)
    return data, state


def window_of_rows(run):
    rows = [torch.full((2,), float(number)) for number in range(8)]
    state = {"window": collections.deque(rows[:2], maxlen=2)}
    for step in run.after(run.restore(state)):
        state["window"].append(rows[step + 2])
        run.save(step, state)
    return rows, state


def shared_defaults(run):
    defaults = {"rate": 1.0, "layers": [1, 2], "mask": torch.ones(2), "more": {"depth": 1}}
    state = {"options": defaults, "plain": defaults["more"]}
    for step in run.after(run.restore(state)):
        state["options"] = {"rate": step / 2, "layers": [step], "mask": torch.rand(2) * 0 + step}
        state["plain"] = {"depth": step + 2}
        run.save(step, state)
    return defaults, state


@dataclasses.dataclass(slots=True)
class Point:
    position: object


def starting_point(run):
    x0, y0, z0 = np.ones(3), torch.ones(3), torch.ones(3)
    state = {"x": x0, "nested": argparse.Namespace(y=[y0], x=[x0]), "slots": Point(z0)}
    for step in run.after(run.restore(state)):
        state["x"] = state["x"] * 2 + x0
        state["nested"].y[0] = state["nested"].y[0] * 2 + y0
        state["nested"].x[0] = state["nested"].x[0] * 3 + x0
        state["slots"].position = state["slots"].position * 2 + z0
        run.save(step, state)
    return x0, y0, z0, state["x"], vars(state["nested"]), state["slots"]


def starting_point_in_a_variable(run):
    x0 = torch.ones(3)
    state = {"x": x0}
    last = run.restore(state)
    x = state["x"]
    for step in run.after(last):
        x = x * 2 + x0
        run.save(step, {"x": x})
    return x0, x


def grow(model):
    with torch.no_grad():
        for param in model.parameters():
            param.add_(1)


def best_starts_as_another_model(run):
    model, reference = nn.Linear(2, 2), nn.Linear(2, 2)
    state = {"model": model, "best": reference.state_dict()}
    for step in run.after(run.restore(state)):
        grow(model)
        if step < 2:
            state["best"] = copy.deepcopy(model.state_dict())
        run.save(step, state)
    return reference.state_dict(), model.state_dict(), state["best"]


def best_starts_as_the_model(run):
    model = nn.Linear(2, 2)
    state = {"best": model.state_dict(), "model": model}
    for step in run.after(run.restore(state)):
        grow(model)
        if step < 2:
            state["best"] = copy.deepcopy(model.state_dict())
        run.save(step, state)
    return model.state_dict(), state["best"]


def copy_that_is_still_equal(run):
    x0, names = torch.ones(2), ["a"]
    state = {"x": x0, "names": names}
    for step in run.after(run.restore(state)):
        if step == 0:
            state["x"], state["names"] = x0.clone(), list(names)
        else:
            state["x"].add_(x0)
            state["names"].append(step)
        run.save(step, state)
    return x0, names, state


def counters_and_histories(run):
    state = {"sum": torch.tensor(0), "history": torch.zeros(1, 2), "means": {"a": torch.zeros(1)}}
    for step in run.after(run.restore(state)):
        state["sum"] = state["sum"] + 0.25
        state["history"] = torch.cat([state["history"], torch.full((1, 2), step)])
        state["means"][f"step {step}"] = torch.full((1,), step)
        run.save(step, state)
    return state


def keys_that_come_and_go(run):
    state = {"recent": {-1: torch.zeros(1)}, "warming up": True}
    for step in run.after(run.restore(state)):
        state["recent"][step] = state["recent"].pop(step - 1) + 1
        state.pop("warming up", None)
        state["last"] = step
        run.save(step, state)
    return state


def modules_that_come_later(run):
    model = nn.Linear(2, 2)
    state = {"model": model, "pool": [nn.Linear(2, 2)], "old": [], "ema": None, "best": model}
    for step in run.after(run.restore(state)):
        grow(model)
        state["pool"].append(copy.deepcopy(model))
        state["old"] = [*state["old"][-1:], copy.deepcopy(model)]
        if state["ema"] is None:
            state["ema"], state["best"] = copy.deepcopy(model), copy.deepcopy(model)
        grow(state["ema"])
        run.save(step, state)
    models = model, *state["pool"], *state["old"], state["ema"], state["best"]
    return [each.state_dict() for each in models]


def tensor_in_a_variable(run):
    w, history = torch.zeros(2), []
    for step in run.after(run.checkpoints.restore({"w": w, "history": history})):
        w = w + 1
        history = [*history, step]
        run.save(step, {"w": w, "history": history})
    return w, history


def tensor_that_is_only_put_in_the_state(run):
    w = torch.zeros(2)
    state = {"w": w}
    for step in run.after(run.restore(state)):
        state["w"] = w = w + 1
        run.save(step, state)
    return w


def state_that_is_only_for_restoring(run):
    w, counts = torch.zeros(4).view(2, 2), {"steps": 0}
    state = {"w": w, "counts": counts}
    for step in run.after(run.restore(state)):
        w, counts = w + 1, {"steps": counts["steps"] + 1}
        run.save(step, {"w": w, "counts": counts})
    return w, counts


def buffers_that_swap(run):
    a, b = torch.zeros(2), torch.ones(2)
    for step in run.after(run.checkpoints.restore({"a": a, "b": b})):
        a, b = b, a.add_(b)
        run.save(step, {"a": a, "b": b})
    return a, b


def column_that_changes_in_place(run):
    matrix = torch.zeros(3, 3)
    state = {"column": matrix[:, 1]}
    for step in run.after(run.restore(state)):
        matrix[:, 1] += 1
        run.save(step, state)
    return matrix


def view_that_moves_along_a_buffer(run):
    buffer = torch.zeros(STEPS + 1)
    state = {"current": buffer[:1], "buffer": buffer}
    for step in run.after(run.restore(state)):
        state["current"] += step + 1
        state["current"] = buffer[step + 1 : step + 2]
        run.save(step, state)
    return buffer


def saving_state_dicts(take):
    def script(run):
        model = nn.Linear(2, 2)
        state = {"model": model.state_dict()}
        for step in run.after(run.restore(state)):
            grow(model)
            state["model"] = take(model.state_dict())
            run.save(step, state)
        return model.state_dict()

    return script


def model_that_moves_after_the_restore(run):
    model = nn.Linear(2, 2)
    weights = model.state_dict()
    state = {"model": weights}
    for step in run.after(run.restore(state)):
        for param in model.parameters():
            param.data = param.data + 1
        run.save(step, {"model": model.state_dict()})
    return model.state_dict()


def tensors_over_arrays(run):
    data, image = np.arange(12.0), np.ones(2)
    state = {"part": torch.from_numpy(data[:2]), "whole": torch.as_tensor(image)}
    for step in run.after(run.restore(state)):
        state["part"], state["whole"] = state["part"] + 1, state["whole"] * 2
        run.save(step, state)
    return data, image, state


def tensor_over_an_array_that_changes_in_place(run):
    counts = np.zeros(2)
    state = {"counts": torch.from_numpy(counts)}
    for step in run.after(run.restore(state)):
        counts += 1
        run.save(step, state)
    return counts


def samples_that_change_places(run):
    rows, records = [torch.tensor([n]) for n in range(3)], [{"id": n} for n in range(3)]
    state = {"rows": list(rows), "records": list(records)}
    for step in run.after(run.restore(state)):
        if step == 0:
            state["rows"].reverse()
            state["records"].reverse()
        run.save(step, state)
    return rows, records, state


def list_of_variables(run):
    w, counts = torch.zeros(2), np.zeros(2)
    state = {"all": [w, counts]}
    for step in run.after(run.restore(state)):
        w += 1
        counts += 2
        run.save(step, state)
    return w, counts


def observation_that_is_also_in_a_buffer(run):
    seen, buffer = np.zeros(2), collections.deque(maxlen=10)
    state = {"seen": seen, "buffer": buffer}
    for step in run.after(run.restore(state)):
        buffer.append((seen, step))
        state["seen"] = seen = seen + 1
        run.save(step, state)
    return seen, buffer


def notes_that_are_added_to_save(run):
    model = nn.Linear(2, 2)
    state = {"model": model}
    for step in run.after(run.restore(state)):
        grow(model)
        run.save(step, {**state, "epoch": step, "loss": torch.tensor(0.5)})
    return model.state_dict()


WHATEVER_THE_START = [
    tensors_over_arrays,
    tensor_over_an_array_that_changes_in_place,
    list_of_variables,
    observation_that_is_also_in_a_buffer,
    notes_that_are_added_to_save,
    pytest.param(saving_state_dicts(copy.deepcopy), id="copies_of_state_dicts"),
    view_of_the_data,
    view_of_an_array,
    window_of_rows,
    best_starts_as_the_model,
    counters_and_histories,
    tensor_that_is_only_put_in_the_state,
    state_that_is_only_for_restoring,
    column_that_changes_in_place,
    pytest.param(saving_state_dicts(lambda weights: weights), id="state_dicts"),
]
GIVEN_THE_START = [
    samples_that_change_places,
    starting_point,
    best_starts_as_another_model,
    shared_defaults,
    starting_point_in_a_variable,
    copy_that_is_still_equal,
    view_that_moves_along_a_buffer,
    keys_that_come_and_go,
    modules_that_come_later,
    tensor_in_a_variable,
    buffers_that_swap,
    model_that_moves_after_the_restore,
]


@pytest.fixture(autouse=True)
def no_garbage_collection():
    """What a restore leaves for the collector would make a dead value look as if it were in use."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("script", WHATEVER_THE_START + GIVEN_THE_START)
def test_a_script_resumes_as_the_unbroken_run(tmp_path, script):
    resumes(tmp_path, script)


@pytest.mark.parametrize("stop", [1, 3])
@pytest.mark.parametrize("script", WHATEVER_THE_START)
def test_a_script_resumes_though_its_first_start_called_no_restore(tmp_path, script, stop):
    resumes(tmp_path, script, stops=[stop], first_restores=False)


def sharded_starting_point(run):
    mesh = init_device_mesh("cpu", (2,))
    x0 = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])
    state = {"x": x0, "total": x0.clone()}
    total = state["total"]
    for step in run.after(run.restore(state)):
        state["x"] = state["x"] * 2 + x0
        total += state["x"]
        run.save(step, state)
    return x0, state["x"], total


def resume_on_one_rank(_, directory):
    resumes(directory, sharded_starting_point)


def test_a_replaced_dtensor_keeps_its_sharding(tmp_path):
    run_job(2, resume_on_one_rank, tmp_path)


def test_a_value_that_the_run_kept_replacing_is_replaced_and_named(tmp_path):
    with pytest.warns(RuntimeWarning, match="^x, .* from the state after restore"):
        resumes(tmp_path, starting_point, stops=[2], first_restores=False)


def test_a_variable_is_filled_from_a_run_that_saved_only_once(tmp_path):
    w = torch.zeros(2)
    round_trip(tmp_path, {"w": torch.ones(2)}, {"w": w})
    assert w.tolist() == [1, 1]


def test_a_save_warns_once_of_a_variable_that_a_restore_would_not_fill(tmp_path):
    x, path = torch.zeros(2), []
    state = {"x": x}
    with stoker.Checkpointer(tmp_path) as checkpoints, pytest.warns(UserWarning) as caught:
        for step in Run(checkpoints, STEPS, True).after(checkpoints.restore(state)):
            path.append(x)
            state["x"] = x = x + 1
            checkpoints.save(step, state)
    assert sum(str(each.message).startswith("x: restore puts") for each in caught) == 1


def test_a_save_does_not_warn_of_a_variable_in_a_dict_that_has_no_name(tmp_path):
    x, path = torch.zeros(2), []
    with stoker.Checkpointer(tmp_path) as checkpoints, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*restore puts a new value")
        for step in range(STEPS):
            path.append(x)
            x = x + 1
            checkpoints.save(step, {"x": x})
        x = torch.zeros(2)
        checkpoints.restore({"x": x})
    assert x.tolist() == [STEPS] * 2


def test_a_rollback_fills_what_only_the_state_holds(tmp_path):
    state = {"history": [1], "means": {"a": torch.ones(1)}}
    with stoker.Checkpointer(tmp_path) as checkpoints, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*restore puts a new value")
        checkpoints.save(0, state).wait()
        state["history"].append(2)
        checkpoints.restore(state)
    assert state["history"] == [1]


@pytest.mark.parametrize("restores", [True, False])
def test_an_evaluation_loads_the_best_weights(tmp_path, restores):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        *_, best = best_starts_as_another_model(Run(checkpoints, STEPS, restores))
    nets = [nn.Linear(2, 2) for _ in range(3)]
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for state in ({"best": nets[0]}, {"best": nets[1].state_dict()}):
            checkpoints.restore(state, partial=True)
        checkpoints.restore({"best": nets[2].state_dict()}, partial=True)
    assert_same([net.state_dict() for net in nets], [best] * 3)


def test_a_tensor_that_the_run_did_not_reshape_must_fit(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        state = {"weights": {"w": torch.ones(3, 2)}}
        checkpoints.restore(state)
        checkpoints.save(0, state).wait()
        for fresh in ({"w": torch.zeros(2, 2)}, {"v": torch.zeros(3, 2)}):
            state = {"weights": fresh}
            with pytest.raises(stoker.InvalidArgument, match="nothing was restored"):
                checkpoints.restore(state)


def test_a_dict_of_a_models_tensors_must_fit_though_the_start_is_unknown(tmp_path):
    saved = {"model": dict(nn.Linear(2, 3).state_dict())}
    for model in (nn.Linear(2, 2), nn.Linear(2, 3, bias=False)):
        with pytest.raises(stoker.InvalidArgument, match="nothing was restored"):
            round_trip(tmp_path, saved, {"model": dict(model.state_dict())})


def counting(value):
    module = nn.Module()
    module.register_buffer("count", torch.tensor(value))
    return module


@pytest.mark.parametrize("cast", [False, True])
@pytest.mark.parametrize(("count", "restored"), [(3.0, 3), (2.5, 2.5)])
def test_a_buffer_that_became_a_float_is_never_truncated(tmp_path, count, restored, cast):
    state = round_trip(tmp_path, {"m": counting(count)}, {"m": counting(0)}, cast=cast)
    assert_same(state["m"].count, torch.tensor(restored))


def test_cast_does_not_truncate_a_tensor_that_must_be_filled(tmp_path):
    saved, count = torch.tensor(2.5), torch.tensor(0)
    with pytest.raises(stoker.InvalidArgument, match="would truncate it"):
        round_trip(tmp_path, {"count": saved}, {"count": count}, cast=True)


def unpicklable(_):
    module = nn.Linear(1, 1)
    module.activation = lambda x: x
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda model: torch.optim.SGD(model.parameters()), "only a module can be made"),
        (nn.Sequential, "would not share its parameters"),
        (unpicklable, "cannot be pickled"),
    ],
)
def test_a_late_object_that_no_restore_could_make_is_refused_when_saved(tmp_path, make, reason):
    state = {"model": nn.Linear(1, 1), "late": None}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state)
        state["late"] = make(state["model"])
        with pytest.raises(stoker.InvalidArgument, match=rf"^late .*{reason}"):
            checkpoints.save(0, state)
        # The script may still take the state dict from None, and make the object itself.
        checkpoints.save(1, dict(state)).wait()
        checkpoints.restore(fresh := {"model": nn.Linear(1, 1), "late": None})
    assert isinstance(fresh["late"], dict)


def test_what_the_run_has_dropped_is_not_kept_alive(tmp_path):
    state = {"w": torch.ones(2), "buffer": [torch.ones(2)]}
    w, item = weakref.ref(state["w"]), weakref.ref(state["buffer"][0])
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state)
        state.update(w=None, buffer=None)
        assert w() is None
        checkpoints.save(0, state)
        assert item() is None
