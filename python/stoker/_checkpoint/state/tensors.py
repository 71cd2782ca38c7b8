"""Takes the tensors that are not one block of strided memory apart, and puts them together."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stoker import InvalidArgument

from .objects import Path, class_name, show

_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InvalidArgument(f"torch {torch.__version__} has no dtype {name}; use a newer one")
    return dtype


def is_dense(tensor: Any) -> bool:
    """Whether it is an ordinary tensor: a shape and strides over memory."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a tensor to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view of its values as integers, since torch lacks kernels for some dtypes."""
    tensor = tensor.resolve_conj().resolve_neg()
    return tensor if tensor.is_complex() else tensor.view(_SAME_SIZE[tensor.element_size()])


def is_dense_run(tensor: torch.Tensor) -> bool:
    """Whether its memory holds just its values, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def dense_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its values' bytes in row-major order, on its device. They are copied only if need be."""
    dense = tensor if is_dense_run(tensor) else as_bits(tensor).contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def slices(tensor: torch.Tensor, most_bytes: int) -> Iterator[torch.Tensor]:
    """Views of at most that size, which together are its elements in row-major order."""
    if tensor.nbytes <= most_bytes:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(most_bytes // tensor.itemsize)
    elif rows := most_bytes * len(tensor) // tensor.nbytes:
        # `split` would make every view at once, and an expanded tensor may have billions.
        yield from (tensor[first : first + rows] for first in range(0, len(tensor), rows))
    else:
        for row in tensor.unbind():
            yield from slices(row, most_bytes)


def copy_bits(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """`copy_` between equal dtypes, including those for which torch has no kernel."""
    target, source = target.detach(), source.detach()
    if not (source.is_complex() or source.is_neg() or target.is_neg()):
        raw = _SAME_SIZE[source.element_size()]
        target, source = target.view(raw), source.view(raw)
    target.copy_(source, non_blocking=non_blocking)


def kind_of(tensor: Any) -> str:
    """The name under which the state tree records how `tensor` is laid out."""
    if tensor.is_nested:
        return "jagged" if tensor.layout is torch.jagged else "nested"
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return "subclass"
    if tensor.is_meta:
        return "meta"
    return "quantized" if tensor.is_quantized else str(tensor.layout).removeprefix("torch.")


def take_apart(tensor: Any, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A description of `tensor` in JSON's types, and the parts that hold its contents."""
    kind = kind_of(tensor)
    about: dict[str, Any] = {
        "kind": kind,
        "dtype": dtype_name(tensor.dtype),
        "shape": None if tensor.is_nested else tuple(tensor.shape),
        "device": str(tensor.device),
        "requires_grad": tensor.requires_grad,
        "parameter": type(tensor) is torch.nn.Parameter,
    }
    if kind == "subclass":
        about |= {"class": class_name(type(tensor)), "strides": tensor.stride()}
        return about, {"data": own_memory(tensor), "attributes": subclass_attributes(tensor)}
    tensor = tensor.detach()
    if kind == "sparse_coo":
        about["coalesced"] = tensor.is_coalesced()
        return about, {"indices": tensor._indices(), "values": tensor._values()}
    if kind in _COMPRESSED:
        return about, {name: getattr(tensor, name)() for name in (*_COMPRESSED[kind], "values")}
    if kind == "quantized":
        return about, _quantized_parts(tensor, about)
    if kind == "jagged":
        about["ragged_dim"] = tensor._ragged_idx
        return about, {name: getattr(tensor, name)() for name in ("values", "offsets", "lengths")}
    if kind == "nested":
        return about, {"rows": list(tensor.unbind())}
    if kind == "_mkldnn":
        return about, {"dense": tensor.to_dense()}
    if kind == "meta":
        about["strides"] = tensor.stride()
        return about, {}
    raise InvalidArgument(f"{show(path)} has the layout {kind}, which cannot be saved")


def _quantized_parts(tensor: Any, about: dict[str, Any]) -> dict[str, Any]:
    storage = tensor.untyped_storage()
    about |= {"strides": tensor.stride(), "offset": tensor.storage_offset()}
    about["scheme"] = str(tensor.qscheme()).removeprefix("torch.")
    parts = {"storage": torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    about["axis"] = tensor.q_per_channel_axis()
    return parts | {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
    }


def own_memory(tensor: Any) -> torch.Tensor | None:
    """A subclass's memory as a plain tensor; None for a wrapper, which has none."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wraps and not (torch._C._has_storage(tensor) and tensor.data_ptr()):
            return None
        return torch.Tensor._make_subclass(torch.Tensor, tensor)


def subclass_attributes(tensor: Any) -> Any:
    return torch._utils._get_obj_state(tensor) or {}


def put_together(about: dict[str, Any], parts: dict[str, Any], cls: Any, device: Any) -> Any:
    """Undoes `take_apart`. `cls` is the class of a subclass; `device` is where the parts are."""
    kind, shape, dtype = about["kind"], about["shape"], dtype_named(about["dtype"])
    tensor: Any
    if kind == "subclass":
        if parts["data"] is None:
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, shape, strides=about["strides"], dtype=dtype, device=device
            )
        else:
            tensor = torch.Tensor._make_subclass(cls, parts["data"])
        set_subclass_attributes(tensor, parts["attributes"])
    elif kind == "sparse_coo":
        tensor = torch.sparse_coo_tensor(
            parts["indices"],
            parts["values"],
            shape,
            device=device,
            is_coalesced=about["coalesced"],
            check_invariants=True,
        )
    elif kind in _COMPRESSED:
        compressed, plain = (parts[name] for name in _COMPRESSED[kind])
        tensor = torch.sparse_compressed_tensor(
            compressed,
            plain,
            parts["values"],
            shape,
            layout=getattr(torch, kind),
            device=device,
            check_invariants=True,
        )
    elif kind == "quantized":
        tensor = _quantized(about, parts, dtype)
    elif kind == "jagged":
        tensor = torch.nested.nested_tensor_from_jagged(
            parts["values"], parts["offsets"], parts["lengths"], jagged_dim=about["ragged_dim"]
        )
    elif kind == "nested":
        tensor = torch.nested.nested_tensor(parts["rows"], dtype=dtype, device=device)
    elif kind == "_mkldnn":
        tensor = parts["dense"].to_mkldnn()
    else:
        tensor = torch.empty_strided(shape, about["strides"], dtype=dtype, device="meta")
    return tensor


def set_subclass_attributes(tensor: Any, attributes: Any) -> None:
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(attributes)
    elif attributes:
        torch._utils._set_obj_state(tensor, attributes)


def _quantized(about: dict[str, Any], parts: dict[str, Any], dtype: torch.dtype) -> Any:
    scheme = (getattr(torch, about["scheme"]), parts["scale"], parts["zero_point"])
    storage = torch.storage.TypedStorage(
        wrap_storage=parts["storage"].untyped_storage(), dtype=dtype, _internal=True
    )
    return torch._utils._rebuild_qtensor(
        storage,
        about["offset"],
        about["shape"],
        about["strides"],
        (*scheme, about["axis"]) if "axis" in about else scheme,
        False,
        {},
    )


def can_assign(target: Any, source: Any) -> bool:
    if target.is_quantized:
        same = target.dtype is source.dtype and target.qscheme() == source.qscheme()
        return bool(same) and target.dtype not in (torch.quint4x2, torch.quint2x4)
    return not target.is_nested


def assign(target: Any, source: Any) -> None:
    """Gives a sparse, quantized or MKL-DNN tensor the contents of another of its kind."""
    with torch.no_grad():
        if kind_of(target) in _COMPRESSED:
            target.resize_as_sparse_(source)
        target.copy_(source)
