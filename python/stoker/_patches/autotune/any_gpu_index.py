"""Keys a Triton kernel's best configuration by the kernel's text, less the GPU's index.

PyTorch keys it by the name of the kernel's file, which differs for each GPU of a node. The GPU's
other properties are in the text, and so stay in the key.
"""

import functools
from typing import Any

import torch

from stoker._compile import kernel_source
from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__, tested_with="torch 2.14", without_it="tunes a kernel once for each GPU of a node"
)

# The digest is kept in the kernel's metadata, since a graph that hits brings that but not the file.
_DIGEST = "stoker_source_digest"


@PATCH.installer("torch._inductor.runtime.autotune_cache")
def install(autotune_cache: Any) -> None:
    create = expect(autotune_cache.AutotuneCache.create, "inductor_meta", "filename")

    @functools.wraps(create)
    def create_for_any_gpu(inductor_meta: Any, filename: str, *rest: Any, **named: Any) -> Any:
        cache = create(inductor_meta, filename, *rest, **named)
        with PATCH.guard():
            digest = kernel_source.digest(filename) or inductor_meta.get(_DIGEST)
            if digest and cache and cache.remote_cache:
                inductor_meta[_DIGEST] = digest
                key = f"{digest}:{torch.compiler.config.cache_key_tag}"
                cache.remote_cache = cache.remote_cache[0], key
        return cache

    autotune_cache.AutotuneCache.create = staticmethod(create_for_any_gpu)
