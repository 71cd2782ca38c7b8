"""Kernels, tensors and tuning on the device agent. Opening a device does not import torch."""
