"""Makes `stoker-c++` Inductor's compiler, since Inductor may have read `CXX` before Stoker set it.

Inductor's precompiled headers are turned off too, because the pool keeps its own.
"""

import contextlib
from typing import Any

from stoker._compile.toolchain import WRAPPER, real_compiler
from stoker._patches.patch import Patch
from stoker._patches.torch_settings import setting

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="builds Inductor's kernels only if it was turned on before Inductor was imported",
)


@PATCH.installer("torch._inductor.config")
def install(config: Any) -> None:
    setting(config.__name__, "cpp.cxx").default = (None, WRAPPER)
    setting(config.__name__, "cpp_cache_precompile_headers").default = False


def use_real_compiler() -> None:
    """Takes `stoker-c++` away from Inductor, when a patch that makes it safe has stood down."""
    import torch._inductor.config

    torch._inductor.config.cpp.cxx = (None, real_compiler())
    with contextlib.suppress(Exception):  # The default is what other threads see.
        setting("torch._inductor.config", "cpp.cxx").default = (None, real_compiler())
