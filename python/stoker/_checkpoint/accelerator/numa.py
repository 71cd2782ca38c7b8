"""Finds the host memory that is nearest to a GPU."""

import functools
import pathlib

import torch

_PCI_DEVICES = pathlib.Path("/sys/bus/pci/devices")


@functools.cache
def node_of(device: torch.device) -> int:
    """The device's NUMA node, or -1 if it has none or does not say."""
    try:
        gpu = torch.get_device_module(device).get_device_properties(device)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        return int((_PCI_DEVICES / address / "numa_node").read_text())
    except (AttributeError, OSError, ValueError):
        return -1
