"""Containers and objects keep their types and structure, and only safe pickles are loaded."""

import argparse
import collections
import dataclasses
import enum
import fractions
import pathlib
import pickle
import random
import types
import warnings

import numpy as np
import pytest
import torch
from support.checkpoint.exactness import assert_same, round_trip
from support.faults.unsafe_pickle import MakesDirectory

import stoker
from stoker._checkpoint.state.pickling import Trust

Pair = collections.namedtuple("Pair", "left right")


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    best: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    mean: torch.Tensor
    count: int


class Slotted:
    __slots__ = ("name", "weight")

    def __init__(self, name, weight):
        self.name, self.weight = name, weight


class Settings(dict):
    __getattr__ = dict.__getitem__


def test_plain_data_needs_no_template(tmp_path):
    saved = {
        "numbers": [1, 2**80, -0.0, float("nan"), True, None, 1 + 2j, fractions.Fraction(1, 3)],
        "text": ("é\n\0", "\ud800", b"\xff", bytearray(b"x"), pathlib.Path("a b")),
        "sets": [{1, "a"}, frozenset({2})],
        "torch": [torch.Size([2]), torch.bfloat16, torch.device("cpu")],
        "numpy": [np.float32(0.1), np.int64(3), np.bool_(True), np.arange(6).reshape(2, 3).T],
        "empty": [{}, [], (), "", np.zeros((0, 2))],
        "keys": {1: "int", "1": "str", None: 0, (1, 2): torch.ones(1), 0.5: 1, "\ud800": 2, "": 3},
        "a.b": torch.zeros(1),
        "a": {"b": torch.ones(1), True: 1},
        "ordered": collections.OrderedDict(z=torch.ones(1), a=2),
        "counter": collections.Counter("aab"),
        "default": collections.defaultdict(list, x=[torch.ones(2)]),
        "recent": collections.deque([torch.ones(1), 2], maxlen=3),
        "tuple": (torch.ones(1), [torch.zeros(2), {"deep": (torch.ones(3),)}]),
    }
    restored = round_trip(tmp_path, saved, {})
    assert_same(restored, saved)
    assert restored["default"]["new"] == []
    assert restored["recent"].maxlen == 3
    assert restored["numpy"][3].flags.writeable


def objects(n):
    return {
        "pair": Pair(torch.full((2,), n), Pair(n, None)),
        "progress": Progress(n, torch.full((), n)),
        "plain": Progress(n, Phase(n)),
        "frozen": Frozen(torch.full((2,), n), n),
        "settings": Settings(rate=n, scale=torch.full((1,), n)),
        "arguments": argparse.Namespace(rate=n),
        "by phase": {Phase.WARM: n},
        "structured": np.full(2, n, dtype=[("a", "i4"), ("b", "f8")]),
    }


def test_classes_found_in_the_state_are_restored(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_same(round_trip(tmp_path, objects(1), objects(2)), objects(1))


def test_any_class_is_restored_when_the_checkpoint_is_trusted(tmp_path):
    assert_same(round_trip(tmp_path, objects(1), {}, weights_only=False), objects(1))


def test_objects_that_the_caller_holds_are_filled_in_place(tmp_path):
    def build(n):
        return {
            "history": list(range(n)),
            "metrics": {f"loss {n}": n},
            "progress": Progress(n),
            "slotted": Slotted(str(n), torch.full((2,), n)),
            "space": types.SimpleNamespace(weight=torch.full((2,), n)),
            "array": np.full(3, n),
            "python": random.Random(n),
            "numpy": np.random.default_rng(n),
            "legacy": np.random.RandomState(n),
            "torch": torch.Generator().manual_seed(n),
        }

    saved, held = build(3), build(1)
    weight = held["slotted"].weight
    state = round_trip(tmp_path, saved, dict(held))
    assert all(state[key] is held[key] for key in held)
    for key in ("history", "metrics", "progress", "array"):
        assert_same(held[key], saved[key])
    assert (held["slotted"].name, weight.tolist()) == ("3", [3, 3])
    assert held["space"].weight.tolist() == [3, 3]
    assert all(held[key].random() == saved[key].random() for key in ("python", "numpy", "legacy"))
    assert torch.equal(held["torch"].get_state(), saved["torch"].get_state())


@pytest.mark.parametrize("template", [[], [{"a": 0}] * 5])
def test_a_list_comes_back_whole_whatever_its_length_now(tmp_path, template):
    saved = {"items": [{"a": torch.ones(2)}, {"b": 2}]}
    assert_same(round_trip(tmp_path, saved, {"items": template}), saved)


def test_one_placeholder_under_two_names_gets_two_values(tmp_path):
    saved = {"a": [1], "b": [2]}
    assert round_trip(tmp_path, saved, dict.fromkeys("ab", [])) == saved  # noqa: RUF024


def test_one_object_under_two_names_stays_one(tmp_path):
    shared = {"count": 1, "weight": torch.ones(1)}
    restored = round_trip(tmp_path, {"a": shared, "b": [shared]}, {})
    assert restored["a"] is restored["b"][0]


def test_a_cycle_survives(tmp_path):
    loop = [torch.arange(3), torch.ones(2, dtype=torch.bfloat16)]
    loop.append({"loop": loop})
    restored = round_trip(tmp_path, {"loop": loop, "after": torch.ones(1)}, {})
    assert restored["loop"][2]["loop"] is restored["loop"]
    assert_same([*restored["loop"][:2], restored["after"]], [*loop[:2], torch.ones(1)])


@pytest.mark.parametrize(
    "build",
    [lambda: torch.nn.Linear(2, 2).state_dict(), lambda: [torch.randn(2), random.random()]],
    ids=["state dict", "list"],
)
def test_the_state_itself_may_be_any_container(tmp_path, build):
    saved = build()
    assert_same(round_trip(tmp_path, saved, build()), saved)


def test_the_state_itself_may_be_a_module_or_a_dataclass(tmp_path):
    model = torch.nn.Linear(2, 2)
    assert_same(round_trip(tmp_path, model, torch.nn.Linear(2, 2)).weight, model.weight)
    assert round_trip(tmp_path, Progress(4, "x"), Progress()) == Progress(4, "x")


def test_code_in_a_checkpoint_runs_only_on_request(tmp_path):
    marker, directory = tmp_path / "ran", tmp_path / "run"
    state = {"hook": MakesDirectory(marker), "w": torch.ones(2)}
    with stoker.Checkpointer(directory) as checkpoints:
        with pytest.warns(UserWarning, match=r"hook needs posix\.mkdir.*weights_only=False"):
            checkpoints.save(0, state)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            checkpoints.save(1, state).wait()
        template = {"hook": MakesDirectory(marker), "w": torch.zeros(2)}
        with pytest.raises(stoker.InvalidArgument, match=r"hook: it needs posix\.mkdir"):
            checkpoints.restore(template)
        assert not marker.exists()
        assert not template["w"].any()
        checkpoints.restore(template, weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize(
    "best", [Progress(1), Progress(1, torch.ones(1))], ids=["value", "tensors"]
)
def test_save_warns_of_a_class_that_a_restart_will_lack(tmp_path, best):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        state = {"best": None}
        assert checkpoints.restore(state) is None
        state["best"] = best
        with pytest.warns(UserWarning, match=r"best needs .*Progress"):
            checkpoints.save(0, state).wait()
        with pytest.raises(stoker.InvalidArgument, match=r"Progress.*weights_only=False"):
            checkpoints.restore({"best": None})
        with torch.serialization.safe_globals([Progress]):
            checkpoints.restore(restored := {"best": None})
    assert_same(restored, state)


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"x": value}
    return value


def holding_itself():
    state = {}
    state["self"] = state
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"f": lambda: 0}}, r"a\.f \(function\) cannot be pickled"),
        (nested(5000), "nested more than 100 levels"),
        (holding_itself(), "contains itself"),
        (torch.ones(1), "put it in a dict"),
        ({"model": torch.nn.LazyLinear(2)}, r"model\.weight is not initialised"),
    ],
    ids=["lambda", "deep", "cycle", "bare tensor", "lazy"],
)
def test_a_state_that_cannot_be_saved_is_refused_and_the_next_save_works(tmp_path, state, message):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(stoker.InvalidArgument, match=message):
            checkpoints.save(0, state)
        checkpoints.save(1, nested(90)).wait()
        assert checkpoints.restore(restored := {}) == 1
    assert restored == nested(90)


def test_a_pickle_cannot_change_an_allowed_class():
    trust = Trust(weights_only=True)
    trust.vouch(Progress())
    sets_an_attribute = pickle.dumps((None, {"epoch": 9}), 2)[2:-1] + pickle.BUILD + pickle.STOP
    with pytest.raises(pickle.UnpicklingError, match="change a class"):
        trust.loads(pickle.dumps(Progress, 2)[:-1] + sets_an_attribute)
    assert Progress.epoch == 0


def test_an_object_may_have_gained_or_lost_attributes(tmp_path):
    saved = argparse.Namespace(weight=torch.ones(2), cache=torch.ones(1))
    held = argparse.Namespace(weight=torch.zeros(2), stale=1)
    round_trip(tmp_path, {"object": saved}, {"object": held})
    assert_same(vars(held), vars(saved))
