"""The checks of `stoker doctor` that need PyTorch. Prints them as a line of JSON."""

import importlib
import json
import os
import tempfile
import warnings

import torch

# The name, what was found, and how to mend it, which is empty if all is well.
Finding = tuple[str, str, str]

OLDEST = (2, 11)


def check_torch() -> list[Finding]:
    version = str(torch.__version__)
    # Not by PEP 440, in which NVIDIA's 2.11.0a0 is older than 2.11.
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST:
        mend = f"install torch {OLDEST[0]}.{OLDEST[1]} or later"
        return [("torch", f"{version} is older than Stoker supports", mend)]
    return [check_seams(version), check_vector_code()]


def check_seams(version: str) -> Finding:
    from stoker._compile import enable_compile_cache, seams

    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        enable_compile_cache()
        for module, _ in seams.changes():
            importlib.import_module(module)
    for warning in heard:
        if str(warning.message).startswith("Stoker"):
            return "torch", str(warning.message), "upgrade Stoker, or use an older torch"
    return "torch", f"{version} is supported", ""


def check_vector_code() -> Finding:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    mend = "install g++ 12 or later, and name it in CXX if it is not the default"
    try:
        if isa := pick_vec_isa():
            return "inductor", f"CPU kernels use {isa}", ""
    except Exception as error:
        reason = str(error).partition("\n")[0]
        return "inductor", f"it cannot compile for the CPU: {reason}", mend
    if os.environ.get("ATEN_CPU_CAPABILITY") == "default":
        mend = "unset ATEN_CPU_CAPABILITY"
    elif torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        mend = "use a processor with AVX2, or let the virtual machine see the host's"
    return "inductor", "CPU kernels fall back to scalar code", mend


if __name__ == "__main__":
    # Or Inductor's probes would start daemons, or tell the next job that the cache is away.
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(STOKER_HOME=home, STOKER_AUTOSTART="0")
        print(json.dumps(check_torch()))
