"""A run that is restored goes on bit for bit, whatever state its objects were in."""

import copy
import functools

import pytest
import torch
from support.checkpoint.exactness import assert_same, round_trip
from support.checkpoint.training import new_run, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from stoker._patches import stateful_dataloader
from stoker._patches.patch import Patch

OPTIMIZERS = {
    "adamw": functools.partial(new_run, optimizer=torch.optim.AdamW),
    "fused": functools.partial(new_run, optimizer=torch.optim.Adam, fused=True, amsgrad=True),
    "sgd": functools.partial(new_run, optimizer=torch.optim.SGD, momentum=0.9),
    "adagrad": functools.partial(new_run, optimizer=torch.optim.Adagrad),
    "adafactor": functools.partial(new_run, optimizer=torch.optim.Adafactor),
    "nadam": functools.partial(new_run, optimizer=torch.optim.NAdam),
}


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize(("saved_at", "used_for"), [(3, 0), (3, 6), (0, 2)])
def test_a_restored_run_continues_bit_for_bit(tmp_path, build, saved_at, used_for):
    original = build(1)
    train(original, saved_at)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(saved_at, original)
    expected = train(original, 5)

    state = build(2)
    train(state, used_for)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(state) == saved_at
    assert train(state, 5) == expected
    assert state["model"].head.weight is state["model"].embedding.weight
    for key in ("model", "optim", "schedule", "scaler"):
        assert_same(state[key].state_dict(), original[key].state_dict())


def test_optimizer_state_is_read_into_the_tensors_it_already_has(tmp_path):
    saved, state = new_run(1), new_run(2)
    train(saved, 2)
    train(state, 1)
    before = [t for kept in state["optim"].state.values() for t in kept.values()]
    round_trip(tmp_path, saved, state)
    after = [t for kept in state["optim"].state.values() for t in kept.values()]
    assert list(map(id, after)) == list(map(id, before))


def test_a_layer_that_never_had_a_gradient_still_has_no_state(tmp_path):
    def build():
        model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    def step(state, layers):
        state["optim"].zero_grad()
        sum(layer(torch.ones(2)).square().sum() for layer in state["model"][:layers]).backward()
        state["optim"].step()

    original = build()
    step(original, layers=1)
    state = round_trip(tmp_path, original, build())
    assert state["model"][1].weight not in state["optim"].state
    for run in (original, state):
        step(run, layers=2)
    assert_same(state["model"].state_dict(), original["model"].state_dict())


def test_optimizer_state_that_storage_lost_is_not_taken_for_absent(tmp_path):
    def build():
        model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    state = build()
    state["model"][0](torch.randn(8)).square().sum().backward()
    state["optim"].step()
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
    moment = state["optim"].state[state["model"][0].weight]["exp_avg"].numpy().tobytes()
    (file,) = tmp_path.glob("step-1/*.distcp")
    file.write_bytes(file.read_bytes().replace(moment, bytes(len(moment))))
    with (
        stoker.Checkpointer(tmp_path) as checkpoints,
        pytest.raises(stoker.Corrupt, match=r"0\.weight\.exp_avg"),
    ):
        checkpoints.restore(build(), step=1)


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param] = {"master": torch.randn(param.shape), "count": 3}


class OwnLoading(MasterWeights):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loaded = True


@pytest.mark.parametrize("optimizer", [MasterWeights, OwnLoading])
def test_float32_state_of_bfloat16_parameters_is_not_rounded(tmp_path, optimizer):
    def build():
        model = nn.Linear(3, 3, dtype=torch.bfloat16)
        return {"model": model, "optim": optimizer(model.parameters())}

    saved = build()
    saved["optim"].step()
    state = round_trip(tmp_path, saved, build())
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())
    assert optimizer is MasterWeights or state["optim"].loaded


@pytest.mark.parametrize("optimizer", [MasterWeights, OwnLoading])
@pytest.mark.parametrize("is_used", [False, True])
def test_optimizer_state_keeps_its_strides(tmp_path, optimizer, is_used):
    """Shampoo's eigenvectors are column-major, and a product with a row-major copy rounds apart."""

    def build():
        model = nn.Linear(3, 3, bias=False)
        return {"model": model, "optim": optimizer(model.parameters())}

    saved, state = build(), build()
    basis = torch.randn(3, 3).T
    saved["optim"].state[saved["model"].weight] = {"master": basis}
    if is_used:
        state["optim"].step()
    round_trip(tmp_path, saved, state)
    restored = state["optim"].state[state["model"].weight]["master"]
    assert torch.equal(restored, basis) and restored.stride() == basis.stride()


def test_a_fused_optimizers_state_takes_the_new_layout_of_its_parameter(tmp_path):
    def build(layout):
        model = nn.Conv2d(2, 2, 2, bias=False).to(memory_format=layout)
        return {"model": model, "optim": torch.optim.Adam(model.parameters(), fused=True)}

    def step(state):
        weight = state["model"].weight
        weight.grad = torch.empty_like(weight).copy_(torch.arange(16.0).view(weight.shape))
        state["optim"].step()
        return weight

    step(saved := build(torch.contiguous_format))
    state = round_trip(tmp_path, saved, build(torch.channels_last))
    torch.testing.assert_close(step(state), step(saved))


def test_lbfgs_keeps_its_history(tmp_path):
    def build():
        model = nn.Linear(3, 1)
        return {"model": model, "optim": torch.optim.LBFGS(model.parameters(), max_iter=3)}

    def step(state):
        def closure():
            state["optim"].zero_grad()
            loss = (state["model"](torch.eye(3)) - 2).pow(4).sum()
            loss.backward()
            return loss

        return state["optim"].step(closure).item()

    original = build()
    step(original)
    state = round_trip(tmp_path, original, build())
    assert [step(state) for _ in range(3)] == [step(original) for _ in range(3)]


def test_optimizer_state_follows_names_when_parameters_are_reordered(tmp_path):
    def build(order, rates):
        model = nn.ModuleDict({"a": nn.Linear(2, 2, bias=False), "b": nn.Linear(2, 2, bias=False)})
        groups = [{"params": model[n].parameters(), "lr": rates[n]} for n in order]
        return {"model": model, "optim": torch.optim.Adam(groups)}

    saved = build("ab", {"a": 0.1, "b": 0.2})
    saved["model"]["b"](saved["model"]["a"](torch.ones(2))).sum().backward()
    saved["optim"].step()
    state = round_trip(tmp_path, saved, build("ba", {"a": 1, "b": 1}))
    assert [group["lr"] for group in state["optim"].param_groups] == [0.2, 0.1]
    for name in "ab":
        assert_same(*(s["optim"].state[s["model"][name].weight] for s in (state, saved)))


def test_state_dicts_and_objects_stand_in_for_each_other(tmp_path):
    run = new_run(1)
    train(run, 2)
    objects = {key: run[key] for key in ("model", "optim")}
    dicts = copy.deepcopy({key: value.state_dict() for key, value in objects.items()})

    fresh = new_run(2)
    state = round_trip(tmp_path, dicts, {key: fresh[key] for key in objects})
    assert_same({key: value.state_dict() for key, value in state.items()}, dicts)
    loose = round_trip(tmp_path, objects, {})
    assert_same(loose["model"], dicts["model"])
    assert loose["model"]._metadata == dicts["model"]._metadata
    assert list(loose["optim"]["state"])[:2] == ["embedding.weight", "hidden.weight"]


def test_wrappers_do_not_show_in_keys(tmp_path):
    def layers():
        return nn.ModuleDict({"module": nn.Linear(2, 2), "last": nn.Linear(2, 2)})

    wrapped = layers()
    wrapped["last"] = checkpoint_wrapper(torch.compile(wrapped["last"]))
    saved = {"model": torch.compile(nn.DataParallel(wrapped))}
    assert list(round_trip(tmp_path, saved, {})["model"]) == list(layers().state_dict())
    plain = round_trip(tmp_path, saved, {"model": layers()})["model"]
    assert_same(list(plain.parameters()), list(wrapped.parameters()))
    round_trip(tmp_path, {"model": (other := layers())}, saved)
    assert_same(list(wrapped.parameters()), list(other.parameters()))


def test_extra_state_hooks_and_lazy_layers_are_loaded_by_the_module(tmp_path):
    class Counting(nn.Linear):
        seen = ()

        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    saved = nn.Sequential(Counting(2, 2), nn.Linear(2, 3))
    saved[0].seen = (1, torch.ones(2))
    model = nn.Sequential(Counting(2, 2), nn.LazyLinear(3))
    round_trip(tmp_path, {"model": saved}, {"model": model})
    assert_same(model.state_dict(), saved.state_dict())


class Average:
    def __init__(self, model, samples):
        self.weight, self.samples = model.weight.detach(), samples

    def state_dict(self):
        return {"weight": self.weight, "samples": self.samples}

    def load_state_dict(self, state):
        self.weight, self.samples = state["weight"], state["samples"]


def test_a_stateful_object_may_have_grown_or_alias_the_model(tmp_path):
    model, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    average = Average(model, torch.randn(5))
    average.weight = average.weight * 0.5
    state = {"average": Average(fresh, torch.zeros(2)), "model": fresh}
    round_trip(tmp_path, {"average": average, "model": model}, state)
    assert_same(state["average"].state_dict(), average.state_dict())
    assert_same(fresh.weight, model.weight)


@pytest.mark.parametrize("saved_at", [2, 5, 7])
def test_a_stateful_loader_resumes_its_order_and_leaves_the_generator_alone(tmp_path, saved_at):
    def run(seed, stop, checkpoints):
        torch.manual_seed(seed)
        loader = StatefulDataLoader(range(10), batch_size=2, shuffle=True)
        state = {"rng": stoker.RngState(), "loader": loader, "seen": []}
        checkpoints.restore(state)
        while len(state["seen"]) < stop:
            for batch in loader:
                state["seen"].append((batch.tolist(), torch.rand(()).item()))
                if len(state["seen"]) == saved_at:
                    checkpoints.save(saved_at, state).wait()
        return state["seen"]

    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert run(1, 15, checkpoints) == run(2, 15, checkpoints)


def test_a_loader_that_its_patch_does_not_fit_resumes_by_its_own_methods(tmp_path, monkeypatch):
    build = StatefulDataLoader._get_iterator
    monkeypatch.setattr(StatefulDataLoader, "_get_iterator", lambda *loader: build(loader[0]))
    patch = Patch("stateful_dataloader", tested_with="", without_it="loses this")
    patch.installer("torchdata.stateful_dataloader")(stateful_dataloader.check)
    monkeypatch.setattr(stateful_dataloader, "PATCH", patch)

    saved, resumed = StatefulDataLoader(range(4)), StatefulDataLoader(range(4))
    next(iter(saved))
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.warns(UserWarning, match="loses this.*takes other parameters"):
            checkpoints.save(1, {"loader": saved}).wait()
        checkpoints.restore({"loader": resumed})
    assert "_get_iterator" not in vars(resumed)
    assert [batch.item() for batch in resumed] == [1, 2, 3]
