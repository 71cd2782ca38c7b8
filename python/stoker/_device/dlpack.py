"""Takes DLPack capsules from tensors and arrays, for the native client to read."""

import sys
from typing import Any

from stoker._errors import InvalidArgument
from stoker._native import device as native

# DLPack's numbers for the CPU (a type and an index), and for CUDA's plain and managed memory.
CPU = (1, 0)
_CUDA_TYPES = (2, 13)
_LEGACY_DEFAULT_STREAM = 1


def capsule_of(source: Any, on_host: bool) -> object:
    """Returns a capsule whose data is ready for the native client to copy.

    With `on_host`, the receiving device takes only host memory, so a GPU's tensor is copied there.
    """
    if type(source).__name__ == "PyCapsule":
        if not on_host:
            # A bare capsule names no stream, so wait for every one that could still be writing it.
            native.await_producer(source)
        return source
    if not hasattr(source, "__dlpack__"):
        raise InvalidArgument(
            f"a {type(source).__name__} is not a DLPack producer; pass a tensor or a NumPy array"
        )
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
        # DLPack cannot express a gradient, or a conjugation or negation that PyTorch has deferred.
        source = source.detach().resolve_conj().resolve_neg()
        if source.is_cuda and source.layout == torch.strided:
            # PyTorch exports only from its current GPU. Making the tensor contiguous there is
            # faster than leaving the native client to do it through the host.
            with torch.cuda.device(source.device):
                return _export(source.contiguous(), on_host)
    return _export(source, on_host)


def capsule_without_copy(source: Any) -> object:
    """Returns a capsule with the source's own device and strides, which a model then checks."""
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor) and source.is_cuda:
        with torch.cuda.device(source.device):
            return _export(source.detach().resolve_conj().resolve_neg(), on_host=False)
    return capsule_of(source, on_host=False)


def identity_of(source: Any) -> object:
    """Returns what is equal for two tensors or arrays that are the same view of the same memory."""
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
        deferred_signs = source.is_neg(), source.is_conj()
        return source.data_ptr(), source.dtype, source.shape, source.stride(), deferred_signs
    if (numpy := sys.modules.get("numpy")) and isinstance(source, numpy.ndarray):
        return source.ctypes.data, source.dtype, source.shape, source.strides
    return id(source)


def _export(source: Any, on_host: bool) -> object:
    try:
        request: dict[str, object] = {}
        if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] in _CUDA_TYPES:
            request = (
                {"dl_device": CPU, "copy": True} if on_host else {"stream": _LEGACY_DEFAULT_STREAM}
            )
        try:
            return source.__dlpack__(max_version=(1, 1), **request)
        except TypeError:  # A producer from before DLPack 1.0 takes no `max_version`.
            return source.__dlpack__(**request)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot read this {type(source).__name__}: {error}") from error
