"""Copies one rank's part of a DCP checkpoint to the stager."""

import io
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem

from stoker import AlreadyExists, InvalidArgument
from stoker._checkpoint.signals import Hold
from stoker._checkpoint.state import tensors
from stoker._native import checkpoint as native

from .path_writer import PathWriter


def check_timeout(timeout: float) -> None:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")


def check_is_new(path: str) -> None:
    native.await_queued_writes(path)
    if os.path.exists(os.path.join(path, ".metadata")):
        raise AlreadyExists(f"{path} holds a checkpoint already, and overwrite is False")


def stage_part(
    hold: Hold,
    writer: PathWriter,
    path: str,
    plan: SavePlan,
    planner: SavePlanner,
    *,
    before_reading: Callable[[], None] = lambda: None,
    before_copy: Callable[[], None] = lambda: None,
) -> native.Save:
    """Stages the plan's items. If it raises, the other ranks' parts fail too."""
    try:
        before_reading()
        data = [planner.resolve_data(item) for item in plan.items]
        values = [d.getvalue() for d in data if isinstance(d, io.BytesIO)]
        data = [_dense_data(d, item) for d, item in zip(data, plan.items, strict=True)]
        paths = plan.planner_data or getattr(planner, "mappings", None)
        items = [_native_item(i, d, paths) for i, d in zip(plan.items, data, strict=True)]
        layout = native.Plan(items)
    except BaseException as error:
        writer.abandon(path, str(error) or type(error).__name__)
        raise
    dense = [d for d in data if isinstance(d, torch.Tensor)]
    return writer.stage(hold, path, layout, dense, values, before_copy=before_copy)


def _dense_data(data: Any, item: WriteItem) -> Any:
    if isinstance(data, io.BytesIO):
        return data
    tensor = data if tensors.is_dense(data) else tensors.own_memory(data)
    if tensor is None or not tensors.is_dense(tensor) or (tensor.numel() and not tensor.data_ptr()):
        raise InvalidArgument(
            f"{item.index.fqn} ({type(data).__qualname__}, {tensors.kind_of(data)}) has no dense "
            "memory of its own; save a dense tensor, or use stoker.Checkpointer"
        )
    return tensor


def _native_item(item: WriteItem, data: Any, paths: Any) -> native.Item:
    key = item.index.fqn
    path = paths.get(key, ()) if isinstance(paths, dict) else ()
    if not (isinstance(path, tuple) and all(type(part) in (str, int) for part in path)):
        path = ()
    if isinstance(data, io.BytesIO):
        return native.Item(key, "bytes", path=path)
    tensor_data = item.tensor_data
    if tensor_data is None or tuple(tensor_data.chunk.sizes) != tuple(data.shape):
        raise InvalidArgument(f"the planner gave {key} a shape other than the one that it planned")
    return native.Item(
        key,
        dtype=tensors.dtype_name(data.dtype),
        shape=tensor_data.size,
        offsets=tensor_data.chunk.offsets,
        sizes=tensor_data.chunk.sizes,
        device=str(data.device),
        path=path,
    )
