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
    from stoker._checkpoint import Checkpointer, RngState
    from stoker._compile import enable_compile_cache
    from stoker._device.custom_op import custom_op
    from stoker._device.device import device
    from stoker._device.tune import tune
    from stoker._native import __version__

# Loaded at first use: `import stoker` does not import torch, and `import torch`, which imports
# this package, loads no native code of ours.
_LAZY = {
    "__version__": "stoker._native",
    "enable_compile_cache": "stoker._compile",
    "Checkpointer": "stoker._checkpoint",
    "RngState": "stoker._checkpoint",
    "load": "stoker._adapters.files",
    "save": "stoker._adapters.files",
    "device": "stoker._device.device",
    "custom_op": "stoker._device.custom_op",
    "tune": "stoker._device.tune",
}
_IN_ADAPTERS = {
    "CheckpointIO": "lightning",
    "StorageReader": "dcp",
    "StorageWriter": "dcp",
    "Trainer": "huggingface",
    "get_last_checkpoint": "huggingface",
}

__all__ = [
    "AlreadyExists",
    "Cancelled",
    "Checkpointer",
    "CompileError",
    "Corrupt",
    "DeviceLost",
    "Error",
    "Internal",
    "InvalidArgument",
    "KernelFault",
    "NotFound",
    "OutOfMemory",
    "Outage",
    "Overloaded",
    "PermissionDenied",
    "RngState",
    "StorageError",
    "Timeout",
    "Unavailable",
    "Unsupported",
    "__version__",
    "custom_op",
    "device",
    "enable_compile_cache",
    "load",
    "save",
    "tune",
]


def __getattr__(name: str) -> object:
    if name in ("dcp", "huggingface", "lightning"):
        return _import_module(f"stoker.{name}")
    if name not in _LAZY:
        hint = f"; it is in stoker.{_IN_ADAPTERS[name]}" if name in _IN_ADAPTERS else ""
        raise AttributeError(f"module 'stoker' has no attribute {name!r}{hint}")
    value = globals()[name] = getattr(_import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
