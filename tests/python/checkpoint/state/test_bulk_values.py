"""Long lists and dicts of plain data cost one pickle, and come back as if they had been walked."""

import collections
import copy
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import assert_same, round_trip

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Logger:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Settings(dict):
    pass


class History(list):
    pass


def seven():
    return 7


def rows(count, first=0):
    return [{"step": i, "loss": 1 / (i + 1), "lr": [1e-4]} for i in range(first, first + count)]


def stock_keys(step):
    return set(dcp.FileSystemReader(step).read_metadata().state_dict_metadata)


def test_a_log_of_any_length_takes_about_the_room_of_its_pickle(tmp_path):
    state = {"w": torch.ones(4), "history": []}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(state) is None
        state["history"] += rows(150_000)
        checkpoints.save(0, state)
    stored = sum(file.stat().st_size for file in (tmp_path / "step-0").iterdir())
    assert stored < 1.1 * len(pickle.dumps(state["history"]))

    history = []
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore({"w": torch.zeros(4), "history": history})
    assert history == state["history"]
    dcp.load(stock := {"history": []}, checkpoint_id=tmp_path / "step-0")
    assert stock["history"] == state["history"]


def kinds(first):
    names = [f"word {i}" for i in range(first, first + 200)]
    return {
        "numpy": [{"loss": np.float32(i), "row": np.arange(i % 3)} for i in range(first, 200)],
        "by step": dict(enumerate(rows(200, first), first)),
        "subclass": History(rows(200, first)),
        "counter": collections.Counter(names),
        "ordered": collections.OrderedDict.fromkeys(reversed(names), (1, 2)),
        "lists": collections.defaultdict(list, {name: [first] for name in names}),
        "lambda": collections.defaultdict(lambda: 7, dict.fromkeys(names, first)),
        "epochs": {epoch: rows(20, first) for epoch in range(20)},
    }


def test_each_kind_is_one_key_and_is_filled_in_place(tmp_path):
    held = kinds(5)
    inner = held["lists"]["word 100"]
    restored = round_trip(tmp_path, kinds(0), dict(held))
    assert stock_keys(tmp_path / "step-0") == set(held)
    assert_same(held, kinds(0))
    assert all(restored[key] is held[key] for key in held)
    assert (inner, held["lambda"]["new"], held["lists"]["new"]) == ([0], 7, [])


def test_short_values_and_an_optimizers_groups_keep_dcps_keys(tmp_path):
    def build(rate):
        params = [torch.nn.Parameter(torch.ones(1)) for _ in range(120)]
        optimizer = torch.optim.SGD([{"params": [each]} for each in params], lr=rate)
        optimizer.state.update({each: {"count": rate} for each in params})
        return optimizer

    saved = {"object": build(1), "dict": build(1).state_dict(), "short": rows(100)}
    restored = round_trip(tmp_path, saved, {"object": build(2), "dict": build(2), "short": []})
    assert restored["object"].state_dict() == restored["dict"].state_dict() == saved["dict"]
    expected = {"object.param_groups.119.lr", "dict.state.119.count", "short.99.loss"}
    assert expected <= stock_keys(tmp_path / "step-0")


def test_an_optimizer_whose_group_has_many_settings_gets_its_state(tmp_path):
    def build():
        model, scales = torch.nn.Linear(2, 2), [[{"scale": 1}] * 20] * 50
        return {"model": model, "optim": torch.optim.Adam([{"params": model.weight, "by": scales}])}

    saved = build()
    saved["model"](torch.ones(2)).sum().backward()
    saved["optim"].step()
    restored = round_trip(tmp_path, saved, build())
    assert_same(*(each["optim"].state[each["model"].weight] for each in (restored, saved)))
    assert restored["optim"].param_groups[0]["params"][0] is restored["model"].weight


def sharing(first):
    history, tags = rows(200, first), ["a"]
    history[3]["tags"] = history[4]["tags"] = tags
    return {
        "best": history[7],
        "all": history,
        "recent": history[50:],
        "tags": tags,
        "too": history,
    }


@pytest.mark.parametrize("template", ["none", "empty", "alike", "object"])
def test_rows_that_other_parts_of_the_state_hold_are_still_shared(tmp_path, template):
    if template == "object":
        state = round_trip(tmp_path, {"log": Logger(sharing(0))}, {"log": Logger()})["log"].state
    else:
        empty = {"best": None, "all": [], "recent": [], "tags": [], "too": None}
        state = {"none": {}, "empty": empty, "alike": sharing(9)}[template]
        round_trip(tmp_path, sharing(0), state)
    assert state == sharing(0)
    assert state["best"] is state["all"][7]
    assert state["too"] is state["all"]
    assert state["all"][3]["tags"] is state["all"][4]["tags"] is state["tags"]
    assert all(a is b for a, b in zip(state["recent"], state["all"][50:], strict=True))
    assert len(stock_keys(tmp_path / "step-0")) < 20


def test_a_long_value_that_refers_to_its_holder_keeps_the_cycle(tmp_path):
    holder = {"rows": rows(200)}
    holder["rows"][5]["holder"] = holder
    restored = round_trip(tmp_path, {"holder": holder}, {})["holder"]
    assert restored["rows"][5]["holder"] is restored


def test_rows_of_a_data_set_that_the_run_shuffled_are_left_alone(tmp_path):
    for _ in range(2):
        data_set = rows(200)
        state = {"pool": list(data_set)}
        with stoker.Checkpointer(tmp_path) as checkpoints:
            if checkpoints.restore(state) is None:
                state["pool"].reverse()
                checkpoints.save(0, state)
    assert (data_set, state["pool"]) == (rows(200), rows(200)[::-1])


@pytest.mark.parametrize("count", [50, 200], ids=["short", "long"])
@pytest.mark.parametrize("holds_a_row", [False, True])
def test_rows_of_a_data_set_that_the_run_replaced_are_left_alone(tmp_path, count, holds_a_row):
    for _ in range(2):
        data_set = rows(200)
        row = data_set[-1] if holds_a_row else None
        state = {"pool": data_set}
        with stoker.Checkpointer(tmp_path) as checkpoints:
            if checkpoints.restore(state) is None:
                state["pool"] = [{"step": -at, "lr": [at]} for at in range(count)]
                checkpoints.save(0, state)
                saved = state["pool"]
    assert (data_set, state["pool"]) == (rows(200), saved)
    assert row is None or row is data_set[-1]


def test_objects_that_the_script_holds_are_filled_however_often_a_long_value_has_them(tmp_path):
    for _ in range(2):
        rng, options, settings = np.random.default_rng(0), {"rate": 1}, Settings(rate=1)
        workers = [{"rng": rng, "options": options} for _ in range(200)]
        workers[3]["settings"] = settings
        fifth = workers[5]
        state = {"workers": workers, "by number": dict(enumerate(workers))}
        with stoker.Checkpointer(tmp_path) as checkpoints:
            if checkpoints.restore(state) is None:
                rng.random()
                options["rate"] = settings["rate"] = fifth["done"] = 2
                workers.append({"rng": rng, "options": options})
                checkpoints.save(0, state)
    assert rng.random() == np.random.default_rng(0).random(2)[1]
    assert options["rate"] == settings["rate"] == fifth["done"] == 2
    assert len(workers) == 201
    assert all(each["rng"] is rng and each["options"] is options for each in workers)
    assert workers[5] is state["by number"][5] is fifth


@pytest.mark.parametrize("live", [torch.ones(2), torch.nn.ReLU()], ids=["tensor", "module"])
def test_keys_must_match_where_the_state_has_more_than_plain_data(tmp_path, live):
    saved = {"all": dict.fromkeys(range(200), 1) | {"inner": {"n": 1}}}
    state = {"all": dict.fromkeys(range(200), 0) | {"inner": {"n": 0, "live": live}}}
    with pytest.raises(stoker.InvalidArgument, match=r"all\.inner\.live: in the state, but not"):
        round_trip(tmp_path, saved, state)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state, partial=True)
    assert checkpoints.missing == ["all.inner.live"]
    assert state == {"all": saved["all"] | {"inner": {"n": 1, "live": live}}}


def test_the_functions_of_default_dicts_in_a_long_value_need_no_trust(tmp_path):
    def build(count):
        return {"all": {at: collections.defaultdict(seven, count=count) for at in range(200)}}

    restored = round_trip(tmp_path, build(1), build(2))
    assert restored == build(1)
    assert restored["all"][3]["new"] == 7


def test_a_long_state_dict_loads_into_its_object(tmp_path):
    saved = dict(enumerate(rows(200)))
    assert round_trip(tmp_path, {"log": saved}, {"log": Logger()})["log"].state == saved


def test_a_tensor_in_a_late_row_is_filled_and_a_bad_row_is_named(tmp_path):
    saved = {"rows": [*rows(1200), {"w": torch.ones(2)}]}
    held = copy.deepcopy(saved)
    weight = held["rows"][-1]["w"].zero_()
    round_trip(tmp_path, saved, held)
    assert weight.all()
    with pytest.raises(stoker.InvalidArgument, match=r"rows\.200\.f \(function\)"):
        round_trip(tmp_path, {"rows": [*rows(200), {"f": lambda: 0}]}, {})


def test_a_state_that_grows_at_each_step_seldom_needs_a_new_slot(tmp_path, stack):
    state = {"w": torch.ones(4 << 20, dtype=torch.uint8), "seen": torch.zeros(0)}
    slots = set()
    with stoker.Checkpointer(tmp_path, keep=1) as checkpoints:
        for step in range(40):
            state["seen"] = torch.cat([state["seen"], torch.full((20_000,), step)])
            checkpoints.save(step, state).wait()
            slots |= {slot.id for slot in checkpoints._saver.writer.slots()}
    assert len(slots) <= 8
