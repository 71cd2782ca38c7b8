"""Gives the pool work while Inductor is still tracing and generating code on one core.

Only time depends on this, so its errors are dropped: a torch that differs goes without, and a real
fault comes again when Inductor does the work itself.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import shlex
import subprocess
import threading
from typing import Any

from stoker._compile import graph_key

# A smaller graph may have one kernel, which builds sooner without a precompiled header.
_FEWEST_NODES = 32
_EMPTY_KERNEL = '#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void kernel() {}\n'


def expect_kernels(graph: Any) -> None:
    """Call it when a graph has missed, or has skipped the cache."""
    with contextlib.suppress(Exception):
        from torch._inductor import config

        large = len(graph.graph.nodes) >= _FEWEST_NODES
        if large and not config.cpp_wrapper and graph_key.devices(graph, []) == {"cpu"}:
            _precompile_header()


@functools.cache
def _precompile_header() -> None:
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    # Inductor hands over the build of an empty kernel, which has the flags of those to come.
    builds: list[Any] = []
    CppPythonBindingsCodeCache.load_pybinding_async([], _EMPTY_KERNEL, submit_fn=builds.append)
    _, (builder,) = builds[0].args
    compiler, *arguments = shlex.split(builder.get_command_line())
    command = [compiler, "--stoker-precompile", *arguments]
    threading.Thread(target=_run, args=[command], daemon=True).start()


def _run(command: list[str]) -> None:
    with contextlib.suppress(OSError):
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)


def build_kernels_as_written(wrapper: Any) -> None:
    """Inductor would submit a graph's kernels only once it has written the last of them."""
    with contextlib.suppress(AttributeError):
        define = wrapper.PythonWrapperCodegen.define_kernel

        @functools.wraps(define)
        def define_and_build(self: Any, *arguments: Any, **named: Any) -> Any:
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
