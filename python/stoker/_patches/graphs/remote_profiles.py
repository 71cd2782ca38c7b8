"""Makes Stoker the remote cache for Dynamo's profiles, which say what sizes proved dynamic."""

from typing import Any

from stoker._compile import ranks
from stoker._compile.entries import Entries, Fields
from stoker._patches.patch import Patch
from stoker._patches.torch_settings import serve_remote_cache, setting

PATCH = Patch(
    __name__, tested_with="torch 2.14", without_it="does not share profiles of dynamic sizes"
)


@PATCH.installer("torch._inductor.remote_cache")
def install(remote_cache: Any) -> None:
    switch = setting("torch._dynamo.config", "automatic_dynamic_remote_pgo")
    serve_remote_cache(remote_cache.RemoteDynamoPGOCache, switch, _Profiles)


class _Profiles(Entries):
    """A profile decides when a rank recompiles, so ranks that recompile together get none."""

    def __init__(self) -> None:
        super().__init__("pgo", mutable=True)

    def get(self, key: str, fields: Fields | None = None) -> bytes | None:
        return None if ranks.wait_for_each_other(ranks.RECOMPILE) else super().get(key, fields)
