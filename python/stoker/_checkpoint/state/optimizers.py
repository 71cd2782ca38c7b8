"""An optimizer's state keyed by parameter name, as DCP's `get_state_dict` keys it."""

import collections
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .modules import StateDicts, parameter_names
from .objects import Path, contents, is_instance, show


class Naming(NamedTuple):
    """What an optimizer's parameters are called. One that no module holds has its position."""

    prefix: str  # Makes the names unique in the whole state.
    groups: list[list[str | int]]


class ParameterIndex:
    """The modules and optimizers of a state, and the names that the modules give to parameters."""

    def __init__(self, state: Any, state_dicts: StateDicts) -> None:
        self.modules: list[tuple[Path, nn.Module]] = []
        self.optimizers: list[Optimizer] = []
        for path, value in contents(state):
            if isinstance(value, nn.Module):
                state_dicts.call_early(value)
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
        """Names the optimizer's parameters after the module that holds most of them.

        If they are spread over several modules, each name starts with its module's path instead.
        """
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
    groups = getattr(optimizer, "param_groups", ())  # A container of optimizers may have none.
    return [param for group in groups for param in group["params"]]


def innermost(optimizer: Any) -> Any:
    """The optimizer that steps, inside Accelerate's or Lightning's wrapper."""
    if is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer") or is_instance(
        optimizer, "lightning.pytorch.core.optimizer", "LightningOptimizer"
    ):
        return innermost(optimizer.optimizer)
    return optimizer


def is_zero_redundancy(optimizer: Any) -> bool:
    return is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def _is_stock(optimizer: Optimizer, method: str) -> bool:
    """Whether `state_dict` or `load_state_dict` is PyTorch's own, with no hook around it."""
    own = vars(optimizer)
    return (
        getattr(type(optimizer), method) is getattr(Optimizer, method)
        and method not in own
        and not own.get(f"_optimizer_{method}_pre_hooks")
        and not own.get(f"_optimizer_{method}_post_hooks")
    )


def is_plain(optimizer: Optimizer) -> bool:
    """Whether no code but PyTorch's takes part in saving and loading it."""
    return (
        _is_stock(optimizer, "state_dict")
        and _is_stock(optimizer, "load_state_dict")
        and type(optimizer).__setstate__.__module__.startswith("torch.optim.")
    )


def state_dict(optimizer: Any) -> Any:
    """`state_dict()`, except that a `ZeroRedundancyOptimizer` gives this rank's share.

    Its own method gives what was last consolidated, which may be stale, and only on one rank.
    """
    inner = innermost(optimizer)
    if not (is_zero_redundancy(inner) and type(inner).state_dict.__module__.startswith("torch.")):
        return optimizer.state_dict()
    share = inner.optim.state if hasattr(inner, "optim") else {}
    kept = {at: share[param] for at, param in enumerate(parameters(inner)) if param in share}
    return Optimizer.state_dict(inner) | {"state": kept}


def has_usual_form(optimizer: Optimizer, state: Any) -> bool:
    """Whether `state`, its state dict, lists its groups with parameters by number."""
    return (
        isinstance(state, dict)
        and isinstance(state.get("state"), dict)
        and isinstance(groups := state.get("param_groups"), list)
        and all(isinstance(group, dict) and "params" in group for group in groups)
        and [len(group["params"]) for group in groups]
        == [len(group["params"]) for group in getattr(optimizer, "param_groups", ())]
    )


def can_be_named(optimizer: Optimizer, state: Any) -> bool:
    """Whether `state` can be saved by parameter name, and be numbered again as it was."""
    if not has_usual_form(optimizer, state):
        return False
    return is_plain(optimizer) or (
        type(state) is dict and numbers(state) == list(range(len(parameters(optimizer))))
    )


def numbers(state: dict[str, Any]) -> list[Any]:
    """The numbers by which an optimizer's state dict refers to its parameters, in order."""
    return [number for group in state["param_groups"] for number in group["params"]]


def with_names(state: dict[str, Any], naming: Naming) -> dict[str, Any]:
    """The state dict with each parameter's name in place of its number."""
    names = dict(zip(numbers(state), (n for group in naming.groups for n in group), strict=True))
    return state | {
        "state": {names.get(number, number): item for number, item in state["state"].items()},
        "param_groups": [
            group | {"params": params}
            for group, params in zip(state["param_groups"], naming.groups, strict=True)
        ],
    }


def _by_parameter(optimizer: Optimizer, state: dict[str, Any]) -> dict[Any, Any]:
    params = dict(zip(numbers(state), parameters(optimizer), strict=False))
    return {params.get(number, number): item for number, item in state["state"].items()}


def load_plain(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """What `load_state_dict` does to a plain optimizer, without rounding its state.

    That method casts all state to the dtype of the parameter, and searches every group for every
    parameter.
    """
    restored = collections.defaultdict(dict, _by_parameter(optimizer, state))
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        own = {key: group[key] for key in ("params", "param_names") if key in group}
        group.clear()
        group.update(saved | own)
    optimizer.__setstate__({"state": restored, "param_groups": optimizer.param_groups})


def load_by_its_own_code(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Calls `load_state_dict`, and undoes PyTorch's rounding of state to the parameter's dtype."""
    # An optimizer with saving code of its own may have narrowed its state on purpose, so the dtype
    # that was saved is put back only for the others.
    kept = _by_parameter(optimizer, state) if _is_stock(optimizer, "state_dict") else {}
    unrounded = [
        (param, key, value)
        for param, saved in kept.items()
        if isinstance(param, torch.Tensor) and isinstance(saved, dict)
        for key, value in saved.items()
        if isinstance(value, torch.Tensor) and value.dtype != param.dtype
    ]
    optimizer.load_state_dict(state)
    for param, key, value in unrounded:
        loaded = optimizer.state.get(param, {}).get(key)
        is_cast = isinstance(loaded, torch.Tensor) and loaded.dtype == param.dtype
        if is_cast and torch.equal(loaded, value.to(loaded.device, loaded.dtype)):
            optimizer.state[param][key] = value.to(loaded.device)


def expected_copies(optimizer: Optimizer) -> int:
    """A guess at how many tensors like each parameter a new optimizer is going to keep."""
    defaults = vars(optimizer).get("defaults", {})
    if "betas" in defaults:
        return 3 if defaults.get("amsgrad") else 2
    return int(bool(defaults.get("momentum"))) + int("alpha" in defaults)
