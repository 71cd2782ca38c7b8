"""Objects of the trainer's own classes come back whole, and stay the objects that it holds."""

import collections
import random

import numpy as np
import pytest
import torch
from support.checkpoint.exactness import round_trip

import stoker


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_objects_inside_a_pickled_value_are_filled_in_place(tmp_path):
    def build(seed):
        generators = [np.random.default_rng(seed), random.Random(seed), np.random.default_rng(seed)]
        a, b, c = generators
        return generators, {"list": [a], "object": Holder(inner=Holder(pair=(b, seed), by={1: c}))}

    (saved, state), (held, fresh) = build(1), build(2)
    round_trip(tmp_path, state, fresh)
    assert [generator.random() for generator in held] == [generator.random() for generator in saved]
    assert held[0].spawn(1)[0].random() == saved[0].spawn(1)[0].random()
    assert fresh["object"].inner.pair == (held[1], 1)


def test_an_object_in_two_pickled_values_stays_one_only_if_it_was_one(tmp_path):
    best, placeholder = Holder(score=1), Holder(score=0)
    saved = {"all": [best, Holder(score=2)], "best": best}
    fresh = {"all": [placeholder] * 2, "best": placeholder}
    round_trip(tmp_path, saved, fresh)
    assert [item.score for item in fresh["all"]] == [1, 2]
    assert fresh["all"][0] is fresh["best"]


def test_what_one_value_refers_to_twice_stays_one(tmp_path):
    best = Holder(score=1)
    fresh = {"log": Holder(best=Holder(score=0), all=[])}
    round_trip(tmp_path, {"log": Holder(best=best, all=[Holder(item=best)])}, fresh)
    assert fresh["log"].best is fresh["log"].all[0].item
    assert fresh["log"].best.score == 1


class Ring(list):
    def __init__(self, capacity, items=()):
        super().__init__(items)
        self.capacity = capacity


class Window(collections.deque):
    def __init__(self, capacity, items=()):
        super().__init__(items, capacity)
        self.capacity = capacity


class Record(tuple):
    def __new__(cls, capacity, items=()):
        record = super().__new__(cls, items)
        record.capacity = capacity
        return record


@pytest.mark.parametrize("cls", [Ring, Window, Record])
def test_a_sequence_subclass_keeps_its_items_and_attributes(tmp_path, cls):
    saved = [cls(3, [torch.ones(1)]), cls(4, [torch.zeros(1)]), torch.ones(2).max(0)]
    fresh = {"x": [cls(9), None, torch.zeros(2).max(0)]}
    round_trip(tmp_path, {"x": saved}, fresh)
    assert repr(fresh["x"]) == repr(saved)
    assert [(type(item), item.capacity) for item in fresh["x"][:2]] == [(cls, 3), (cls, 4)]


class Mean:
    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("start", [{}, {"total": torch.tensor(0)}], ids=["unset", "an integer"])
def test_a_new_object_may_have_no_state_yet_or_a_placeholder(tmp_path, start):
    saved, fresh = Mean(), Mean()
    saved.total = torch.tensor(1.5)
    vars(fresh).update(start)
    round_trip(tmp_path, {"mean": saved}, {"mean": fresh})
    assert fresh.total == 1.5


class Slotted:
    __slots__ = ("later", "tensor")


def test_a_slot_that_was_unset_is_unset_again(tmp_path):
    saved, fresh = Slotted(), Slotted()
    saved.tensor, fresh.tensor, fresh.later = torch.ones(2), torch.zeros(2), 1
    round_trip(tmp_path, {"x": saved}, {"x": fresh})
    assert (fresh.tensor.tolist(), hasattr(fresh, "later")) == ([1, 1], False)


def test_a_dict_keyed_by_tensors_is_refused_when_saved(tmp_path):
    with pytest.raises(stoker.InvalidArgument, match="shadow has tensors as keys"):
        round_trip(tmp_path, {"shadow": {torch.ones(1): torch.ones(1)}}, {})
