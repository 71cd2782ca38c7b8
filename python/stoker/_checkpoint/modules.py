"""A module's state under names that do not depend on how the module is wrapped."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def live_state(module: nn.Module) -> dict[str, Any]:
    """`state_dict()`, with the parameters themselves wherever the module gives them."""
    with torch.no_grad():
        if type(module).state_dict is nn.Module.state_dict:
            return module.state_dict(keep_vars=True)
        return module.state_dict()


def submodules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module under each of its prefixes, which end in a dot."""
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
        for name, param in sub.module.named_parameters()
        if name not in sub.parameters_to_ignore
    ]


def changed_by_forward(module: nn.Module) -> set[int]:
    """The identities of parameters that a forward pass renormalises in place."""
    return {
        id(param)
        for _, sub in submodules(module)
        if vars(sub).get("max_norm") is not None
        for param in sub.parameters()
    }


def loads_by_copying(module: nn.Module) -> bool:
    """Whether `load_state_dict` would do nothing but copy into what `live_state` returned.

    Restore then leaves it out, as its time grows with the square of the number of layers.
    """
    if type(module).load_state_dict is not nn.Module.load_state_dict:
        return False
    for _, sub in submodules(module):
        if sub._load_state_dict_pre_hooks or sub._load_state_dict_post_hooks:
            return False
        if sub._state_dict_hooks or not _has_stock_methods(type(sub)):
            return False
    return True


def _has_stock_methods(cls: type[nn.Module]) -> bool:
    return (
        cls.state_dict is nn.Module.state_dict
        and cls._save_to_state_dict is nn.Module._save_to_state_dict
        and cls.set_extra_state is nn.Module.set_extra_state
        and cls._load_from_state_dict.__module__.startswith("torch.nn.modules.")
    )


def resizes_on_load(module: nn.Module, name: str) -> bool:
    """Whether `name` belongs to a layer with its own loading code, as an observer's buffers do."""
    owner, _, attribute = name.rpartition(".")
    try:
        sub = module.get_submodule(owner)
    except AttributeError:
        return False
    stock = type(sub)._load_from_state_dict.__module__.startswith("torch.nn.modules.")
    return not stock and attribute in sub._buffers
