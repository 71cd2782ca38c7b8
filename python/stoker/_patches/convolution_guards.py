"""Keeps the whole range of a convolution's batch size when a model is built.

To learn a convolution's layout, the compiler asks which library would run it. That asks whether the
batch is under 16, and the model's range would be cut to the example's side of 16. On a CPU, in one
or two dimensions, the layout is the same on both sides, so the answer need not be guarded.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from stoker._patches.patch import Mismatch, Patch, replaced

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="builds a model with convolutions for batches on one side of 16 only",
)


@PATCH.installer("torch.fx.experimental.symbolic_shapes")
def check(symbolic_shapes: Any) -> None:
    if not hasattr(torch._C, "_select_conv_backend"):
        raise Mismatch("torch has no _select_conv_backend")
    if not hasattr(symbolic_shapes.ShapeEnv, "suppress_guards"):
        raise Mismatch("ShapeEnv has no suppress_guards")


@contextmanager
def suppressed() -> Iterator[None]:
    if not PATCH.is_on():
        yield
        return
    select = torch._C._select_conv_backend

    def select_unguarded(x: torch.Tensor, weight: torch.Tensor, **options: Any) -> object:
        shapes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        has_one_layout = x.device.type == "cpu" and weight.ndim <= 4
        with shapes.suppress_guards() if shapes and has_one_layout else nullcontext():
            return select(x, weight, **options)

    with replaced(torch._C, "_select_conv_backend", select_unguarded):
        yield
