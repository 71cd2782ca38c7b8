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
    OutOfMemory,
    Overloaded,
    PermissionDenied,
    StorageError,
    Timeout,
    Unavailable,
    Unsupported,
)
from stoker._native import version as __version__

if _TYPE_CHECKING:
    from stoker._checkpoint import Checkpointer, RngState, load, save
    from stoker._device import device

# Loaded at first use, so that `import stoker` does not import torch.
_LAZY = {
    "Checkpointer": "stoker._checkpoint",
    "RngState": "stoker._checkpoint",
    "load": "stoker._checkpoint",
    "save": "stoker._checkpoint",
    "device": "stoker._device",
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
    "Overloaded",
    "PermissionDenied",
    "RngState",
    "StorageError",
    "Timeout",
    "Unavailable",
    "Unsupported",
    "__version__",
    "device",
    "load",
    "save",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
