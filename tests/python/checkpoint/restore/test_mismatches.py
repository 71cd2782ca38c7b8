"""A checkpoint that does not fit the state is reported in full, and changes nothing."""

import copy
import functools

import pytest
import torch
from support.checkpoint.exactness import assert_same, round_trip
from torch import nn
from torch.optim import lr_scheduler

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
        "gone": torch.ones(2),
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
    assert_same(round_trip(tmp_path, saved, {"a": base[:4], "b": base[second]}), saved)
    assert not base.any()
    weights = {"a": nn.Parameter(base[:4]), "b": nn.Parameter(base[second])}
    assert problems(tmp_path, saved, weights) == [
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


class Application:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])


def test_an_object_judges_the_state_dicts_inside_its_own(tmp_path):
    saved, fresh = ({"app": Application(nn.Linear(width, 1))} for width in (2, 3))
    with pytest.raises(stoker.InvalidArgument, match=r"(?s)^app refused .*size mismatch"):
        round_trip(tmp_path, saved, fresh)


def scheduled(optimizer, *schedulers):
    state = trained(nn.Linear(3, 2), optimizer)
    parts = [make(state["optim"]) for make in schedulers]
    chained = parts[0] if len(parts) == 1 else lr_scheduler.ChainedScheduler(parts)
    return state | {"schedule": chained}


STEP = functools.partial(lr_scheduler.StepLR, step_size=3)
EXPONENTIAL = functools.partial(lr_scheduler.ExponentialLR, gamma=0.5)


def test_the_state_of_another_class_is_loaded_only_with_cast(tmp_path):
    saved, fresh = scheduled(torch.optim.Adam, STEP), scheduled(torch.optim.AdamW, EXPONENTIAL)
    assert [problem.partition(";")[0] for problem in problems(tmp_path, saved, fresh)] == [
        "optim: saved by another kind of optimizer: Adam in the checkpoint, but AdamW in the state",
        "schedule: saved by another kind of object: StepLR in the checkpoint, but ExponentialLR in "
        "the state",
    ]
    round_trip(tmp_path, saved, fresh, cast=True)
    assert fresh["schedule"].gamma == 0.1
    assert_same(*(list(state["optim"].state.values()) for state in (fresh, saved)))


def test_schedulers_that_were_chained_in_another_order_are_a_mismatch(tmp_path):
    saved = scheduled(torch.optim.SGD, STEP, EXPONENTIAL)
    (problem,) = problems(tmp_path, saved, scheduled(torch.optim.SGD, EXPONENTIAL, STEP))
    assert "ChainedScheduler(StepLR, ExponentialLR) in the checkpoint" in problem


def two_layers():
    return nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "ab"})


@pytest.mark.parametrize("scheduler", [STEP, lr_scheduler.ReduceLROnPlateau])
def test_groups_in_another_order_are_a_mismatch_beside_a_scheduler(tmp_path, scheduler):
    def build(order):
        model = two_layers()
        optim = torch.optim.SGD([{"params": model[name].parameters()} for name in order])
        return {"model": model, "optim": optim, "schedule": scheduler(optim)}

    first, _ = problems(tmp_path, build("ab"), build("ba"))
    assert first.startswith("optim.param_groups.0: its parameters were in group 1")


class OwnLoading(torch.optim.SGD):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("optimizer", [torch.optim.LBFGS, OwnLoading])
def test_an_optimizer_that_may_go_by_position_needs_its_order(tmp_path, optimizer):
    def build(order):
        model = two_layers()
        return {"model": model, "optim": optimizer([model[name].weight for name in order])}

    (problem,) = problems(tmp_path, build("ab"), build("ba"))
    assert problem.startswith("optim: has its parameters in another order")


def normalised(*layers):
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), *layers)


class Delegates(nn.Sequential):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"model": nn.Sequential(nn.Linear(3, 2)), "epoch": 0},
        lambda: {"model": Delegates(nn.Linear(3, 2))},
        lambda: {"model": nn.Sequential(nn.Linear(3, 2)).state_dict()},
        lambda: {"net": nn.Linear(3, 2), "epoch": 0},
        lambda: {"weights": torch.zeros(2)},
    ],
    ids=["wrapped", "own code", "state dict", "another key", "no key"],
)
def test_a_partial_restore_that_fills_no_weight_raises(tmp_path, make):
    with pytest.raises(stoker.InvalidArgument, match=r"none of its \w+ is in the checkpoint"):
        round_trip(tmp_path, {"model": nn.Linear(3, 2), "epoch": 1}, make(), partial=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_missing_lists_what_a_partial_restore_left_as_it_was(tmp_path):
    def build(*more):
        return {
            "renamed": normalised(*more),
            "own": Delegates(nn.Linear(3, 2), *more),
            "app": Application(nn.Sequential(nn.Linear(3, 2), *more)),
            "list": [nn.Linear(3, 2), *more],
        } | trained(nn.Sequential(nn.Linear(3, 2), *more))

    saved = build() | {"renamed": nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)))}
    state = build(head := nn.Linear(2, 1, bias=False)) | {"epoch": 0}
    before = head.weight.clone()
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, saved).wait()
        checkpoints.restore(state, partial=True)
        assert sorted(checkpoints.missing) == [
            "app.model.1.weight",
            "epoch",
            "list.1",
            "model.1.weight",
            "optim.state.1.weight",
            "own.1.weight",
            "renamed.1.weight",
        ]
        assert torch.equal(head.weight, before)
        assert state["list"][1] is head
        assert torch.equal(state["renamed"][0].weight, saved["renamed"][0].weight)
        checkpoints.restore(saved)
        assert checkpoints.missing == []
