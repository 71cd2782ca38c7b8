"""Refuses, when a state is first saved, the objects that no restore could bring back."""

import contextlib
import inspect
from typing import Any

import torch
from torch import nn

from stoker import InvalidArgument
from stoker._checkpoint.state import modules, optimizers
from stoker._checkpoint.state.module_code import own_code, registered
from stoker._checkpoint.state.objects import show

from .capture import Capture


def check(capture: Capture) -> None:
    added = {path for path, _ in capture.added}
    for path, stateful, state in capture.statefuls:
        reason = _why_not(stateful, state)
        if reason is None and path in added:
            reason = _why_not_made(stateful, capture)
        if reason is not None:
            raise InvalidArgument(
                f"{show(path)} ({type(stateful).__qualname__}) could not be restored, so it was "
                f"not saved: {reason}"
            )


def _why_not(stateful: Any, state: Any) -> str | None:
    """Why `stateful` could not load `state`, which it has just given, or None."""
    if isinstance(stateful, torch.Generator):
        return None
    inner = optimizers.innermost(stateful)
    if optimizers.is_zero_redundancy(inner) and inner._overlap_with_ddp:
        return "with overlap_with_ddp=True, a new one takes no state until it has taken steps"
    if reason := _needs_other_arguments(inner.load_state_dict):
        return f"{reason}; wrap it in an object whose load_state_dict takes what state_dict gave"
    if isinstance(stateful, nn.Module) and isinstance(state, dict):
        return _has_entry_that_nothing_loads(stateful, state)
    return None


def _why_not_made(stateful: Any, capture: Capture) -> str | None:
    """Why a restore could not make this object, which a restart's state will lack, or None."""
    if isinstance(stateful, torch.Generator) and stateful.device.type == "cpu":
        return None
    obstacle = "only a module can be made anew"
    if isinstance(stateful, nn.Module):
        others = [module for _, module in capture.index.modules if module is not stateful]
        in_use = {id(param) for module in others for param in module.parameters()}
        in_use |= {id(p) for each in capture.index.optimizers for p in optimizers.parameters(each)}
        if in_use.isdisjoint(map(id, stateful.parameters())):
            return None
        obstacle = "a new one would not share its parameters with the rest of the state"
    return (
        f"it was not in the state at the start, and {obstacle}; put it there before restore, or "
        "put its state_dict() there instead"
    )


def _needs_other_arguments(load: Any) -> str | None:
    with contextlib.suppress(ValueError):  # A method that is written in C may have no signature.
        signature = inspect.signature(load)
        try:
            bound = signature.bind(None)
        except TypeError:
            return f"its load_state_dict{signature} cannot be called with a state dict alone"
        # DeepSpeed's ZeRO optimizers give one rank's state dict, and load a list of every rank's.
        if "state_dict_list" in bound.arguments:
            return "its load_state_dict takes a list of all ranks' state dicts"
    return None


def _has_entry_that_nothing_loads(module: nn.Module, state: dict[Any, Any]) -> str | None:
    code = own_code(module)
    if not code.saving:
        return None
    known = registered(module)
    for name in modules.unwrapped_names(module, list(state)):
        if name not in known and not name.startswith(code.loading):
            return (
                f"its state_dict has {name}, which is no parameter or buffer of it, and it has no "
                "code to load that; give it a load_state_dict that undoes its state_dict"
            )
    return None
