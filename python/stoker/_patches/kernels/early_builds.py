"""Starts to build each C++ kernel as soon as Inductor has generated it.

Inductor generates a graph's kernels on one core, and would submit them only after the last.
"""

import ast
import contextlib
import functools
from typing import Any

from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="builds a graph's kernels only once all are generated",
    minor=True,
)


@PATCH.installer("torch._inductor.codegen.wrapper")
def install(wrapper: Any) -> None:
    define = expect(
        wrapper.PythonWrapperCodegen.define_kernel, "self", "kernel_name", "kernel_body"
    )

    @functools.wraps(define)
    def define_and_build(self: Any, *arguments: Any, **named: Any) -> Any:
        # A real fault is raised again when Inductor builds the kernel itself.
        with contextlib.suppress(Exception):
            _build(arguments[1])
        return define(self, *arguments, **named)

    wrapper.PythonWrapperCodegen.define_kernel = define_and_build


def _build(definition: str) -> None:
    """The graph's module makes the same call later, and finds this build by its source."""
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads

    if definition.startswith("async_compile.cpp_pybinding(") and get_compile_threads() > 1:
        call: Any = ast.parse(definition, mode="eval").body
        AsyncCompile().cpp_pybinding(*map(ast.literal_eval, call.args))
