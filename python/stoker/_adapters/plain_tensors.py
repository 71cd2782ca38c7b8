"""Reduces ordinary tensors for a pickler, to what `Tensor.__reduce_ex__` gives, but sooner.

That method asks some twenty questions of each tensor, which is most of a small state's save.
"""

import collections
import copyreg
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_DTYPES = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
)


class StorageOf(NamedTuple):
    """Stands for the `TypedStorage` that PyTorch would make. A `persistent_id` must take it."""

    storage: torch.UntypedStorage
    dtype: torch.dtype


@functools.cache
def storage_class(dtype: torch.dtype) -> type:
    """The class by which a `.pt` file names the dtype of a storage."""
    name = torch.empty(0, dtype=dtype)._typed_storage()._pickle_storage_type()
    found: type = getattr(torch, name)
    return found


def dispatch_table(protocol: int) -> dict[type, Callable[[Any], Any]]:
    """Pickle's own table, with the shortcut if this PyTorch's result is what that gives."""

    def reduce(tensor: torch.Tensor) -> Any:
        return _reduce(tensor) if _is_plain(tensor) else tensor.__reduce_ex__(protocol)

    return ({torch.Tensor: reduce} if _matches_torch(protocol) else {}) | copyreg.dispatch_table


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.dtype in _DTYPES
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (vars(tensor) or tensor.is_nested or tensor.is_neg() or tensor._backward_hooks)
    )


def _reduce(tensor: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
    storage = StorageOf(tensor.untyped_storage(), tensor.dtype)
    view = tensor.storage_offset(), tuple(tensor.size()), tensor.stride()
    hooks: dict[int, object] = collections.OrderedDict()
    return torch._utils._rebuild_tensor_v2, (storage, *view, tensor.requires_grad, hooks)


def _matches_torch(protocol: int) -> bool:
    method = torch.Tensor.__reduce_ex__
    if method.__module__ != "torch._tensor" or hasattr(method, "__wrapped__"):
        return False  # Another library has replaced it.
    sample = torch.empty(2, 3, dtype=torch.float32, device="cpu")[1:, ::2]
    if type(sample) is not torch.Tensor:  # A mode is making tensors of its own.
        return False
    theirs: Any = sample.__reduce_ex__(protocol)
    ours = _reduce(sample)
    return bool(len(theirs) == len(ours) and (theirs[0], theirs[1][1:]) == (ours[0], ours[1][1:]))
