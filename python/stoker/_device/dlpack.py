"""The consumer's side of DLPack's Python protocol."""

import sys
from typing import Any

from stoker._errors import InvalidArgument
from stoker._native import device as native

CPU = (1, 0)
_CUDA_TYPES = (2, 13)
_LEGACY_DEFAULT_STREAM = 1


def capsule_of(source: Any, on_host: bool) -> object:
    """A capsule that the native library can read at once, for a device on or off the host."""
    if type(source).__name__ == "PyCapsule":
        if not on_host:
            native.await_producer(source)  # It names no stream, so any may still be writing it.
        return source
    if not hasattr(source, "__dlpack__"):
        raise InvalidArgument(
            f"a {type(source).__name__} is not a DLPack producer; pass a tensor or a NumPy array"
        )
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
        # DLPack has no place for a gradient, nor for a sign that has yet to be applied.
        source = source.detach().resolve_conj().resolve_neg()
        if source.is_cuda and source.layout == torch.strided:
            # PyTorch exports only from its current GPU, which gathers faster than the host would.
            with torch.cuda.device(source.device):
                return _export(source.contiguous(), on_host)
    return _export(source, on_host)


def capsule_as_it_lies(source: Any) -> object:
    """The same with its own device and strides, for a model to check."""
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor) and source.is_cuda:
        with torch.cuda.device(source.device):
            return _export(source.detach().resolve_conj().resolve_neg(), on_host=False)
    return capsule_of(source, on_host=False)


def _export(source: Any, on_host: bool) -> object:
    try:
        request: dict[str, object] = {}
        if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] in _CUDA_TYPES:
            request = (
                {"dl_device": CPU, "copy": True} if on_host else {"stream": _LEGACY_DEFAULT_STREAM}
            )
        try:
            return source.__dlpack__(max_version=(1, 1), **request)
        except TypeError:  # A producer from before DLPack 1.0.
            return source.__dlpack__(**request)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot read this {type(source).__name__}: {error}") from error
