"""Tunes a matrix product and a weight-only int4 product, and checks both against PyTorch.

Usage: python examples/kernels/tune.py [DEVICE]. A second run takes the winners from the cache.
"""

import sys
from math import ceil
from pathlib import Path
from typing import Any

import torch

import stoker

HERE = Path(__file__).parent


def matmul_variants(on_gpu: bool, m: int, n: int) -> dict[str, Any]:
    if not on_gpu:
        space = {"ROWS": [4, 6], "VECTORS": [2, 4], "DEPTH": [128, 512, 1024]}
        return {"source": HERE / "matmul.cpp", "space": space}
    return {
        "source": HERE / "matmul.cu",
        "space": {"TILE": [64, 128], "WORK": [4, 8], "DEPTH": [8, 16]},
        "grid": lambda v: (ceil(n / v["TILE"]), ceil(m / v["TILE"])),
        "block": lambda v: (v["TILE"] // v["WORK"]) ** 2,
    }


def int4_matmul_variants(on_gpu: bool, m: int, n: int) -> dict[str, Any]:
    if not on_gpu:
        space = {"OUTPUTS": [1, 2, 4], "LANES": [8, 16]}
        return {"source": HERE / "int4_matmul.cpp", "space": space}
    return {
        "source": HERE / "int4_matmul.cu",
        "space": {"OUTPUTS": [1, 2, 4], "WARPS": [2, 8]},
        "grid": lambda v: (ceil(n / (v["OUTPUTS"] * v["WARPS"])), m),
        "block": lambda v: 32 * v["WARPS"],
    }


def matmul_case(m: int, n: int, k: int) -> dict[str, Any]:
    a, b = torch.randn(m, k), torch.randn(k, n)
    return {"arguments": [a, b, torch.zeros(m, n), m, n, k], "expected": {2: a @ b}}


def int4_matmul_case(m: int, n: int, k: int) -> dict[str, Any]:
    x, scales = torch.randn(m, k), torch.rand(n, k // 128) / 8
    bits = torch.randint(16, (n, k), dtype=torch.uint8)
    packed = bits[:, 0::2] | bits[:, 1::2] << 4
    weights = (bits.float() - 8) * scales.repeat_interleave(128, dim=1)
    return {
        "arguments": [x, packed, scales, torch.zeros(m, n), m, n, k],
        "expected": {3: x @ weights.T},
    }


def tune_matmul(device: stoker.Device, m: int, n: int, k: int) -> stoker.Tuning:
    variants = matmul_variants(device.target != "cpu", m, n)
    case = matmul_case(m, n, k)
    return stoker.tune(device, name="matmul", **variants, **case, rtol=1e-4, atol=1e-3)


def tune_int4_matmul(device: stoker.Device, m: int, n: int, k: int) -> stoker.Tuning:
    variants = int4_matmul_variants(device.target != "cpu", m, n)
    case = int4_matmul_case(m, n, k)
    return stoker.tune(device, name="int4_matmul", **variants, **case, rtol=1e-4, atol=1e-3)


if __name__ == "__main__":
    chosen = stoker.device(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    print(chosen)
    print(tune_matmul(chosen, 1024, 1024, 1024))
    print(tune_int4_matmul(chosen, 1, 4096, 4096))
