"""The CUDA examples without a GPU: NVRTC builds them, and their arithmetic runs on the CPU."""

import itertools
import runpy

import pytest
import torch
from support.private_stack import REPOSITORY

import stoker

EXAMPLES = runpy.run_path(str(REPOSITORY / "examples/kernels/tune.py"))
CASES = {
    "matmul": ((130, 67, 37), "const float*, const float*, float*"),
    "int4_matmul": ((2, 19, 384), "const float*, const unsigned char*, const float*, float*"),
}


def variants():
    for name, ((m, n, _), _) in CASES.items():
        space = EXAMPLES[f"{name}_variants"](True, m, n)["space"]
        for i, row in enumerate(itertools.product(*space.values())):
            variant = dict(zip(space, row, strict=True))
            yield pytest.param(
                name, variant, id=f"{name}{row}", marks=[] if i == 3 else pytest.mark.full
            )


@pytest.mark.parametrize(("name", "variant"), list(variants()))
def test_a_variant_builds_for_a_gpu_and_computes_the_product(stack, tmp_path, name, variant):
    stack.configure('[agent]\nexecutor_memory = "64GiB"')  # For the stacks of 1,024 threads.
    sizes, pointers = CASES[name]
    example = EXAMPLES[f"{name}_variants"](True, *sizes[:2])
    defines = [f"-D{macro}={value}" for macro, value in variant.items()]
    stack.cli("build", example["source"], "--target", "sm_90", *defines, "-o", tmp_path / "k")

    case = EXAMPLES[f"{name}_case"](*sizes)
    ((output, expected),) = case["expected"].items()
    header = REPOSITORY / "tests/python/support/device/cuda_on_host.h"
    source = header.read_text() + example["source"].read_text()
    with stoker.device("cpu", debug=True) as cpu:
        entry = f"run_grid<{name}, {pointers}, long, long, long>"
        kernel = cpu.kernel(source, entry, options=defines)
        arguments = [cpu.tensor(a) if torch.is_tensor(a) else a for a in case["arguments"]]
        kernel(*example["grid"](variant), example["block"](variant), *arguments)
        torch.testing.assert_close(
            torch.from_dlpack(arguments[output]), expected, rtol=1e-4, atol=1e-3
        )
