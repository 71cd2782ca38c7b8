"""A checkpoint that does not fit the state is reported in full, and changes nothing."""

import copy

import pytest
import torch
from exactness import assert_same, round_trip
from torch import nn

import stoker


def problems(directory, saved, template, **options):
    with pytest.raises(stoker.InvalidArgument, match="nothing was restored") as raised:
        round_trip(directory, saved, template, **options)
    return [line.strip() for line in str(raised.value).splitlines()[1:]]


def test_every_mismatch_is_listed_before_anything_is_overwritten(tmp_path):
    saved = {
        "fits": torch.ones(2),
        "epoch": 7,
        "model": nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1, bias=False)),
        "half": torch.ones(2),
        "gone": 1,
        "kind": {"w": torch.ones(2)},
    }
    template = {
        "fits": torch.zeros(2),
        "epoch": 0,
        "model": nn.Sequential(nn.Linear(4, 3, bias=False), nn.Linear(3, 1)),
        "half": torch.zeros(2, dtype=torch.bfloat16),
        "new": 1,
        "kind": torch.zeros(2),
    }
    before = copy.deepcopy(template)
    assert sorted(problems(tmp_path, saved, template)) == [
        "gone: in the checkpoint, but not in the state",
        "half: float32 in the checkpoint, but bfloat16 in the state; cast=True converts it",
        "kind: a dict in the checkpoint, but a tensor in the state",
        "model.0.bias: in the checkpoint, but not in the state",
        "model.0.weight: shape [3, 2] in the checkpoint, but [3, 4] in the state",
        "model.1.bias: in the state, but not in the checkpoint",
        "new: in the state, but not in the checkpoint",
    ]
    assert_same(template.pop("model").state_dict(), before.pop("model").state_dict())
    assert_same(template, before)


def trained(model, optimizer=torch.optim.Adam, **options):
    optim = optimizer(model.parameters(), **options)
    sum(param.square().sum() for param in model.parameters()).backward()
    optim.step()
    return {"model": model, "optim": optim}


def test_cast_converts_weights_and_their_optimizer_state(tmp_path):
    saved = trained(nn.Linear(3, 2))
    model = nn.Linear(3, 2, dtype=torch.bfloat16)
    state = {"model": model, "optim": torch.optim.Adam(model.parameters())}
    round_trip(tmp_path, saved, state, cast=True)
    assert torch.equal(model.weight, saved["model"].weight.bfloat16())
    restored, original = (s["optim"].state[s["model"].weight] for s in (state, saved))
    assert_same(restored["exp_avg"], original["exp_avg"].bfloat16())
    assert_same(restored["step"], original["step"])


def test_partial_restores_the_keys_in_common(tmp_path):
    saved = trained(nn.Sequential(nn.Linear(3, 2)))
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    head = model[1].weight.clone()
    state = round_trip(tmp_path, saved, {"model": model, "new": 5}, partial=True)
    assert list(state) == ["model", "new"]
    assert torch.equal(model[0].weight, saved["model"][0].weight)
    assert torch.equal(model[1].weight, head)


def test_a_fresh_optimizer_of_other_shapes_is_a_mismatch(tmp_path):
    saved = {"optim": trained(nn.Linear(3, 2, bias=False))["optim"]}
    template = {"optim": torch.optim.Adam(nn.Linear(4, 2, bias=False).parameters())}
    assert problems(tmp_path, saved, template) == [
        "optim.state.0: for a shape of [2, 3] in the checkpoint, but [2, 4] in the state"
    ]


def test_another_kind_of_optimizer_is_a_mismatch(tmp_path):
    template = trained(nn.Linear(3, 2), torch.optim.SGD)
    (problem,) = problems(tmp_path, trained(nn.Linear(3, 2)), template)
    assert "another kind of optimizer" in problem


def test_an_optimizer_over_other_parameters_is_a_mismatch(tmp_path):
    model = nn.Linear(3, 2)
    template = {"model": model, "optim": torch.optim.Adam([model.weight])}
    assert problems(tmp_path, trained(nn.Linear(3, 2)), template) == [
        "optim: optimizes model.bias in the checkpoint, but not in the state"
    ]


@pytest.mark.parametrize("second", [slice(0, 4), slice(2, 6)], ids=["tied", "overlapping"])
def test_separate_tensors_are_not_restored_into_one_memory(tmp_path, second):
    base = torch.zeros(6)
    saved = {"a": torch.ones(4), "b": torch.full((4,), 2.0)}
    assert problems(tmp_path, saved, {"a": base[:4], "b": base[second]}) == [
        "a and b: share memory in the state, but not in the checkpoint"
    ]


def test_an_expanded_template_cannot_take_distinct_values(tmp_path):
    (problem,) = problems(tmp_path, {"w": torch.arange(3.0)}, {"w": torch.zeros(1).expand(3)})
    assert problem.startswith("w: expanded in the state")


def test_a_model_on_the_meta_device_is_not_left_empty_in_silence(tmp_path):
    template = {"model": nn.Linear(2, 2, bias=False, device="meta")}
    assert problems(tmp_path, {"model": nn.Linear(2, 2, bias=False)}, template) == [
        "model.weight: on the meta device; call to_empty() before restoring"
    ]


def test_a_meta_tensor_is_replaced(tmp_path):
    saved = {"w": torch.ones(2)}
    assert_same(round_trip(tmp_path, saved, {"w": torch.empty(2, device="meta")}), saved)


@pytest.mark.parametrize("saved", [None, [], 3], ids=str)
def test_a_module_is_never_replaced_by_a_value(tmp_path, saved):
    assert problems(tmp_path, {"model": saved}, {"model": nn.Linear(1, 1)})
    assert problems(tmp_path, {"models": saved}, {"models": [nn.Linear(1, 1)]})


def test_state_dicts_inside_a_stateful_object_are_checked_too(tmp_path):
    class Application:
        def __init__(self, width):
            self.model = nn.Linear(width, 1, bias=False)

        def state_dict(self):
            return {"model": self.model.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])

    assert problems(tmp_path, {"app": Application(2)}, {"app": Application(3)}) == [
        "app.model.weight: shape [1, 2] in the checkpoint, but [1, 3] in the state"
    ]
