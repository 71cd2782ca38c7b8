"""Training runs that are generated from a seed, out of the real classes of PyTorch and PEFT.

A seed chooses a `Recipe`: an optimizer, a scheduler, a layer, a data source and when to save. A
`Run` builds that recipe and trains it.
"""

import dataclasses
import inspect
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import optim as distributed_optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import stoker
from support.checkpoint.training import seed_everything

WIDTH, TOKENS, BATCHES = 6, 12, 14


def _subclasses(module, base):
    found = inspect.getmembers(module, inspect.isclass)
    return {n: c for n, c in found if issubclass(c, base) and c is not base and n[0] != "_"}


# Both are found by walking torch, so that a new release's are tested too.
OPTIMIZERS = _subclasses(torch.optim, torch.optim.Optimizer)
SCHEDULERS = _subclasses(lr_scheduler, lr_scheduler.LRScheduler) | {"SWALR": swa_utils.SWALR}


class Decay:
    """A schedule that is an object, whose attributes a scheduler saves."""

    def __init__(self):
        self.rate = 0.8 + random.random() / 10

    def __call__(self, step):
        return self.rate**step


def make_scheduler(name, optim):
    if name in ("SequentialLR", "ChainedScheduler"):
        parts = [make_scheduler(part, optim) for part in ("LinearLR", "ExponentialLR")]
        if name == "SequentialLR":
            return lr_scheduler.SequentialLR(optim, parts, milestones=[3])
        return lr_scheduler.ChainedScheduler(parts, optim)
    values = {
        "lr_lambda": Decay(),
        "gamma": 0.9,
        "step_size": 2,
        "milestones": [2, 5],
        "T_max": 5,
        "T_0": 3,
        "base_lr": 0.001,
        "max_lr": 0.02,
        "step_size_up": 2,
        "cycle_momentum": False,
        "total_steps": 50,
        "patience": 0,
        "swa_lr": 0.002,
    }
    wanted = inspect.signature(SCHEDULERS[name]).parameters
    return SCHEDULERS[name](optim, **{key: values[key] for key in wanted if key in values})


def _linear():
    return nn.Linear(WIDTH, WIDTH)


def _lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return peft.PeftModel(nn.Sequential(_linear(), nn.Tanh()), config)


def _fake_quantized():
    observer = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver
    quantize = torch.ao.quantization.FakeQuantize(observer, ch_axis=1)
    return nn.Sequential(_linear(), quantize)


LAYERS = {
    "linear": _linear,
    "batch norm": lambda: nn.Sequential(_linear(), nn.BatchNorm1d(WIDTH, momentum=None)),
    "weight norm": lambda: parametrizations.weight_norm(_linear()),
    "spectral norm": lambda: parametrizations.spectral_norm(_linear()),
    "orthogonal": lambda: parametrizations.orthogonal(_linear()),
    "old weight norm": lambda: nn.utils.weight_norm(_linear()),
    "old spectral norm": lambda: nn.utils.spectral_norm(_linear()),
    "pruned": lambda: prune.random_unstructured(_linear(), "weight", 0.3),
    "recomputed": lambda: checkpoint_wrapper(_linear()),
    "fake quantized": _fake_quantized,
    "lora": _lora,
}
# FSDP2 shards parameters, which the other layers' hooks and parametrizations do not expect.
_SHARDABLE = ("linear", "batch norm", "recomputed", "lora")
_SHARDED_OPTIMIZERS = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "NAdam", "Adamax")
DATA = ("drawn", "generator", "loader", "seeded loader", "distributed sampler")
MOMENTS = ("before the first step", "after a step", "mid-accumulation", "after evaluation")
PARALLELISMS = (
    "ddp",
    "ddp with fp16",
    "ddp with PowerSGD",
    "post-local SGD",
    "local steps",
    "ZeRO",
    "fsdp",
    "fsdp by layer",
)


@dataclasses.dataclass
class Recipe:
    """The choices that a seed makes. Consecutive seeds cycle through the first four fields."""

    parallelism: str | None
    optimizer: str
    scheduler: str
    layer: str
    data: str
    moment: str
    saved_at: int
    averaged: bool
    keeps_gradients: bool
    order: int

    @property
    def leaves_something_out(self):
        """Whether the run depends on something that is in no state dict."""
        loses_gradients = self.moment == "mid-accumulation" and not self.keeps_gradients
        return loses_gradients or self.parallelism in ("ddp with PowerSGD", "post-local SGD")

    @classmethod
    def of(cls, seed, parallel=False):
        choose = random.Random(seed)
        parallelism = PARALLELISMS[seed % len(PARALLELISMS)] if parallel else None
        optimizers, layers = sorted(OPTIMIZERS), list(LAYERS)
        if parallel:
            optimizers = [name for name in optimizers if name not in ("LBFGS", "SparseAdam")]
            layers.remove("recomputed")
        if parallel and parallelism.startswith("fsdp"):
            optimizers, layers = _SHARDED_OPTIMIZERS, _SHARDABLE
        moment = choose.choice(MOMENTS)
        data = choose.choice(DATA)
        if parallelism in ("ddp with PowerSGD", "post-local SGD"):
            # Stock PyTorch resumes neither these modes nor a loader exactly, so the two are never
            # combined.
            data = choose.choice(DATA[:2])
        middle = moment == "mid-accumulation"
        return cls(
            parallelism,
            optimizers[seed % len(optimizers)],
            sorted(SCHEDULERS)[seed % len(SCHEDULERS)],
            layers[seed % len(layers)],
            data,
            moment,
            0 if moment == MOMENTS[0] else 2 * choose.randint(1, 4) + middle,
            averaged=not parallel and choose.random() < 0.4,
            keeps_gradients=middle and (data in DATA[2:] or choose.random() < 0.5),
            order=choose.getrandbits(32),
        )


class Gradients:
    """What a script adds to its state in order to stop in the middle of an accumulation."""

    def __init__(self, model):
        self.params = list(model.parameters())

    def state_dict(self):
        return {"gradients": [param.grad for param in self.params]}

    def load_state_dict(self, state):
        for param, gradient in zip(self.params, state["gradients"], strict=True):
            param.grad = gradient


class Progress:
    def __init__(self):
        self.batch = self.epoch = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Run:
    """A recipe's objects. `seed` decides their initial values, and the recipe all the rest."""

    def __init__(self, recipe, seed):
        import torchmetrics

        self.recipe = recipe
        self.rank = dist.get_rank() if recipe.parallelism else 0
        seed_everything(seed)
        self.model = self._make_model()
        self.optim = self._make_optimizer()
        self.scheduler = make_scheduler(recipe.scheduler, self.optim)
        self.progress = Progress()
        options = {"sync_on_compute": False, "compute_with_cache": False}
        self.metrics = torchmetrics.MetricCollection(
            [torchmetrics.MeanMetric(**options), torchmetrics.CatMetric(**options)],
            compute_groups=False,
        )
        self.metrics.persistent(True)
        seed_everything(seed + 100 * self.rank)
        state = {
            "model": self.model,
            "optim": self.optim,
            "scheduler": self.scheduler,
            "metrics": self.metrics,
            "progress": self.progress,
        }
        if recipe.data != "drawn":
            state["data"] = self.data = self._make_data(seed + self.rank)
        if recipe.averaged:
            state["average"] = self.average = swa_utils.AveragedModel(_linear())
        if recipe.keeps_gradients:
            state["gradients"] = Gradients(self.model)
        keys = random.Random(recipe.order).sample(list(state), len(state))
        self.state = {key: state[key] for key in keys} | {"rng": stoker.RngState()}

    def _make_model(self):
        how = self.recipe.parallelism or ""
        embedding = nn.Embedding(TOKENS, WIDTH, sparse=self.recipe.optimizer == "SparseAdam")
        middle = LAYERS[self.recipe.layer]()
        model = nn.Sequential(embedding, middle, nn.Dropout(0.2), _linear())
        self.last = model[-1]
        if how.startswith("fsdp"):
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            if how == "fsdp by layer":
                fully_shard(middle, mesh=mesh)
            return fully_shard(model, mesh=mesh)
        if not how:
            return model
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        if how == "ddp with fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif how == "ddp with PowerSGD":
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif how == "post-local SGD":
            state = post_localSGD_hook.PostLocalSGDState(None, None, 0, False)
            model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        return model

    def _make_optimizer(self):
        name, cls = self.recipe.optimizer, OPTIMIZERS[self.recipe.optimizer]
        params = [param for param in self.model.parameters() if param.requires_grad]
        params = {"SparseAdam": params[:1], "Muon": [p for p in params if p.ndim == 2]}.get(
            name, params
        )
        groups = [{"params": params[:1], "lr": 0.02}, {"params": params[1:]}]
        groups = params if name in ("LBFGS", "SparseAdam") else groups
        values = {"lr": 0.01, "momentum": 0.9, "max_iter": 2}
        options = {key: values[key] for key in inspect.signature(cls).parameters if key in values}
        if self.recipe.parallelism == "ZeRO":
            return distributed_optim.ZeroRedundancyOptimizer(groups, cls, **options)
        optim = cls(groups, **options)
        if self.recipe.parallelism == "post-local SGD":
            return distributed_optim.PostLocalSGDOptimizer(optim, PeriodicModelAverager(3))
        return optim

    def _make_data(self, seed):
        generator = torch.Generator().manual_seed(seed)
        if self.recipe.data == "generator":
            return generator
        options = {"shuffle": True}
        if self.recipe.data == "seeded loader":
            options["generator"] = generator
        elif self.recipe.data == "distributed sampler":
            options = {"sampler": StatefulDistributedSampler(range(TOKENS), 1, 0, seed=self.rank)}
        return StatefulDataLoader(range(TOKENS), batch_size=4, **options)

    def _batches(self):
        while self.recipe.data in DATA[:2]:
            yield torch.randint(TOKENS, (4,), generator=getattr(self, "data", None))
        while True:
            if self.recipe.data == "distributed sampler":
                self.data.sampler.set_epoch(self.progress.epoch)
            yield from self.data
            self.progress.epoch += 1

    def _backward(self, tokens):
        loss = (self.model(tokens) - tokens[:, None] / TOKENS).square().mean()
        loss.backward()
        return loss

    def _train_on(self, tokens):
        """Accumulates one batch's gradients, and steps the optimizer after every second batch."""
        if self.recipe.parallelism == "local steps":
            with self.model.no_sync():
                loss = self._backward(tokens).item()
        else:
            loss = self._backward(tokens).item()
        self.progress.batch += 1
        if self.progress.batch % 2 == 0:
            if self.recipe.optimizer == "LBFGS":
                self.optim.step(lambda: self._backward(tokens))
            else:
                self.optim.step()
            self.model.zero_grad()
            self.scheduler.step(*[loss] * (self.recipe.scheduler == "ReduceLROnPlateau"))
            if self.recipe.averaged:
                self.average.update_parameters(self.last)
        self.metrics.update(torch.tensor([loss]))
        seen = [value.sum().item() for value in self.metrics.compute().values()]
        average = self.average.module.weight.sum().item() if self.recipe.averaged else 0
        return loss, *seen, average

    def train(self, save=None):
        """Trains to the end and returns each batch's results. It calls `save(state)` once."""
        results, batches = [], self._batches()
        resumed_at = self.progress.batch
        while self.progress.batch < BATCHES:
            if self.progress.batch == self.recipe.saved_at:
                if self.recipe.moment == "after evaluation" and not resumed_at:
                    with torch.no_grad():
                        self.model.eval()(torch.arange(4))
                    self.model.train()
                if save is not None:
                    save(self.state)
            results.append(self._train_on(next(batches)))
        return results
