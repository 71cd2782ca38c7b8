"""Whatever has saving or loading code of its own ends as `load_state_dict` of a copy leaves it."""

import argparse
import copy

import pytest
import torch
from support.checkpoint.exactness import assert_same, round_trip
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from stoker._checkpoint.restore import destinations

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:'set_vital")


def test_a_restore_that_finds_nothing_runs_none_of_the_states_code(tmp_path):
    calls = []

    class Layer(nn.Linear):
        def get_extra_state(self):
            calls.append("extra state")

    class Optimizer(torch.optim.Adam):
        def state_dict(self):
            calls.append("optimizer")

    class Pickled:
        def __getstate__(self):
            calls.append("getstate")

    class Stateful:
        def state_dict(self):
            calls.append("stateful")

        load_state_dict = state_dict

    model = Layer(2, 2)
    model.register_state_dict_pre_hook(lambda *_: calls.append("module hook"))
    plain = torch.optim.SGD(model.parameters())
    plain.register_state_dict_pre_hook(lambda *_: calls.append("optimizer hook"))
    state = {"model": model, "all": [Optimizer(model.parameters()), plain, Pickled(), Stateful()]}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(state) is None
    assert calls == []


class Rebinds:
    def __init__(self):
        self.initial = self.value = torch.zeros(2)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Clears(Rebinds):
    def __init__(self):
        self.initial, self.value = torch.zeros(2), torch.zeros(2)

    def load_state_dict(self, state):
        self.value.zero_().add_(state["value"])


class ClearingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.initial = torch.zeros(2)
        self.register_buffer("value", torch.zeros(2))

    def _load_from_state_dict(self, *arguments):
        self.value.zero_()
        super()._load_from_state_dict(*arguments)


class SetsState:
    def __init__(self):
        self.initial = self.value = torch.zeros(2)

    def __getstate__(self):
        return {"value": self.value}

    def __setstate__(self, state):
        self.value = state["value"]


@pytest.mark.parametrize("cls", [Rebinds, Clears, ClearingModule, SetsState])
def test_loading_code_is_never_handed_its_own_tensors(tmp_path, cls):
    saved, fresh = cls(), cls()
    saved.value = torch.tensor([3.0, 4.0])
    round_trip(tmp_path, {"it": saved}, {"it": fresh})
    assert (fresh.value.tolist(), fresh.initial.tolist()) == ([3, 4], [0, 0])


def test_a_copy_shares_no_memory_with_the_model_that_it_was_a_view_of(tmp_path):
    def build():
        model, watcher = nn.Linear(2, 1), Clears()
        watcher.value = model.weight.detach()[0]
        return {"model": model, "watcher": watcher}

    saved = build()
    assert_same(round_trip(tmp_path, saved, build())["model"].weight, saved["model"].weight)


def test_an_object_is_not_asked_for_its_state_in_order_to_load_one(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    saved, fresh, calls = Rebinds(), Rebinds(), []
    fresh.state_dict = lambda: calls.append("asked")
    round_trip(tmp_path, {"it": saved}, {"it": fresh})
    assert calls == []


class Everything:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_what_a_state_dict_holds_twice_is_one_again(tmp_path):
    current = [1]
    saved = Everything(current=current, stages={"first": current})
    fresh = round_trip(tmp_path, {"it": saved}, {"it": Everything()})["it"]
    assert fresh.current == [1]
    assert fresh.current is fresh.stages["first"]


class Notes(nn.Linear):
    def __init__(self, notes):
        super().__init__(1, 1)
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_what_layers_share_as_extra_state_is_one_again(tmp_path):
    saved = nn.Sequential(Notes(notes := {"calls": 3}), Notes(notes))
    model = nn.Sequential(Notes(notes := {}), Notes(notes))
    round_trip(tmp_path, {"model": saved}, {"model": model})
    assert model[0].notes is model[1].notes and model[0].notes == {"calls": 3}


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
@pytest.mark.parametrize("norms", [[0.5], {"mean": torch.ones(1)}])
def test_what_an_optimizers_groups_share_is_one_again(tmp_path, norms, order):
    def make(order, shared, own):
        model = nn.ParameterList([torch.ones(1) for _ in range(3)])
        groups = [{"params": [model[at]], "norms": shared if at < 2 else own} for at in order]
        return {"model": model, "optim": torch.optim.SGD(groups)}

    state = round_trip(tmp_path, make((0, 1, 2), norms, [7]), make(order, [], []))
    found = [state["optim"].param_groups[order.index(at)]["norms"] for at in range(3)]
    assert_same(found, [norms, norms, [7]])
    assert found[0] is found[1]


def test_groups_that_shared_a_setting_may_be_joined(tmp_path):
    model, tags = nn.Linear(1, 1), ["a"]
    apart = torch.optim.SGD([{"params": [param], "tags": tags} for param in model.parameters()])
    joined = torch.optim.SGD(model.parameters())
    round_trip(tmp_path, {"model": model, "optim": apart}, {"model": model, "optim": joined})
    assert joined.param_groups[0]["tags"] == ["a"]


def test_objects_in_a_state_dict_come_back_to_an_owner_that_has_none_yet(tmp_path):
    def model():
        tied = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        tied[2].weight = tied[0].weight
        tied.register_buffer("table", torch.rand(2), persistent=False)
        return tied.eval()

    saved = Everything(best=model(), noise=torch.Generator().manual_seed(3))
    fresh = Everything(best=None, noise=None)
    round_trip(tmp_path, {"it": saved, "model": model()}, {"it": fresh, "model": model()})
    assert_same(fresh.best.state_dict(), saved.best.state_dict())
    assert_same(fresh.best.table, saved.best.table)
    assert fresh.best[2].weight is fresh.best[0].weight
    assert not fresh.best.training
    assert_same(fresh.noise.get_state(), saved.noise.get_state())


class Resizes(nn.Module):
    def __init__(self, size=0):
        super().__init__()
        self.register_buffer("table", torch.arange(float(size)))

    def load_state_dict(self, state):
        self.table.resize_(state["table"].shape)
        super().load_state_dict(state)


def adopting(value=None):
    def adopt(layer, state, prefix, *_):
        layer.cache = state[f"{prefix}cache"]

    layer = nn.Linear(2, 2)
    layer.register_buffer("cache", value)
    layer.register_load_state_dict_pre_hook(adopt)
    return layer


class Scale(nn.Module):
    def __init__(self, version):
        super().__init__()
        self._version = version
        self.scale = nn.Parameter(torch.rand(2))

    def _load_from_state_dict(self, state, prefix, about, *rest):
        if about["version"] < self._version:
            state[f"{prefix}scale"] = state[f"{prefix}scale"].log()
        super()._load_from_state_dict(state, prefix, about, *rest)


def doubling():
    def double(layer, _):
        layer.weight.data *= 2

    layer = nn.Linear(2, 2)
    layer.register_load_state_dict_post_hook(double)
    return layer


def patched():
    layer = nn.Linear(2, 2)
    layer.load_state_dict = lambda state: nn.Linear.load_state_dict(
        layer, {key: -value for key, value in state.items()}
    )
    return layer


def concatenating(*values):
    import torchmetrics

    metric = torchmetrics.CatMetric()
    metric.persistent(True)
    for value in values:
        metric.update(value)
    return metric


def inside(layer):
    return nn.Sequential(nn.Linear(2, 2), layer)


ADAPTING = {
    "a resized buffer": (lambda: Resizes(5), Resizes),
    "a buffer that was None": (lambda: inside(adopting(torch.rand(3))), lambda: inside(adopting())),
    "an older version": (lambda: inside(Scale(1)), lambda: inside(Scale(2))),
    "the same version": (lambda: inside(Scale(2)), lambda: inside(Scale(2))),
    "a hook after loading": (doubling, doubling),
    "a patched method": (patched, patched),
    "renamed weights": (
        lambda: inside(nn.utils.weight_norm(nn.Linear(3, 2))),
        lambda: inside(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))),
    ),
    "a lazy layer": (lambda: inside(nn.BatchNorm1d(3)), lambda: inside(nn.LazyBatchNorm1d())),
    "a metric": (lambda: concatenating(1.0, 2.0), concatenating),
}


@pytest.mark.parametrize(("make_saved", "make"), ADAPTING.values(), ids=ADAPTING)
@pytest.mark.parametrize("as_dict", [False, True], ids=["module", "state dict"])
def test_a_modules_own_code_sees_what_was_saved(tmp_path, make_saved, make, as_dict):
    saved, stock = make_saved(), make()
    stock.load_state_dict(copy.deepcopy(saved.state_dict()))
    state = {"model": saved.state_dict() if as_dict else saved}
    restored = round_trip(tmp_path, state, {"model": make()})["model"]
    assert_same(restored.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", ["a buffer that was None", "an older version", "renamed weights"])
@pytest.mark.parametrize("wrap_saved", [False, True], ids=["wrapped now", "wrapped then"])
def test_a_modules_own_code_sees_the_same_through_wrappers(tmp_path, name, wrap_saved):
    def wrapped(model):
        model[1] = checkpoint_wrapper(model[1])
        return nn.DataParallel(model)

    make_saved, make = ADAPTING[name]
    saved, stock, fresh = make_saved(), make(), make()
    stock.load_state_dict(copy.deepcopy(saved.state_dict()))
    models = (wrapped(saved), fresh) if wrap_saved else (saved, wrapped(fresh))
    round_trip(tmp_path, *({"model": model} for model in models))
    assert_same(dict(fresh.state_dict()), dict(stock.state_dict()))


def test_only_layers_with_code_of_their_own_take_memory_for_a_copy(tmp_path, monkeypatch):
    new_tensor, copied = destinations._new_tensor, []

    def record(request):
        copied.append(".".join(request.path))
        return new_tensor(request)

    def build():
        return {"model": nn.Sequential(checkpoint_wrapper(nn.BatchNorm1d(2)), doubling())}

    monkeypatch.setattr(destinations, "_new_tensor", record)
    round_trip(tmp_path, build(), build())
    assert copied == ["model.1.weight", "model.1.bias"]


class Growing(nn.Linear):
    def __init__(self, rows):
        super().__init__(3, rows, bias=False)

    def load_state_dict(self, state):
        self.weight.data = torch.empty_like(state["weight"])
        super().load_state_dict(state)


@pytest.mark.parametrize("make", [nn.LazyLinear, Growing])
def test_a_model_that_takes_its_shape_on_loading_resumes_with_its_optimizer(tmp_path, make):
    def build(rows):
        model = make(rows if make is Growing else 2)
        return {"optim": torch.optim.Adam(model.parameters()), "model": model}

    def step(state):
        state["optim"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optim"].step()
        return state["model"].weight.tolist()

    step(saved := build(2))
    assert step(round_trip(tmp_path, saved, build(1))) == step(saved)


def test_batch_norm_takes_a_state_dict_from_before_it_counted_batches(tmp_path):
    early = dict(nn.BatchNorm1d(2).state_dict()) | {"bias": torch.ones(2)}
    del early["num_batches_tracked"]
    restored = round_trip(tmp_path, {"norm": early}, {"norm": nn.BatchNorm1d(2)})
    assert restored["norm"].bias.tolist() == [1, 1]


class Tuned(nn.Module):
    def __init__(self, adapters=1):
        super().__init__()
        self.base = nn.Linear(2, 2).requires_grad_(False)
        self.adapters = nn.ModuleList(nn.Linear(2, 2) for _ in range(adapters))

    def state_dict(self, **options):
        return {k: v for k, v in super().state_dict(**options).items() if "base" not in k}


def test_a_module_may_leave_out_its_frozen_weights_but_no_others(tmp_path):
    saved, fresh = Tuned(), Tuned()
    frozen = fresh.base.weight.clone()
    round_trip(tmp_path, {"model": saved}, {"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())
    assert torch.equal(fresh.base.weight, frozen)
    with pytest.raises(stoker.InvalidArgument, match=r"(?s)^model refused.*adapters\.1\.weight"):
        round_trip(tmp_path, {"model": saved}, {"model": Tuned(2)})


def test_loading_code_does_not_leave_a_meta_model_empty_in_silence(tmp_path):
    with pytest.raises(stoker.InvalidArgument, match=r"model\.weight: on the meta device"):
        round_trip(tmp_path, {"model": doubling()}, {"model": doubling().to("meta")})


def test_loading_code_does_not_round_weights_in_silence(tmp_path):
    with pytest.raises(stoker.InvalidArgument, match="cast=True converts it"):
        round_trip(tmp_path, {"model": doubling()}, {"model": doubling().half()})


def stepped(cls, steps):
    torch.manual_seed(steps)
    model = nn.Linear(3, 2)
    optim = cls(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.rand(3)).square().sum().backward()
        optim.step()
    return {"model": model, "optim": optim}


class Compressing(torch.optim.Adam):
    def state_dict(self):
        state = super().state_dict()
        halved = {n: s | {"exp_avg": s["exp_avg"].half()} for n, s in state["state"].items()}
        return state | {"state": halved}


class Resetting(torch.optim.Adam):
    def load_state_dict(self, state):
        for kept in self.state.values():
            kept["exp_avg"].zero_()
        super().load_state_dict(state)


class Nesting(torch.optim.Adam):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


def hooked(params, lr):
    optim = torch.optim.Adam(params, lr)
    optim.register_state_dict_post_hook(lambda _, state: state | {"scale": torch.tensor(0.5)})

    def scale(_, state):
        for kept in state["state"].values():
            kept["exp_avg"] *= state["scale"]

    optim.register_load_state_dict_pre_hook(scale)
    return optim


@pytest.mark.parametrize("cls", [Compressing, Resetting, Nesting, hooked])
@pytest.mark.parametrize("used_for", [0, 1])
def test_an_optimizers_own_code_sees_what_was_saved(tmp_path, cls, used_for):
    saved, stock = stepped(cls, 2), stepped(cls, used_for)
    stock["optim"].load_state_dict(copy.deepcopy(saved["optim"].state_dict()))
    restored = round_trip(tmp_path, saved, stepped(cls, used_for))
    assert_same(*(list(run["optim"].state.values()) for run in (restored, stock)))


class Raises(Rebinds):
    def state_dict(self):
        raise AttributeError("no position yet")


class RaisingModule(nn.Linear):
    state_dict = Raises.state_dict


class RaisingOptimizer(torch.optim.SGD):
    state_dict = Raises.state_dict


@pytest.mark.parametrize(
    "make", [Raises, lambda: RaisingModule(1, 1), lambda: RaisingOptimizer([torch.ones(1)])]
)
def test_an_error_in_saving_code_names_the_key_and_the_cause(tmp_path, make):
    with pytest.raises(stoker.InvalidArgument, match=r"^parts\.0 .*no position yet") as raised:
        round_trip(tmp_path, {"parts": [make()]}, {})
    assert type(raised.value.__cause__) is AttributeError


class LoadsEveryRank(torch.optim.SGD):
    def load_state_dict(self, state_dict_list, load_optimizer_states=True):
        super().load_state_dict(state_dict_list[0])


class NeedsMore(Rebinds):
    def load_state_dict(self, state, device):
        self.value = state["value"].to(device)


class Renames(nn.Linear):
    def state_dict(self):
        return {f"net.{key}": value for key, value in super().state_dict().items()}


@pytest.mark.parametrize(
    "make", [lambda: LoadsEveryRank([torch.ones(1)]), NeedsMore, lambda: Renames(1, 1)]
)
def test_what_could_never_be_loaded_is_refused_at_the_first_save(tmp_path, make):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in range(2):
            with pytest.raises(stoker.InvalidArgument, match=r"^it .* could not be restored"):
                checkpoints.save(step, {"it": make()})
    assert not list(tmp_path.glob("step-*"))


@pytest.mark.parametrize("template", ["none", "plain", "private"])
def test_a_tensor_keeps_its_attributes(tmp_path, template):
    def build(scale):
        codes, sparse = torch.full((2,), scale), torch.eye(2).to_sparse()
        codes.scale, codes.offsets, sparse.label = scale / 4, torch.full((1,), scale), str(scale)
        tensors = {"codes": codes, "more": [sparse]}
        return {"it": Everything(**tensors)} if template == "private" else tensors

    restored = round_trip(tmp_path, build(1), {} if template == "none" else build(2))
    restored = vars(restored["it"]) if template == "private" else restored
    assert_same(vars(restored["codes"]), {"scale": 0.25, "offsets": torch.tensor([1])})
    assert (restored["codes"].tolist(), restored["more"][0].label) == ([1, 1], "1")


def test_attributes_of_a_modules_parameters_are_no_part_of_its_state(tmp_path):
    saved = nn.Linear(1, 1)
    saved.weight.initialise = lambda: None
    assert vars(round_trip(tmp_path, {"m": saved}, {"m": nn.Linear(1, 1)})["m"].weight) == {}


def test_a_tensor_that_only_holds_a_place_is_replaced(tmp_path):
    zeros = torch.zeros(2)
    fresh = argparse.Namespace(initial=zeros, hidden=zeros, history=torch.empty(0))
    saved = argparse.Namespace(initial=torch.zeros(2), hidden=torch.ones(2), history=torch.rand(3))
    round_trip(tmp_path, {"it": saved}, {"it": fresh})
    assert_same(vars(fresh), vars(saved))


@pytest.mark.parametrize("saved_at", [(0, "start"), (1, 1), (1, 3), (1, "end")], ids=str)
@pytest.mark.parametrize("seeded", [False, True], ids=["own generator", "generator="])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.full)])
def test_a_loader_goes_on_in_the_unbroken_runs_order(tmp_path, saved_at, seeded, workers):
    def run(seed, checkpoints=None):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if seeded else None
        loader = StatefulDataLoader(
            range(8), batch_size=2, shuffle=True, generator=generator, num_workers=workers
        )
        state = {"loader": loader, "rng": stoker.RngState(), "epoch": 0, "seen": []}
        resumed = checkpoints is not None and checkpoints.restore(state) is not None

        def reach(place):
            if checkpoints is not None and not resumed and place == saved_at:
                checkpoints.save(0, state).wait()

        reach((0, "start"))
        if not state["seen"]:
            state["seen"].append(torch.rand(()).item())
        for epoch in range(state["epoch"], 4):
            for number, batch in enumerate(loader):
                state["seen"].append((batch.tolist(), torch.rand(()).item()))
                reach((epoch, number))
            state["epoch"] = epoch + 1
            reach((epoch, "end"))
        return state["seen"]

    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert run(1) == run(1, checkpoints) == run(2, checkpoints)
