"""Orders the host's reads and writes after the work that is queued on an accelerator."""

from collections.abc import Iterable

import torch


def owns(device: torch.device) -> bool:
    """Whether the device has streams, unlike the CPU or a lazy back end."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type


def in_use() -> torch.device | None:
    """The kind of accelerator that this process has set up, if any. Asking sets none up."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    module = torch.get_device_module(accelerator)
    return accelerator if getattr(module, "is_initialized", module.is_available)() else None


def synchronize(devices: Iterable[torch.device]) -> None:
    """Waits for this thread's current stream on each device."""
    for device in devices:
        torch.accelerator.current_stream(device).synchronize()


def await_pinned(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for the current streams if a tensor is pinned, since they may have yet to copy it."""
    accelerator = in_use()
    if accelerator is None or not any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
        return
    indices: Iterable[int] = range(torch.accelerator.device_count())
    if accelerator.type == "cuda":  # To wait for an idle GPU would make a context on it.
        indices = filter(vars(torch._C)["_cuda_hasPrimaryContext"], indices)
    synchronize(torch.device(accelerator.type, index) for index in indices)
