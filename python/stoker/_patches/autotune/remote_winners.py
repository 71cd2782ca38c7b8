"""Makes Stoker the remote cache for the best configurations of Triton kernels.

The first configuration that is stored for a kernel stays, and is called the winner.
"""

from typing import Any

from stoker._compile.entries import Entries
from stoker._patches.patch import Patch
from stoker._patches.torch_settings import serve_remote_cache, setting

PATCH = Patch(__name__, tested_with="torch 2.14", without_it="does not share autotune results")


@PATCH.installer("torch._inductor.remote_cache")
def install(remote_cache: Any) -> None:
    switch = setting("torch._inductor.config", "autotune_remote_cache")
    serve_remote_cache(remote_cache.RemoteAutotuneCache, switch, lambda: Entries("autotune"))


def rival_winner(cache: Any) -> bytes | None:
    """Another process's configuration, if it beat the one that this `AutotuneCache` saved last."""
    backend = cache.remote_cache and cache.remote_cache[0].backend
    return backend.winner if isinstance(backend, Entries) else None
