"""An agent's tensor as part of a checkpoint's state."""

import re
from typing import Any

import torch

from stoker._native.device import Tensor


def _as_torch_takes_it(tensor: Tensor) -> Tensor:
    """Packed types, and those that PyTorch lacks, go as their bytes."""
    packed = re.fullmatch(r"u?int[124]|.*_x\d+", tensor.dtype)
    if packed or not hasattr(torch, tensor.dtype):
        return tensor.view(tensor.nbytes, "uint8")
    return tensor


def state_dict(tensor: Tensor) -> dict[str, Any]:
    """Waits for the device. The value is the tensor's memory, unless that is on another host."""
    return {"data": torch.from_dlpack(_as_torch_takes_it(tensor))}


def load_state_dict(tensor: Tensor, state: dict[str, Any]) -> None:
    _as_torch_takes_it(tensor).copy_from(state["data"])
