"""Tunes a matrix product and a weight-only int4 product, and checks both against PyTorch.

Usage: python examples/kernels/tune.py [DEVICE]. A second run takes the winners from the cache.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import stoker

if TYPE_CHECKING:
    from stoker._device._device import Device
    from stoker._device._tune import Tuning

HERE = Path(__file__).parent


def tune_matmul(device: "Device", m: int, n: int, k: int) -> "Tuning":
    a, b = torch.randn(m, k), torch.randn(k, n)
    return stoker.tune(
        device,
        HERE / "matmul.cpp",
        "matmul",
        space={"ROWS": [4, 6], "VECTORS": [2, 4], "DEPTH": [128, 512, 1024]},
        arguments=[a, b, torch.zeros(m, n), m, n, k],
        expected={2: a @ b},
        rtol=1e-4,
        atol=1e-3,
    )


def tune_int4_matmul(device: "Device", m: int, n: int, k: int) -> "Tuning":
    x, scales = torch.randn(m, k), torch.rand(n, k // 128) / 8
    bits = torch.randint(16, (n, k), dtype=torch.uint8)
    packed = bits[:, 0::2] | bits[:, 1::2] << 4
    weights = (bits.float() - 8) * scales.repeat_interleave(128, dim=1)
    return stoker.tune(
        device,
        HERE / "int4_matmul.cpp",
        "int4_matmul",
        space={"OUTPUTS": [1, 2, 4], "LANES": [8, 16]},
        arguments=[x, packed, scales, torch.zeros(m, n), m, n, k],
        expected={3: x @ weights.T},
        rtol=1e-4,
        atol=1e-3,
    )


if __name__ == "__main__":
    chosen = stoker.device(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    print(chosen)
    print(tune_matmul(chosen, 1024, 1024, 1024))
    print(tune_int4_matmul(chosen, 1, 4096, 4096))
