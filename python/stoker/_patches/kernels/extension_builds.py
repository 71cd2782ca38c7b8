"""Names the real compiler in the commands that build a `torch.utils.cpp_extension`.

Ninja knows a compiler only by its command, which is now always `stoker-c++`, and so it would keep
one real compiler's objects for another. The ccache or sccache that PyTorch would put in front is
left out for the same reason.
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
    without_it="does not cache the builds of C++ extensions",
    fallback=_use_real_compiler,
)


@PATCH.installer("torch.utils.cpp_extension")
def install(cpp_extension: Any) -> None:
    if hasattr(cpp_extension, "_wrap_compiler"):
        _replace_prefix(cpp_extension)
    else:  # Older versions put nothing in front of the compiler.
        _replace_name(cpp_extension)


def _command() -> list[str]:
    return ["env", f"STOKER_CXX={real_compiler()}", WRAPPER]


def _replace_prefix(cpp_extension: Any) -> None:
    wrap = expect(cpp_extension._wrap_compiler, "compiler")
    cpp_extension._wrap_compiler = lambda compiler: (
        _command() if compiler in (WRAPPER, [WRAPPER]) else wrap(compiler)
    )


def _replace_name(cpp_extension: Any) -> None:
    write, get_compiler = cpp_extension._write_ninja_file, cpp_extension.get_cxx_compiler

    def write_with_real_compiler(*arguments: Any, **named: Any) -> Any:
        command = shlex.join(_command()) if get_compiler() == WRAPPER else get_compiler()
        with replaced(cpp_extension, "get_cxx_compiler", lambda: command):
            return write(*arguments, **named)

    cpp_extension._write_ninja_file = write_with_real_compiler
