"""Puts `stoker-c++` in front of the real compilers that build a `torch.utils.cpp_extension`.

PyTorch runs nvcc by its path, so no variable would send it through Stoker. Ninja knows a compiler
only by its command, which for C++ is now always `stoker-c++`, and so it would keep one real
compiler's objects for another. The ccache or sccache that PyTorch would put in front is left out
for the same reason.
"""

import os
import shlex
from typing import Any

from stoker._compile.toolchain import WRAPPER, real_compiler
from stoker._patches.patch import Patch, expect, replaced


def _use_real_compiler() -> None:
    os.environ["CXX"] = real_compiler()


PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="does not cache the builds of C++ and CUDA extensions",
    fallback=_use_real_compiler,
)


@PATCH.installer("torch.utils.cpp_extension")
def install(cpp_extension: Any) -> None:
    if hasattr(cpp_extension, "_wrap_compiler"):
        _replace_prefix(cpp_extension)
    else:  # Older versions put nothing in front of the compiler.
        _replace_names(cpp_extension)


def _command() -> list[str]:
    return ["env", f"STOKER_CXX={real_compiler()}", WRAPPER]


def _replace_prefix(cpp_extension: Any) -> None:
    wrap = expect(cpp_extension._wrap_compiler, "compiler")

    def wrap_in_stoker(compiler: str | list[str]) -> list[str]:
        words = [compiler] if isinstance(compiler, str) else list(compiler)
        if words[:1] == [WRAPPER]:
            return [*_command(), *words[1:]]
        if words and os.path.basename(words[0]) == "nvcc":
            return [WRAPPER, *words]
        return list(wrap(compiler))

    cpp_extension._wrap_compiler = wrap_in_stoker


def _replace_names(cpp_extension: Any) -> None:
    write, get_compiler = cpp_extension._write_ninja_file, cpp_extension.get_cxx_compiler
    in_toolkit = cpp_extension._join_cuda_home

    def in_toolkit_behind_stoker(*parts: str) -> str:
        path: str = in_toolkit(*parts)
        return shlex.join([WRAPPER, path]) if parts == ("bin", "nvcc") else path

    def write_with_real_compiler(*arguments: Any, **named: Any) -> Any:
        command = shlex.join(_command()) if get_compiler() == WRAPPER else get_compiler()
        with (
            replaced(cpp_extension, "get_cxx_compiler", lambda: command),
            replaced(cpp_extension, "_join_cuda_home", in_toolkit_behind_stoker),
        ):
            return write(*arguments, **named)

    cpp_extension._write_ninja_file = write_with_real_compiler
