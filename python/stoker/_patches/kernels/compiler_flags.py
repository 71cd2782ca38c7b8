"""Has Inductor choose its flags for the real compiler.

It tells GCC from Clang by the compiler's name, and floating-point flags depend on the answer.
"""

import functools
from collections.abc import Callable
from typing import Any

from stoker._compile.toolchain import WRAPPER, real_compiler
from stoker._patches.kernels.inductor_compiler import use_real_compiler
from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="does not cache Inductor's C++ kernels",
    fallback=use_real_compiler,
)


@PATCH.installer("torch._inductor.cpp_builder")
def install(cpp_builder: Any) -> None:
    for name in ("_is_gcc", "_is_clang"):
        question = expect(getattr(cpp_builder, name), "cpp_compiler")
        setattr(cpp_builder, name, functools.partial(_ask_of_real_compiler, question))


def _ask_of_real_compiler(question: Callable[[str], bool], compiler: str) -> bool:
    return question(real_compiler() if compiler == WRAPPER else compiler)
