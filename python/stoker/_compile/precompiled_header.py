"""Has the pool precompile Inductor's header while a graph is still being traced.

Only time depends on this, so its errors are dropped: a torch that differs goes without, and a real
fault is raised again when Inductor builds a kernel itself.
"""

from __future__ import annotations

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

    # The header must be built with the flags of the kernels to come. To learn them, have Inductor
    # prepare the build of an empty kernel, and take that build in place of running it.
    builds: list[Any] = []
    CppPythonBindingsCodeCache.load_pybinding_async([], _EMPTY_KERNEL, submit_fn=builds.append)
    _, (builder,) = builds[0].args
    compiler, *arguments = shlex.split(builder.get_command_line())
    command = [compiler, "--stoker-precompile", *arguments]
    threading.Thread(target=_run, args=[command], name="stoker-precompile", daemon=True).start()


def _run(command: list[str]) -> None:
    with contextlib.suppress(OSError):
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
