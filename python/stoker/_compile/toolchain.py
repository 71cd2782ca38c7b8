"""The C++ compiler behind `stoker-c++`, and the processor that kernels are generated for."""

import contextvars
import functools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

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

    _probe_processor()
    try:
        isa = pick_vec_isa()
    except InvalidCxxCompiler:
        return "no compiler"
    return f"{isa} {isa.build_arch_flags()}" if isa else "none"


@functools.cache
def _probe_processor() -> None:
    """Runs Inductor's probes side by side. It would run them in turn, and keeps their outcomes."""
    from torch._inductor.cpu_vec_isa import supported_vec_isa_list, x86_isa_checker

    features = set(x86_isa_checker())
    with ThreadPoolExecutor() as threads:
        for isa in supported_vec_isa_list:
            if features.issuperset(str(isa).split()):
                # Torch keeps the settings of this thread in its context.
                threads.submit(contextvars.copy_context().run, bool, isa)
