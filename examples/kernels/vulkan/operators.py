"""Launches the shaders beside this file on float32 tensors, and compares them with PyTorch.

Usage: python operators.py [DEVICE]
"""

import math
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import stoker

Pair = tuple[int, int]


class Operators:
    def __init__(self, device: stoker.Device) -> None:
        self._device = device
        shaders = Path(__file__).parent.glob("*.comp")
        self._kernels = {file.stem: device.kernel(file, file.stem) for file in shaders}

    def addmm(
        self, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        (m, k), n = a.shape, b.shape[1]
        _require("b", b, (k, n))
        _require("bias", bias, (n,))
        grid = (math.ceil(n / 16), math.ceil(m / 16), 1)
        return self._run("addmm", [bias, a, b], (m, n), [m, n, k, beta, alpha], grid)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        blocks = min(x.numel() // 256 + 1, 4096)
        return self._run("clamp", [x], tuple(x.shape), [low, high], (blocks, 1, 1))

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
        dilation: Pair = (1, 1),
        groups: int = 1,
    ) -> Tensor:
        batch, x_channels, *x_size = x.shape
        y_channels, _, *window = weight.shape
        if x_channels % groups or y_channels % groups:
            raise ValueError(f"{groups} groups must divide {x_channels} and {y_channels} channels")
        _require("weight", weight, (y_channels, x_channels // groups, *window))
        _require("bias", bias, (y_channels,))
        y_size = [
            (size + 2 * pad - gap * (span - 1) - 1) // step + 1
            for size, span, step, pad, gap in zip(
                x_size, window, stride, padding, dilation, strict=True
            )
        ]
        pairs = [*x_size, *y_size, *window, *stride, *padding, *dilation]
        shape = (batch, y_channels, *y_size)
        numbers: list[float] = [*pairs, x_channels, y_channels, groups]
        return self._run("conv2d", [x, weight, bias], shape, numbers, _grid_of_images(shape))

    def upsample(self, x: Tensor, size: Pair, *, bilinear: bool) -> Tensor:
        batch, channels, height, width = x.shape
        shape = (batch, channels, *size)
        numbers = [height, width, *size, height / size[0], width / size[1], bilinear]
        return self._run("upsample", [x], shape, numbers, _grid_of_images(shape))

    def _run(
        self,
        name: str,
        inputs: list[Tensor | None],
        shape: tuple[int, ...],
        numbers: list[float],
        grid: tuple[int, int, int],
    ) -> Tensor:
        tensors = [None if each is None else self._device.tensor(each) for each in inputs]
        result = self._device.empty(shape)
        self._kernels[name](*tensors, result, *numbers, grid=grid)
        return torch.from_dlpack(result)


def _require(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """Checks a shape. A launch checks only types, and a shader can read out of bounds unnoticed."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, and has {tuple(tensor.shape)}")


def _grid_of_images(shape: tuple[int, ...]) -> tuple[int, int, int]:
    batch, channels, height, width = shape
    return math.ceil(width / 8), math.ceil(height / 8), batch * channels


def main() -> None:
    device = stoker.device(sys.argv[1] if len(sys.argv) > 1 else "vulkan:0")
    ours = Operators(device)
    bias, a, b = torch.randn(48), torch.randn(100, 70), torch.randn(70, 48)
    image, weight = torch.randn(2, 3, 32, 32), torch.randn(48, 3, 3, 3)
    results = {
        "addmm": (ours.addmm(bias, a, b), torch.addmm(bias, a, b)),
        "clamp": (ours.clamp(a, -1, 1), torch.clamp(a, -1, 1)),
        "conv2d": (ours.conv2d(image, weight, bias), functional.conv2d(image, weight, bias)),
        "upsample": (
            ours.upsample(image, (50, 64), bilinear=True),
            functional.interpolate(image, (50, 64), mode="bilinear"),
        ),
    }
    print(device.name, device.model)
    for name, (found, expected) in results.items():
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        print(f"{name}: within {(found - expected).abs().max():.1e} of PyTorch")


if __name__ == "__main__":
    main()
