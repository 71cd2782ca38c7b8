"""The checks of `stoker doctor` that need PyTorch. Prints them as a line of JSON."""

import json
import os
import tempfile
import warnings
from importlib.util import find_spec

import torch

# The check's name, what was found, and how to mend it. The last is empty if all is well.
Finding = tuple[str, str, str]

OLDEST = (2, 11)


def check_torch() -> list[Finding]:
    version = str(torch.__version__)
    # Only the first two numbers count, since by PEP 440 NVIDIA's 2.11.0a0 is older than 2.11.
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST:
        mend = f"install torch {OLDEST[0]}.{OLDEST[1]} or later"
        return [("torch", f"{version} is older than Stoker supports", mend)]
    return [("torch", f"{version} is supported", ""), *check_patches(), check_vector_code()]


def check_patches() -> list[Finding]:
    """Tries every patch whose library is installed, and lists those that stood down.

    A minor one is listed as no problem, since a supported torch may lack what it changes.
    """
    from stoker import _patches, enable_compile_cache

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The findings say the same.
        names = _patches.TORCH_COMPILE + _patches.TRITON + _patches.JOB + _patches.CHECKPOINTS
        patches = _patches.load(names + _patches.ON_DEMAND)
        patches = [patch for patch in patches if all(map(find_spec, patch.libraries))]
        enable_compile_cache()
        return [
            (
                f"patch {patch.name}",
                str(patch.failure),
                "" if patch.is_minor else f"upgrade Stoker, or use {patch.tested_with}",
            )
            for patch in patches
            if not patch.is_on()
        ]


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
    # Inductor's probes are built through `stoker-c++`. In the user's own home they would start
    # daemons, or leave a note that makes the next job pass over an unreachable cache.
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(STOKER_HOME=home, STOKER_AUTOSTART="0")
        print(json.dumps(check_torch()))
