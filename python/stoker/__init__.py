"""Gives a PyTorch training job back the time it loses to compiling, checkpointing and crashes."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from stoker._errors import (
    AlreadyExists,
    Cancelled,
    CompileError,
    Corrupt,
    DeviceLost,
    Error,
    Internal,
    InvalidArgument,
    KernelFault,
    NotFound,
    Outage,
    OutOfMemory,
    Overloaded,
    PermissionDenied,
    StorageError,
    Timeout,
    Unavailable,
    Unsupported,
)

if _TYPE_CHECKING:
    from stoker._adapters.files import load, save
    from stoker._adapters.pending import FileSaveHandle
    from stoker._checkpoint import Checkpointer, RngState
    from stoker._checkpoint.listing import StepInfo, follow, list_steps
    from stoker._checkpoint.save.handle import SaveHandle
    from stoker._compile import enable_compile_cache
    from stoker._device.custom_op import custom_op
    from stoker._device.device import Device, device
    from stoker._device.memory_stats import MemoryStats
    from stoker._device.tune import Tuning, tune
    from stoker._device.variant_runner import Trial
    from stoker._job.progress import heartbeat
    from stoker._model.model import Model
    from stoker._native import __version__
    from stoker._native.device import Event, Graph, Kernel, Stream, Temporary, Tensor

# Each of these names is imported from its module at first use. That keeps `import stoker` from
# importing torch, and keeps `import torch`, which imports this package through its entry point,
# from loading our native code. Type checkers read the imports above instead.
_LAZY = {
    "__version__": "stoker._native",
    "enable_compile_cache": "stoker._compile",
    "Checkpointer": "stoker._checkpoint",
    "RngState": "stoker._checkpoint",
    "list_steps": "stoker._checkpoint.listing",
    "follow": "stoker._checkpoint.listing",
    "heartbeat": "stoker._job.progress",
    "load": "stoker._adapters.files",
    "save": "stoker._adapters.files",
    "device": "stoker._device.device",
    "custom_op": "stoker._device.custom_op",
    "tune": "stoker._device.tune",
    # The types that those calls return.
    "FileSaveHandle": "stoker._adapters.pending",
    "SaveHandle": "stoker._checkpoint.save.handle",
    "StepInfo": "stoker._checkpoint.listing",
    "Device": "stoker._device.device",
    "MemoryStats": "stoker._device.memory_stats",
    "Trial": "stoker._device.variant_runner",
    "Tuning": "stoker._device.tune",
    "Model": "stoker._model.model",
    "Event": "stoker._native.device",
    "Graph": "stoker._native.device",
    "Kernel": "stoker._native.device",
    "Stream": "stoker._native.device",
    "Temporary": "stoker._native.device",
    "Tensor": "stoker._native.device",
}
_ADAPTERS = {
    "accelerate",
    "dcp",
    "deepspeed",
    "huggingface",
    "lightning",
    "pytorch_lightning",
    "torchtitan",
}
# Names that users look for here by mistake, each with the module that the error points them to.
_IN_ADAPTERS = {
    "CheckpointIO": "lightning",
    "StorageReader": "dcp",
    "StorageWriter": "dcp",
    "Trainer": "huggingface",
    "async_save": "dcp",
    "get_last_checkpoint": "huggingface",
}

__all__ = [
    "AlreadyExists",
    "Cancelled",
    "Checkpointer",
    "CompileError",
    "Corrupt",
    "Device",
    "DeviceLost",
    "Error",
    "Event",
    "FileSaveHandle",
    "Graph",
    "Internal",
    "InvalidArgument",
    "Kernel",
    "KernelFault",
    "MemoryStats",
    "Model",
    "NotFound",
    "OutOfMemory",
    "Outage",
    "Overloaded",
    "PermissionDenied",
    "RngState",
    "SaveHandle",
    "StepInfo",
    "StorageError",
    "Stream",
    "Temporary",
    "Tensor",
    "Timeout",
    "Trial",
    "Tuning",
    "Unavailable",
    "Unsupported",
    "__version__",
    "custom_op",
    "device",
    "enable_compile_cache",
    "follow",
    "heartbeat",
    "list_steps",
    "load",
    "save",
    "tune",
]


def __getattr__(name: str) -> object:
    if name in _ADAPTERS:
        return _import_module(f"stoker.{name}")
    if name not in _LAZY:
        hint = f"; it is in stoker.{_IN_ADAPTERS[name]}" if name in _IN_ADAPTERS else ""
        raise AttributeError(f"module 'stoker' has no attribute {name!r}{hint}")
    value = globals()[name] = getattr(_import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
