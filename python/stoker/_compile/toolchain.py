"""The C++ compiler behind `stoker-c++`, and the processor that kernels are generated for."""

import contextvars
import functools
import os
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor, wait

WRAPPER = "stoker-c++"


def real_compiler() -> str:
    return os.environ.get("STOKER_CXX") or "g++"


@functools.cache
def digest() -> str:
    """Identifies the real compiler. Empty if there is none, as on a node that runs only Triton."""
    command = [WRAPPER, "--stoker-toolchain-digest"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def vector_isa() -> str:
    """The vector extensions that Inductor will use, with their flags."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa
    from torch._inductor.exc import InvalidCxxCompiler

    wait(start_probes())
    try:
        isa = pick_vec_isa()
    except InvalidCxxCompiler:
        return "no compiler"
    return f"{isa} {isa.build_arch_flags()}" if isa else "none"


@functools.cache
def start_probes() -> list[Future[object]]:
    """Starts, side by side, what `vector_isa` and `digest` would otherwise wait for in turn.

    Each runs other programs, so the caller can get on meanwhile. Inductor keeps the outcomes.
    """
    from torch._inductor.cpu_vec_isa import supported_vec_isa_list, x86_isa_checker

    features = set(x86_isa_checker())
    threads = ThreadPoolExecutor()
    started: list[Future[object]] = [threads.submit(digest)]
    for isa in supported_vec_isa_list:
        if features.issuperset(str(isa).split()):
            # Torch keeps the settings of this thread in its context.
            started.append(threads.submit(contextvars.copy_context().run, bool, isa))
    threads.shutdown(wait=False)
    return started
