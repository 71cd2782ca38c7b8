"""All that Stoker knows of PyTorch's private compiler interfaces.

`attach` checks each of them before it changes any. On a version where one differs, Stoker's graph
caches stand down with one warning; C++ kernels still come through `stoker-c++`.
"""

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from stoker._compile._graph_cache import GraphCache
from stoker._compile._import_hook import after_import

_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache"

# PyTorch's cache class, the kind of key that it gets here, and the config that turns it on.
_CACHES = [
    ("RemoteFxGraphCache", "fx-graph", "torch._inductor.config", "fx_graph_remote_cache"),
    (
        "RemoteAOTAutogradCache",
        "autograd",
        "torch._functorch.config",
        "enable_remote_autograd_cache",
    ),
    ("RemoteAutotuneCache", "autotune", "torch._inductor.config", "autotune_remote_cache"),
    ("RemoteDynamoPGOCache", "pgo", "torch._dynamo.config", "automatic_dynamic_remote_pgo"),
]

# Operators whose definitions ship with PyTorch, and so are covered by its version.
_OWN_NAMESPACES = frozenset(
    [
        "_c10d_functional",
        "_c10d_functional_autograd",
        "_dtensor",
        "_quantized",
        "aten",
        "c10d",
        "fsdp",
        "inductor",
        "mkl",
        "mkldnn",
        "onednn",
        "prim",
        "prims",
        "profiler",
        "quantized",
        "rngprims",
        "streams",
    ]
)


class _Differs(Exception):
    pass


def attach(compiler: str | None) -> None:
    """`compiler` is given if Inductor read its environment before Stoker had set it."""
    try:
        changes = _plan(compiler)
    except (AttributeError, ImportError, KeyError, _Differs) as difference:
        _stand_down(repr(difference))
        return
    for target, name, value in changes:
        setattr(target, name, value)
    after_import(_AUTOGRAD_CACHE, _guard_autograd_cache)


def _plan(compiler: str | None) -> list[tuple[object, str, object]]:
    remote_cache = importlib.import_module("torch._inductor.remote_cache")
    if "backend_override_cls" not in inspect.getsource(remote_cache.RedisRemoteCache):
        raise _Differs("RedisRemoteCache takes no other back end")
    changes: list[tuple[object, str, object]] = []
    for class_name, kind, config, switch in _CACHES:
        cache = getattr(remote_cache, class_name)
        changes.append((cache, "backend_override_cls", functools.partial(_backend, kind)))
        # Defaults, because a config that is merely set holds for one thread only. A cache that
        # the user has turned off stays off.
        if (entry := _config_entry(config, switch)).default is None:
            changes.append((entry, "default", True))
    if compiler is not None:
        for name, value in [("cpp.cxx", (None, compiler)), ("cpp_cache_precompile_headers", False)]:
            changes.append((_config_entry("torch._inductor.config", name), "default", value))
    return changes


def _config_entry(module: str, name: str) -> Any:
    entry = importlib.import_module(module)._config[name]
    if not hasattr(entry, "default"):
        raise _Differs(f"{module}.{name} has no default")
    return entry


_stood_down = False


def _stand_down(reason: str) -> None:
    global _stood_down  # noqa: PLW0603
    if not _stood_down:
        _stood_down = True
        warnings.warn(
            f"Stoker does not cache graphs on torch {torch.__version__}, whose compiler differs "
            f"from those it knows ({reason}). C++ kernels are still cached.",
            stacklevel=1,
        )


def _backend(kind: str) -> GraphCache:
    return GraphCache(kind, _vector_isa)


def _vector_isa() -> str | None:
    """What Inductor generates code for, which PyTorch's keys omit. None to cache nothing."""
    try:
        from torch._inductor.cpu_vec_isa import pick_vec_isa
        from torch._inductor.exc import InvalidCxxCompiler
    except ImportError as difference:
        _stand_down(repr(difference))
    if _stood_down:
        return None
    with contextlib.suppress(InvalidCxxCompiler):
        return str(pick_vec_isa())
    return "no compiler"


def _guard_autograd_cache() -> None:
    module: Any = importlib.import_module(_AUTOGRAD_CACHE)
    try:
        check_cacheable: Callable[[torch.fx.GraphModule], None] = module.check_cacheable
        bypass = module.BypassAOTAutogradCache
    except AttributeError as difference:
        _stand_down(repr(difference))
        return

    def check(graph: torch.fx.GraphModule) -> None:
        if reason := _why_not_cacheable(graph):
            raise bypass(reason)
        check_cacheable(graph)

    module.check_cacheable = check


def _why_not_cacheable(graph: torch.fx.GraphModule) -> str | None:
    # A rank that hit would skip the collectives that a rank which missed waits in.
    if getattr(torch._functorch.config, "_sync_decision_cross_ranks", False):
        return "ranks partition this graph together"
    if torch.compiler.config.cache_key_tag:
        return None
    # The key holds only an operator's name, so an edited gradient would hit the old one. The
    # FX graph cache, which sees the traced backward, still serves these graphs.
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            operator = getattr(node.target, "overloadpacket", node.target)
            if isinstance(operator, torch._ops.OpOverloadPacket):
                name = operator._qualified_op_name
                if name.partition("::")[0] not in _OWN_NAMESPACES:
                    return f"the key cannot see the code of {name}"
    return None
