"""Adds to the keys of graphs what PyTorch leaves out, or has a graph skip the cache.

`_compile/graph_key.py` says what that is. It is added to the object that PyTorch hashes, so
PyTorch's local caches get the right keys too.
"""

import contextvars
import functools
import inspect
from typing import Any

from stoker._compile import precompiled_header, ranks, toolchain
from stoker._compile.graph_key import GraphKey, devices
from stoker._patches.graphs import ddp_pieces, lazy_backward, lookups, stores
from stoker._patches.patch import Mismatch, Patch, expect

PATCH = Patch(__name__, tested_with="torch 2.14", without_it="does not cache graphs")

# What autograd has been given to compile the present graph with. PyTorch's key is not shown these.
_compilers = contextvars.ContextVar[tuple[object, ...]]("compilers", default=())


def are_sound() -> bool:
    """Whether all the patches are on that keep a hit equal to a fresh compile.

    If not, nothing is shared, and the local caches are as in stock PyTorch.
    """
    return PATCH.is_on() and lookups.PATCH.is_on() and stores.PATCH.is_on()


@PATCH.installer("torch._dynamo.backends.common")
def install_around_autograd(common: Any) -> None:
    compile_graph = expect(common.aot_module_simplified, "mod", "args", "fw_compiler")

    @functools.wraps(compile_graph)
    def note_compilers(*arguments: Any, **named: Any) -> Any:
        roles = "fw_compiler", "bw_compiler", "inference_compiler", "partition_fn"
        outer = _compilers.set(tuple(map(named.get, roles)))
        try:
            return compile_graph(*arguments, **named)
        finally:
            _compilers.reset(outer)

    common.aot_module_simplified = note_compilers


@PATCH.installer("torch._inductor.codecache")
def install(codecache: Any) -> None:
    details, bypass = codecache.FxGraphHashDetails, codecache.BypassFxGraphCache
    gather = expect(details.__init__, "self", "gm", "example_inputs")
    if details.__name__ not in inspect.unwrap(codecache.compiled_fx_graph_hash).__code__.co_names:
        raise Mismatch(f"graph keys are not made from {details.__name__}")

    def gather_more(self: Any, gm: Any, example_inputs: Any, *rest: Any, **named: Any) -> None:
        gather(self, gm, example_inputs, *rest, **named)
        if gm is None or not are_sound():
            return
        for_autograd = type(self) is not details  # The autograd cache's key is a subclass.
        reason: str | None = "this torch differs from those that Stoker knows"
        with PATCH.guard():
            reason = _add_to_key(self, gm, example_inputs, for_autograd)
        if reason:
            if not for_autograd:
                precompiled_header.expect_kernels(gm)
            raise bypass(reason)

    details.__init__ = gather_more


def _add_to_key(details: Any, graph: Any, inputs: Any, for_autograd: bool) -> str | None:
    """Returns why the graph must skip the cache, if it must."""
    if ranks.wait_for_each_other(ranks.LOWER + (ranks.PARTITION if for_autograd else [])):
        return "ranks compile this graph together"
    if for_autograd and not lazy_backward.PATCH.is_on():
        return lazy_backward.PATCH.failure
    decompositions = details.aot_config.decompositions if for_autograd else None
    try:
        if "cpu" in devices(graph, inputs):
            toolchain.start_probes()
        key = GraphKey(
            graph,
            inputs,
            toolchain.vector_isa,
            for_autograd=for_autograd,
            decompositions=decompositions,
            compilers=_compilers.get() if for_autograd else (),
        )
    except (RuntimeError, ValueError) as error:  # An unusual tensor may refuse any question.
        return f"the key cannot describe this graph: {error}"
    if reason := key.why_unsound():
        return reason
    if for_autograd and ddp_pieces.is_compiling_piece():
        key.facts["split for DDP"] = "yes"
    details.stoker = key.digest()
    lookups.expect_lookup(vars(details), key)
    return None
