"""Lays tensors out as `safetensors.torch.save_file` does, without copying them."""

import itertools
import json
import struct
from typing import Any

import torch

# A file's tensors are sorted by dtype in this order, and then by name.
_DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_ORDER = {dtype: position for position, dtype in enumerate(_DTYPES)}
_HEADER_ALIGNMENT = 8


def pieces(tensors: Any, metadata: Any) -> list[torch.Tensor] | None:
    """Returns the file's bytes: its header, and then a view of each tensor.

    Returns None for anything unusual, which the library should write or refuse itself.
    """
    if not (isinstance(tensors, dict) and isinstance(metadata, dict | None)):
        return None
    texts = [*tensors, *itertools.chain.from_iterable((metadata or {}).items())]
    if not all(isinstance(text, str) and text.isprintable() for text in texts):
        return None
    if "__metadata__" in tensors or not all(map(_is_plain, tensors.values())):
        return None
    if _any_overlap(list(tensors.values())):
        return None
    header: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    data, end = [], 0
    for name in sorted(tensors, key=lambda name: (_ORDER[tensors[name].dtype], name)):
        tensor = tensors[name].detach()
        start, end = end, end + tensor.nbytes
        dtype = _DTYPES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
        if tensor.numel():
            data.append(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    start_of_file = bytearray(struct.pack("<Q", len(text)) + text)
    return [torch.frombuffer(start_of_file, dtype=torch.uint8), *data]


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.dtype in _DTYPES
        and not (tensor.is_nested or tensor.is_meta or tensor.is_neg())
        and tensor.is_contiguous()
        and (not tensor.numel() or tensor.untyped_storage().nbytes() >= tensor.nbytes)
    )


def _any_overlap(tensors: list[torch.Tensor]) -> bool:
    runs = sorted((str(t.device), t.data_ptr(), t.nbytes) for t in tensors if t.numel())
    return any(
        device == next_device and start + size > next_start
        for (device, start, size), (next_device, next_start, _) in itertools.pairwise(runs)
    )
