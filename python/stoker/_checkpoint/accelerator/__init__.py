"""Moves tensors between the host and a GPU, or whatever else `torch.accelerator` drives."""
