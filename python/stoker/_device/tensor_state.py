"""`state_dict` and `load_state_dict` of the agent's tensors, so that a checkpoint can hold them."""

import re
from typing import Any

import torch

from stoker._native.device import Tensor


def _view_for_torch(tensor: Tensor) -> Tensor:
    """Views a tensor as bytes if its type is packed, or is one that PyTorch lacks."""
    packed = re.fullmatch(r"u?int[124]|.*_x\d+", tensor.dtype)
    if packed or not hasattr(torch, tensor.dtype):
        return tensor.view(tensor.nbytes, "uint8")
    return tensor


def state_dict(tensor: Tensor) -> dict[str, Any]:
    """Waits for the device, and returns the tensor's own memory, or a copy from another host."""
    return {"data": torch.from_dlpack(_view_for_torch(tensor))}


def load_state_dict(tensor: Tensor, state: dict[str, Any]) -> None:
    _view_for_torch(tensor).copy_from(state["data"])
