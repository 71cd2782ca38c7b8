"""Arrays that share memory in the state all end up as they were saved, or the restore raises."""

import copy

import numpy as np
import pytest
import torch
from support.checkpoint.exactness import assert_same, round_trip

import stoker

SMALL, LARGE = 10, 256 << 10
sizes = pytest.mark.parametrize("n", [SMALL, LARGE], ids=["small", "large"])


def numbers(n, seed):
    return np.random.default_rng(seed).integers(256, size=n, dtype=np.uint8)


def over_a_bytearray(z):
    data = bytearray(z)
    return {"a": np.frombuffer(data, np.uint8)[2:], "b": data}


def over_a_module(z):
    module = torch.nn.Module()
    module.register_buffer("z", torch.from_numpy(z))
    return {"a": z, "b": module}


LAYOUTS = {
    "shifted": lambda z: {"a": z[: len(z) // 2], "b": z[len(z) // 4 :]},
    "part first": lambda z: {"a": z[3:8], "b": z},
    "part last": lambda z: {"a": z, "b": z[3:8]},
    "strided": lambda z: {"a": z[::2], "b": z[::-3]},
    "retyped": lambda z: {"a": z.view(np.float32), "b": z[:]},
    "tensor": lambda z: {"a": z, "b": torch.from_numpy(z)},
    "strided tensor": lambda z: {"a": torch.from_numpy(z)[1::2], "b": z},
    "module": over_a_module,
    "bytearray": over_a_bytearray,
}
layouts = pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)


def independent(lay_out, n):
    return {key: lay_out(numbers(2 * n, seed))[key] for seed, key in enumerate("ab")}


def contents(state):
    return {k: v.z if isinstance(v, torch.nn.Module) else v for k, v in state.items()}


@sizes
@layouts
def test_values_that_were_independent_do_not_overwrite_each_other(tmp_path, lay_out, n):
    saved, state = independent(lay_out, n), lay_out(numbers(2 * n, 2))
    assert_same(contents(round_trip(tmp_path, saved, state)), contents(saved))


@sizes
@layouts
def test_views_that_overlapped_when_saved_are_filled(tmp_path, lay_out, n):
    saved, held = lay_out(numbers(2 * n, 1)), lay_out(numbers(2 * n, 2))
    restored = round_trip(tmp_path, saved, dict(held))
    assert all(restored[key] is held[key] for key in held)
    assert_same(contents(held), contents(saved))


@sizes
@pytest.mark.parametrize(
    "lay_out",
    [LAYOUTS["shifted"], LAYOUTS["tensor"], lambda z: {"a": z, "b": z}],
    ids=["shifted", "tensor", "one array"],
)
def test_it_is_an_error_where_the_script_would_not_see_a_replacement(tmp_path, lay_out, n):
    held = lay_out(numbers(2 * n, 2))
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, independent(lay_out, n)).wait()
        with pytest.raises(stoker.InvalidArgument, match="shares memory"):
            checkpoints.restore({"a": held["a"], "b": held["b"]})


def test_columns_that_only_interleave_are_filled(tmp_path):
    saved, matrix = {"a": numbers(SMALL, 0), "b": numbers(SMALL, 1)}, np.zeros((SMALL, 2), np.uint8)
    round_trip(tmp_path, saved, {"a": matrix[:, 0], "b": matrix[:, 1]})
    assert_same(list(matrix.T), list(saved.values()))


@pytest.mark.parametrize("were_views", [False, True])
@pytest.mark.parametrize("dtype", [np.int64, object])
def test_windows_in_a_long_list(tmp_path, dtype, were_views):
    def windows(start):
        z = np.arange(start, start + 400).astype(dtype)
        return {"windows": [z[at : at + 3] for at in range(len(z) - 2)]}

    saved, state = windows(1000), windows(5000)
    if not were_views:
        saved["windows"] = [each * at for at, each in enumerate(saved["windows"])]
    held = copy.copy(state["windows"])
    restored = round_trip(tmp_path, saved, state, weights_only=False)["windows"]
    for found in (restored, held) if were_views else (restored,):
        assert [each.tolist() for each in found] == [each.tolist() for each in saved["windows"]]


class Copying:
    def __init__(self, z):
        self.z = z

    def state_dict(self):
        return {"z": self.z}

    def load_state_dict(self, saved):
        self.z.data.copy_(saved["z"])


class Cloning(Copying):
    def state_dict(self):
        return {"z": self.z.clone()}


class Rebinding(Copying):
    def load_state_dict(self, saved):
        self.z = saved["z"]


class LoadsItself(torch.nn.Module):
    def __init__(self, z):
        super().__init__()
        self.register_buffer("z", z)

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)


def beside_an_owner(owner, view, order, own, plain):
    values = {"owner": owner(own), "plain": view(plain)}
    return {key: values[key] for key in order}


views = pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.numpy])
orders = pytest.mark.parametrize("order", [("owner", "plain"), ("plain", "owner")], ids="-".join)


@sizes
@views
@orders
@pytest.mark.parametrize("owner", [Copying, Cloning, Rebinding, LoadsItself])
def test_loading_code_and_a_value_in_its_memory_spoil_nothing_in_silence(
    stack, tmp_path, owner, order, view, n
):
    saved = beside_an_owner(owner, view, order, torch.full([n], 1.0), torch.full([n], 2.0))
    memory = torch.zeros(n)
    state = beside_an_owner(owner, view, order, memory, memory)
    is_filled_later = view is torch.Tensor.numpy and n == SMALL and order[0] == "owner"
    if owner is not Rebinding and not is_filled_later:
        with pytest.raises(stoker.InvalidArgument, match=r"plain.* and .*owner.*: share memory"):
            round_trip(tmp_path, saved, state)
        return
    round_trip(tmp_path, saved, state)
    assert (state["owner"].z == 1).all() and (state["plain"] == 2).all()
    assert (memory == (2 if owner is Rebinding else 1)).all()


@sizes
@views
@orders
@pytest.mark.parametrize("owner", [Copying, Cloning, LoadsItself])
def test_they_go_on_sharing_memory_if_they_did_when_saved(stack, tmp_path, owner, order, view, n):
    ones, memory = torch.ones(n), torch.zeros(n)
    state = beside_an_owner(owner, view, order, memory, memory)
    round_trip(tmp_path, beside_an_owner(owner, view, order, ones, ones), state)
    memory += 1
    assert (state["owner"].z == 2).all() and (state["plain"] == 2).all()


class Reader:
    """It refers to itself and to an array that it does not load, and counts what it is asked."""

    def __init__(self, weights):
        self.weights, self.itself, self.asked = weights, self, 0

    def state_dict(self):
        self.asked += 1
        return {"position": 1}

    def load_state_dict(self, saved):
        self.position = saved["position"]


@sizes
@views
@orders
def test_an_object_that_only_refers_to_a_value_is_left_alone(stack, tmp_path, order, view, n):
    twos, memory = torch.full([n], 2.0), torch.zeros(n)
    state = beside_an_owner(Reader, view, order, memory, memory)
    round_trip(tmp_path, beside_an_owner(Reader, view, order, twos, twos), state)
    assert (memory == 2).all() and (state["owner"].position, state["owner"].asked) == (1, 0)
