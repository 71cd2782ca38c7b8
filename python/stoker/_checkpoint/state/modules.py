"""A module's state under names that do not depend on how the module is wrapped."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

# These wrappers take their names out of a state dict themselves, and put them back to load one.
_HIDDEN_WRAPPERS = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPER_NAMES = ("_orig_mod", *_HIDDEN_WRAPPERS)
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class StateDicts:
    """Calls each module's `state_dict()` once, however many parts of a walk depend on the call.

    The call can change which parameters a module holds: FSDP2 puts the shards back in place of
    the parameters that a forward pass had gathered.
    """

    def __init__(self) -> None:
        self._called: set[int] = set()
        self._waiting: dict[int, Any] = {}

    def call_early(self, module: nn.Module) -> None:
        """Calls `state_dict()` now, for its side effects, and keeps the result for `take`."""
        if id(module) not in self._called:
            with contextlib.suppress(Exception):  # `take` raises it again, where the key is known.
                self._waiting[id(module)] = self.take(module)

    def take(self, module: nn.Module) -> Any:
        """The state dict, with the parameters themselves wherever the module gives them."""
        self._called.add(id(module))
        if id(module) in self._waiting:
            return self._waiting.pop(id(module))
        with torch.no_grad():
            if type(module).state_dict is nn.Module.state_dict and "state_dict" not in vars(module):
                return module.state_dict(keep_vars=True)
            return module.state_dict()


def submodules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields each layer with the prefix of its keys. A layer that stands twice is given twice."""
    stack = [("", module)]
    while stack:
        prefix, current = stack.pop()
        yield prefix, current
        if current._modules:
            children = reversed(current._modules.items())
            stack.extend((f"{prefix}{name}.", sub) for name, sub in children if sub is not None)


def unwrapped_names(module: nn.Module, names: list[str]) -> list[str]:
    """`names` without what DDP, FSDP, `torch.compile` and activation checkpointing add."""
    joined = "\n".join(names)
    if "module" not in joined and "_orig_mod" not in joined:
        return names
    wrapped = {
        _without_wrapper_names(f"{prefix}module")
        for prefix, sub in submodules(module)
        if isinstance(sub, _PARALLEL)
    }
    result = []
    for name in names:
        parts = _without_wrapper_names(name).split(".")
        kept = (
            part
            for at, part in enumerate(parts, 1)
            if part != "module" or ".".join(parts[:at]) not in wrapped
        )
        result.append(".".join(kept))
    return result


def _without_wrapper_names(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def unwrapped_layers(module: nn.Module) -> dict[str, str]:
    """The unwrapped name of each layer, by its name in `module`. A wrapper precedes its inside."""
    layers = [prefix[:-1] for prefix, _ in submodules(module)]
    return dict(zip(layers, unwrapped_names(module, layers), strict=True))


def wrapped_names(module: nn.Module, names: list[str]) -> list[str]:
    """Undoes `unwrapped_names`, also for entries that `module` does not have yet."""
    layers = {plain: layer for layer, plain in unwrapped_layers(module).items()}
    result = []
    for name in names:
        owner = name.rpartition(".")[0]
        while owner not in layers:
            owner = owner.rpartition(".")[0]
        parts = [part for part in layers[owner].split(".") if part not in ("", *_HIDDEN_WRAPPERS)]
        result.append(".".join([*parts, name[len(owner) :].removeprefix(".")]))
    return result


def parameter_names(module: nn.Module) -> dict[int, str]:
    """Each parameter's first name, by the parameter's identity."""
    names: dict[int, str] = {}
    for prefix, sub in submodules(module):
        for name, param in sub._parameters.items():
            if param is not None:
                names.setdefault(id(param), prefix + name)
    return dict(zip(names, unwrapped_names(module, list(names.values())), strict=True))


def replicated_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that DDP keeps equal on every rank of the job."""
    return [
        param
        for _, sub in submodules(module)
        if isinstance(sub, nn.parallel.DistributedDataParallel)
        and dist.get_world_size(sub.process_group) == dist.get_world_size()
        for prefix, layer in submodules(sub.module)
        for name, param in layer._parameters.items()
        if param is not None and prefix + name not in sub.parameters_to_ignore
    ]


def changed_by_forward(module: nn.Module) -> set[int]:
    """The identities of parameters that a forward pass renormalises in place."""
    return {
        id(param)
        for _, sub in submodules(module)
        if vars(sub).get("max_norm") is not None
        for param in sub.parameters()
    }
