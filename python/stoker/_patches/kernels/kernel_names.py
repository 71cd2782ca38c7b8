"""Adds the real compiler to the names of kernels in Inductor's local cache.

That cache knows a kernel's compiler only by its command, which is now always `stoker-c++`, and so
it would serve one real compiler's kernels for another.
"""

import functools
from typing import Any

from stoker._compile import toolchain
from stoker._patches.kernels.inductor_compiler import use_real_compiler
from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="does not cache Inductor's C++ kernels",
    fallback=use_real_compiler,
)


@PATCH.installer("torch._inductor.codecache")
def install(codecache: Any) -> None:
    write = expect(codecache.write, "content", "extension", "extra")

    @functools.wraps(write)
    def write_for_compiler(
        content: Any, extension: str, extra: str = "", *rest: Any, **named: Any
    ) -> Any:
        if toolchain.WRAPPER in extra:  # For a kernel, `extra` is the command that builds it.
            extra += toolchain.digest()
        return write(content, extension, extra, *rest, **named)

    codecache.write = write_for_compiler
