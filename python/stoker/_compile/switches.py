"""Finds torch's global switches by walking it, so that a new version's are keyed with no edit."""

from __future__ import annotations

import functools
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._config_module import ConfigModule

# These switches cannot change a compiled graph, and are left out because they differ between runs
# of one job or cannot be described. Inductor's config module has such a list of its own.
_IRRELEVANT = re.compile(
    r"""
    torch\.(compiler|_dynamo)\.config\.(
        # Where logs, profiles and reproductions go, and what is left out of logs.
        base_dir | debug_dir_root | log_file_name | verbose | job_id | pt2_compile_id_prefix
        | pgo_extra_\w+ | automatic_dynamic_\w+_pgo | \w+_logg(ing_functions|er_methods)
        # What Dynamo traces, and when. The graph shows the outcome.
        | \w*traceable_tensor_subclasses | skipfiles_inline_module_allowlist
        | \w*(recompile|cache_size)_limit
    )
    | torch\._functorch\.config\.enable_remote_autograd_cache
    # Lists of the names of other settings.
    | .*\._(save_config_ignore|cache_config_ignore_prefix)
    # The first two count only for a graph with C++ kernels, whose key has them.
    | torch\._C\.(get_num_threads | get_num_interop_threads | _get_thread_name | _get_warnAlways)
    | torch\.backends\.(cuda\.cufft_plan_cache | python_native | \w+\.[A-Z_]+)\b.*
    # Where caches and logs go, and how compiles are run.
    | \$\w*(CACHE|_DIR|_FILE|_OUT|REDIS|THREADS|WORKER|TIMEOUT)\w*
    """,
    re.VERBOSE,
)

# Some variables are read where they are used, and never pass through a config module.
_VARIABLE = re.compile(r"(TORCHINDUCTOR|INDUCTOR|TORCHDYNAMO)_\w+|TENSORIFY_\w+|PYTORCH_\w+_LIMIT")


def switches() -> Iterator[tuple[str, object]]:
    """Yields the name and present value of each switch."""
    modules = _loaded_modules(len(sys.modules))
    for module in modules:
        if isinstance(module, ConfigModule):
            yield from _settings(module)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some getters are deprecated.
        for module in modules:
            if not isinstance(module, ConfigModule):
                yield from _attributes(module.__name__, module)
        for name, getter in _native_getters():
            yield name, _value_or_error(getter)
    for name, value in sorted(os.environ.items()):
        if _VARIABLE.fullmatch(name) and _matters(f"${name}"):
            yield f"${name}", value
    # `torch.backends.python_native` keeps its switches here, behind methods that import compilers.
    registry = sys.modules.get("torch._native.registry")
    yield "torch.backends.python_native", getattr(registry, "_filter_state", None)
    # `set_flush_denormal` changes how constants are folded. It has no getter, so this tries it.
    yield "denormals", sys.float_info.min / 2 != 0


@functools.cache
def _matters(name: str) -> bool:
    return not _IRRELEVANT.fullmatch(name)


@functools.lru_cache(maxsize=1)
def _loaded_modules(_count: int) -> list[types.ModuleType]:
    """Lists config modules and back ends. `_count` is the number imported, and renews the list."""
    found = {
        name: module
        for name, module in sys.modules.copy().items()
        if name.startswith("torch.") and not name.startswith("torch.testing.")
        if isinstance(module, ConfigModule) or name.split(".")[1] == "backends"
    }
    return [found[name] for name in sorted(found)]


def _settings(module: Any) -> Iterator[tuple[str, object]]:
    # `save_config_portable` would miss a list or dict that has been changed in place.
    ignored = list(getattr(module, "_cache_config_ignore_prefix", []))
    ignored += getattr(module, "_cache_config_factory_keys", [])  # PyTorch keys these itself.
    names = [name for name in module._config if not _matters(f"{module.__name__}.{name}")]
    for name, value in module._get_dict(ignored_keys=names, ignored_prefixes=ignored).items():
        yield f"{module.__name__}.{name}", value


def _attributes(path: str, owner: object) -> Iterator[tuple[str, object]]:
    """Yields the switches of a back end, and of parts such as `torch.backends.mkldnn.matmul`."""
    # Many back ends are wrappers with properties, around the real module `m`. Some of their parts
    # have `fp32_precision` only through `__getattr__`.
    names = {*vars(type(owner)), *vars(getattr(owner, "m", owner)), "fp32_precision"}
    for name in sorted(names):
        if name.startswith("__") or not _matters(f"{path}.{name}"):
            continue
        value = _value_or_error(functools.partial(getattr, owner, name, None))
        if isinstance(value, bool | int | float | str):
            yield f"{path}.{name}", value
        elif isinstance(value, types.ModuleType) or callable(value):
            continue  # `switches` visits each module by itself.
        elif type(value).__module__.startswith("torch.backends"):
            yield from _attributes(f"{path}.{name}", value)


@functools.cache
def _native_getters() -> list[tuple[str, Callable[[], object]]]:
    """Most of the back ends' switches live in C++, with no attribute that leads to them."""
    getters = []
    for name, function in sorted(vars(torch._C).items()):
        found = re.fullmatch(r"(_?)(?:get|is)_(\w+)", name)
        if not found or not _matters(f"torch._C.{name}"):
            continue
        if name.endswith("_enabled") or hasattr(torch._C, "{}set_{}".format(*found.groups())):
            getters.append((f"torch._C.{name}", function))
    return getters


def _value_or_error(getter: Callable[[], object]) -> object:
    """A getter may need an argument, or refuse to sum up switches that disagree."""
    try:
        return getter()
    except (RuntimeError, TypeError) as error:
        return type(error).__name__
