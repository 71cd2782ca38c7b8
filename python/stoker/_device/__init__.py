"""Kernels, tensors and tuning on the device agent. Importing this does not import torch."""

from stoker._device._device import device

__all__ = ["device"]
