"""Makes Stoker the remote cache for traced graphs and for generated code."""

from typing import Any

from stoker._compile.entries import Graphs
from stoker._patches.graphs import keys
from stoker._patches.patch import Patch
from stoker._patches.torch_settings import serve_remote_cache, setting

PATCH = Patch(__name__, tested_with="torch 2.14", without_it="does not cache graphs")


@PATCH.installer("torch._inductor.remote_cache")
def install(remote_cache: Any) -> None:
    generated = Graphs("fx-graph", counts_time=True)
    # The time to build an autograd entry includes that of its FX graphs, which count their own.
    traced = Graphs("autograd", counts_time=False)
    serve_remote_cache(
        remote_cache.RemoteFxGraphCache,
        setting("torch._inductor.config", "fx_graph_remote_cache"),
        lambda: generated if PATCH.is_on() and keys.are_sound() else None,
    )
    serve_remote_cache(
        remote_cache.RemoteAOTAutogradCache,
        setting("torch._functorch.config", "enable_remote_autograd_cache"),
        lambda: traced if keys.are_sound() else None,
    )
