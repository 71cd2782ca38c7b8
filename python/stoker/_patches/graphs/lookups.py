"""Offers PyTorch every variant of a graph that Stoker holds, until one's shape guards pass.

PyTorch reads one entry for a key from a remote cache, so a run that needs the graph for two sets of
shapes would never hit both. This is also the first place that knows both the hash of a key and what
it was made of, which `stores` and `stoker cache explain` need.
"""

import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

from stoker._compile import explanation, precompiled_header
from stoker._compile.entries import Graphs
from stoker._compile.graph_key import GraphKey
from stoker._patches.graphs import stores
from stoker._patches.patch import Patch, expect

PATCH = Patch(__name__, tested_with="torch 2.14", without_it="does not cache graphs")

_next_lookup = threading.local()


def expect_lookup(torchs_parts: Mapping[str, object], ours: GraphKey) -> None:
    """Says what the key is made of that this thread will look up next."""
    _next_lookup.parts = torchs_parts, ours


@PATCH.installer("torch._inductor.codecache")
def install(codecache: Any) -> None:
    guarded = codecache.GuardedCache
    load = expect(guarded.iterate_over_candidates.__func__, "cls", "local", "remote_cache", "key")

    def candidates(cls: Any, local: bool, remote_cache: Any, key: str) -> Iterator[Any]:
        torchs_parts, ours = vars(_next_lookup).pop("parts", ({}, None))
        if ours:
            stores.require(key, ours.assumptions)
        graphs = getattr(remote_cache, "backend", None)
        if not isinstance(graphs, Graphs):
            yield from load(cls, local, remote_cache, key)
            return
        yield from load(cls, local, None, key)
        variants: Iterator[bytes] = iter(())
        with PATCH.guard():
            fields = explanation.fields(torchs_parts, ours) if ours else []
            variants = graphs.variants(remote_cache._get_key(key), fields)
        for data in variants:
            # Each variant poses as a remote cache with one entry, so that PyTorch's own code
            # unpickles it, and passes over one that will not load.
            entry = types.SimpleNamespace(get=lambda _, data=data: remote_cache.serde.decode(data))
            yield from load(cls, False, entry, key)
        # PyTorch stops asking at a hit, so only a miss gets here.
        precompiled_header.expect_kernels(torchs_parts.get("gm"))

    guarded.iterate_over_candidates = classmethod(candidates)
