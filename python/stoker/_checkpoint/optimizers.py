"""An optimizer's state keyed by parameter name, as DCP's `get_state_dict` keys it."""

import collections
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .modules import parameter_names
from .objects import Path, contents, is_instance, show


class Naming(NamedTuple):
    """What an optimizer's parameters are called. One that no module holds has its position."""

    prefix: str  # Makes the names unique in the whole state.
    groups: list[list[str | int]]


class ParameterIndex:
    """The modules and optimizers of a state."""

    def __init__(self, state: Any) -> None:
        self.modules: list[tuple[Path, nn.Module]] = []
        self.optimizers: list[Optimizer] = []
        for path, value in contents(state):
            if isinstance(value, nn.Module):
                self.modules.append((path, value))
            elif isinstance(value, Optimizer):
                self.optimizers.append(value)
        self._names = [
            (f"{show(path)}." if path else "", parameter_names(module))
            for path, module in self.modules
        ]

    def held(self) -> set[int]:
        """The identities of the modules' parameters."""
        return {identity for _, names in self._names for identity in names}

    def name(self, optimizer: Optimizer) -> Naming:
        wanted = {id(param) for param in parameters(optimizer)}
        owners = sorted(self._names, key=lambda owner: -len(wanted & owner[1].keys()))
        prefix, names = owners[0] if owners else ("", {})
        if any((wanted - names.keys()) & other.keys() for _, other in owners[1:]):
            prefix, names = "", {}
            for path, other in reversed(owners):
                names |= {identity: path + name for identity, name in other.items()}
        groups: list[list[str | int]] = []
        start = 0
        for group in optimizer.param_groups:
            groups.append([names.get(id(p), at) for at, p in enumerate(group["params"], start)])
            start += len(group["params"])
        return Naming(prefix, groups)


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def innermost(optimizer: Any) -> Any:
    """The optimizer that steps, inside Accelerate's or Lightning's wrapper."""
    if is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer") or is_instance(
        optimizer, "lightning.pytorch.core.optimizer", "LightningOptimizer"
    ):
        return innermost(optimizer.optimizer)
    return optimizer


def has_usual_form(optimizer: Optimizer, state: Any) -> bool:
    """Whether `state`, its state dict, lists its groups with parameters by number."""
    return (
        isinstance(state, dict)
        and isinstance(state.get("state"), dict)
        and isinstance(state.get("param_groups"), list)
        and [len(group.get("params", ())) for group in state["param_groups"]]
        == [len(group["params"]) for group in optimizer.param_groups]
    )


def numbers(state: dict[str, Any]) -> list[Any]:
    return [number for group in state["param_groups"] for number in group["params"]]


def with_names(state: dict[str, Any], naming: Naming) -> dict[str, Any]:
    names = dict(zip(numbers(state), (n for group in naming.groups for n in group), strict=True))
    return state | {
        "state": {names.get(number, number): item for number, item in state["state"].items()},
        "param_groups": [
            group | {"params": params}
            for group, params in zip(state["param_groups"], naming.groups, strict=True)
        ],
    }


def load(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict`, but for its casting of all state to the dtype of the parameter."""
    params = dict(zip(numbers(state), parameters(optimizer), strict=True))
    exact = {params.get(number, number): item for number, item in state["state"].items()}
    if (
        type(optimizer).load_state_dict is Optimizer.load_state_dict
        and not optimizer._optimizer_load_state_dict_pre_hooks
        and not optimizer._optimizer_load_state_dict_post_hooks
    ):
        # Its last line, without the casts and the search of every group for every parameter.
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
            own = {key: group[key] for key in ("params", "param_names") if key in group}
            group.clear()
            group.update(saved | own)
        restored = collections.defaultdict(dict, exact)
        optimizer.__setstate__({"state": restored, "param_groups": optimizer.param_groups})
        return
    optimizer.load_state_dict(state)
    for param, saved in exact.items():
        loaded = optimizer.state.get(param)
        if not (isinstance(saved, dict) and isinstance(loaded, dict)):
            continue
        for key, value in saved.items():
            cast = loaded.get(key)
            both = isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor)
            if both and cast.dtype == getattr(param, "dtype", None) != value.dtype:  # type: ignore[union-attr]
                loaded[key] = value.to(cast.device)  # type: ignore[union-attr]


def expected_copies(optimizer: Optimizer) -> int:
    """A guess at how many tensors like each parameter a new optimizer is going to keep."""
    defaults = optimizer.defaults
    if "betas" in defaults:
        return 3 if defaults.get("amsgrad") else 2
    return int(bool(defaults.get("momentum"))) + int("alpha" in defaults)
