"""Finds the layers of a module that have saving or loading code of their own.

Loading any other layer only copies each entry of a state dict into the tensor of that name.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .modules import submodules, unwrapped_names

_SAVING_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_METHODS = frozenset((*_SAVING_METHODS, *_LOADING_METHODS))
# The hooks of these packages reshard parameters or rename keys, and change no value.
_WRAPPER_PACKAGES = (
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed.algorithms._checkpoint.",
)


class OwnCode(NamedTuple):
    """The layers that have saving code and loading code of their own.

    Each is given by the prefix of its unwrapped keys, which ends in a dot unless it is empty.
    """

    saving: tuple[str, ...]
    loading: tuple[str, ...]
    hooked: bool  # Whether any layer has a hook, be it only a wrapper's.

    def covers(self, name: Any) -> bool:
        """Whether the entry `name` of the state dict is made or loaded by such code."""
        return str(name).startswith(self.loading) or str(name).startswith(self.saving)


def own_code(module: nn.Module) -> OwnCode:
    saving, loading, hooked = [], [], False
    overridden: Callable[[type], frozenset[str]] = functools.cache(_overridden)
    for prefix, sub in submodules(module):
        methods = overridden(type(sub))
        if not _METHODS.isdisjoint(vars(sub)):
            methods = methods | (_METHODS & vars(sub).keys())
        on_save = sub._state_dict_pre_hooks, sub._state_dict_hooks
        on_load = sub._load_state_dict_pre_hooks, sub._load_state_dict_post_hooks
        if not (methods or any(on_save) or any(on_load)):
            continue
        hooked = True
        if methods.intersection(_SAVING_METHODS) or _has_own_hook(on_save):
            saving.append(prefix)
        if methods.intersection(_LOADING_METHODS) or _has_own_hook(on_load):
            loading.append(prefix)
    return OwnCode(
        tuple(unwrapped_names(module, saving)), tuple(unwrapped_names(module, loading)), hooked
    )


def _overridden(cls: type) -> frozenset[str]:
    # The normalisation layers override loading only to accept what early releases saved.
    return frozenset(
        name for name in _METHODS if not _comes_from(getattr(cls, name), ("torch.nn.modules.",))
    )


def _has_own_hook(tables: tuple[Any, ...]) -> bool:
    hooks = (hook for table in tables for hook in table.values())
    return not all(_comes_from(getattr(hook, "hook", hook), _WRAPPER_PACKAGES) for hook in hooks)


def _comes_from(function: Any, packages: tuple[str, ...]) -> bool:
    """Whether one of `packages` defined it. `functools.wraps` would make `__module__` lie."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(packages)


def registered(module: nn.Module) -> dict[str, Any]:
    """The parameters and persistent buffers that stock loading fills, by unwrapped name."""
    found = {
        prefix + name: tensor
        for prefix, sub in submodules(module)
        for table in (sub._parameters, sub._buffers)
        for name, tensor in table.items()
        if tensor is not None and name not in sub._non_persistent_buffers_set
    }
    return dict(zip(unwrapped_names(module, list(found)), found.values(), strict=True))
