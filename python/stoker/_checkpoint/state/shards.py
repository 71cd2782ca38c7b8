"""Which part of a distributed tensor this rank holds, and which ranks hold the same."""

import copy
import dataclasses
import itertools
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from stoker import InvalidArgument

from .objects import Path, is_instance, show

# The stretches of one dimension that a rank holds, as (start, length), in the order it stores them.
_Runs: TypeAlias = list[tuple[int, int]]
# A piece's offsets in the whole tensor, its offsets in the local tensor, and its sizes.
_Box: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


class Shards(NamedTuple):
    """This rank's part of a distributed tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[tuple[tuple[int, ...], torch.Tensor]]  # Offsets in the whole, and live memory.
    replicas: tuple[int, ...]  # The ranks known to hold these same pieces.
    members: tuple[int, ...]  # The ranks that together hold the whole.


class _Geometry(NamedTuple):
    local_shape: tuple[int, ...]
    boxes: list[_Box]
    replicas: tuple[int, ...]
    members: tuple[int, ...]


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_sharded(value: object) -> bool:
    return is_dtensor(value) or is_instance(
        value, "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    )


def is_pending_collective(value: object) -> bool:
    return is_instance(value, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")


class ShardFinder:
    """Finds the shards of tensors, working out each distinct layout once."""

    def __init__(self) -> None:
        # Meshes are keyed by identity, and kept so that an identity is not reused.
        self._geometries: dict[tuple[int, Any, Any], tuple[Any, _Geometry]] = {}

    def find(self, tensor: Any, path: Path) -> Shards:
        if not is_dtensor(tensor):
            return _sharded_tensor(tensor)
        mesh, shape = tensor.device_mesh, tuple(tensor.shape)
        key = (id(mesh), tensor.placements, shape)
        if key not in self._geometries:
            self._geometries[key] = mesh, _geometry(mesh, tensor.placements, shape, path)
        local_shape, boxes, replicas, members = self._geometries[key][1]
        pieces = []
        if boxes:
            local = _plain_local(tensor._local_tensor, path)
            if local.shape != local_shape:
                raise InvalidArgument(
                    f"{show(path)} has a local shape of {list(local.shape)}, but its placements "
                    f"{tensor.placements} give this rank {list(local_shape)}; shard it as "
                    "distribute_tensor does"
                )
            for offsets, starts, sizes in boxes:
                box = tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))
                pieces.append((offsets, local if len(boxes) == 1 else local.detach()[box]))
        return Shards(shape, tensor.dtype, pieces, replicas, members)


def _plain_local(local: Any, path: Path) -> Any:
    """Looks through wrappers of a single tensor, such as those of float8 training."""
    while type(local) not in (torch.Tensor, torch.nn.Parameter):
        if is_pending_collective(local):
            local = local.trigger_wait()
            continue
        names = local.__tensor_flatten__()[0] if hasattr(local, "__tensor_flatten__") else []
        inner = [getattr(local, name) for name in names]
        if len(inner) != 1 or (inner[0].shape, inner[0].dtype) != (local.shape, local.dtype):
            raise InvalidArgument(
                f"{show(path)} is a DTensor of {type(local).__qualname__}, whose inner tensors "
                "cannot be resharded; put its to_local() in the state to keep it per rank"
            )
        local = inner[0]
    return local


def _sharded_tensor(tensor: Any) -> Shards:
    pieces = [
        (tuple(shard.metadata.shard_offsets), shard.tensor)
        for shard in tensor.local_shards()
        if shard.tensor.numel()
    ]
    members = dist.get_process_group_ranks(tensor._process_group or dist.group.WORLD)
    metadata = tensor.metadata()
    dtype = metadata.tensor_properties.dtype
    return Shards(tuple(metadata.size), dtype, pieces, (dist.get_rank(),), tuple(sorted(members)))


def _geometry(mesh: Any, placements: Any, shape: tuple[int, ...], path: Path) -> _Geometry:
    """Works out which boxes of a DTensor this rank holds, by applying each placement in turn."""
    ranks = mesh.mesh
    members = tuple(sorted(ranks.flatten().tolist()))
    coordinate = mesh.get_coordinate()
    runs: list[_Runs] = [[(0, size)] for size in shape]
    same: list[int | slice] = []
    for axis, placement in enumerate(placements):
        kind = type(placement).__name__
        if kind not in ("Replicate", "Shard", "_StridedShard"):
            raise InvalidArgument(
                f"{show(path)} is a DTensor placed as {placement}, so no rank holds its values; "
                "redistribute it to Shard or Replicate first"
            )
        if kind == "Replicate" or coordinate is None:
            same.append(slice(None))
            continue
        same.append(coordinate[axis])
        # A strided shard is split into `split_factor` parts, and each part among the ranks.
        parts = int(getattr(placement, "split_factor", 1))
        whole = runs[placement.dim]
        runs[placement.dim] = _joined(
            [
                run
                for part in range(parts)
                for run in _chunk(_chunk(whole, parts, part), mesh.size(axis), coordinate[axis])
            ]
        )
    if coordinate is None:
        return _Geometry((), [], (), members)
    local_shape = tuple(sum(length for _, length in along) for along in runs)
    replicas = tuple(sorted(ranks[tuple(same)].flatten().tolist()))
    return _Geometry(local_shape, [] if 0 in local_shape else _boxes(runs), replicas, members)


def _chunk(runs: _Runs, count: int, index: int) -> _Runs:
    """Cuts `runs` into `count` chunks as `torch.chunk` would, and returns number `index`."""
    size = -(-sum(length for _, length in runs) // count)
    skip, chunk = size * index, []
    for start, length in runs:
        taken = min(length - skip, size)
        if taken > 0:
            chunk.append((start + skip, taken))
            size -= taken
        skip = max(0, skip - length)
    return chunk


def _joined(runs: _Runs) -> _Runs:
    joined: _Runs = []
    for start, length in runs:
        if joined and sum(joined[-1]) == start:
            joined[-1] = (joined[-1][0], joined[-1][1] + length)
        else:
            joined.append((start, length))
    return joined


def _boxes(runs: list[_Runs]) -> list[_Box]:
    sides = []
    for along in runs:
        starts = itertools.accumulate((length for _, length in along), initial=0)
        sides.append([(at, start, size) for (at, size), start in zip(along, starts, strict=False)])
    return [
        (tuple(s[0] for s in box), tuple(s[1] for s in box), tuple(s[2] for s in box))
        for box in itertools.product(*sides)
    ]


def sharded_dimensions(tensor: Any) -> list[int | None] | None:
    """For a DTensor, the dimension that each axis of its mesh shards."""
    return [getattr(p, "dim", None) for p in tensor.placements] if is_dtensor(tensor) else None


def empty_beside(
    param: Any, shape: tuple[int, ...], dtype: torch.dtype, dimensions: list[int | None] | None
) -> Any:
    """A new DTensor on the mesh of `param`, for optimizer state that does not exist yet.

    Its memory is where the parameter's is. DTensor's own factories would put it on the mesh's
    device, although FSDP2 may have offloaded the parameter to the host.
    """
    from torch.distributed import tensor as dtensor  # Already loaded, as `param` is a DTensor.

    mesh, beside = param.device_mesh, _plain_local(param._local_tensor, ())
    if shape == tuple(param.shape):
        meta = param._spec.tensor_meta._replace(dtype=dtype)
        spec = dataclasses.replace(param._spec, tensor_meta=meta)
        return dtensor.DTensor(torch.empty_like(beside, dtype=dtype), spec, requires_grad=False)
    if dimensions is None or len(dimensions) != mesh.ndim:
        dimensions = [
            dim if dim is not None and len(shape) == param.ndim and shape[dim] > 1 else None
            for dim in sharded_dimensions(param) or ()
        ]
    placements = [dtensor.Replicate() if d is None else dtensor.Shard(d) for d in dimensions]
    made = dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    local = torch.empty_like(made._local_tensor, device=beside.device)
    return dtensor.DTensor(local, made._spec, requires_grad=False)


def empty_sharded_tensor(like: Any, dtype: torch.dtype) -> Any:
    """A new ShardedTensor with the shards of `like`. Making it takes no collective."""
    metadata = copy.deepcopy(like.metadata())
    metadata.tensor_properties.dtype = dtype
    metadata.tensor_properties.requires_grad = False
    shards = [
        type(shard)(torch.empty_like(shard.tensor, dtype=dtype), shard.metadata)
        for shard in like.local_shards()
    ]
    return type(like)._init_from_local_shards_and_global_metadata(
        shards, metadata, process_group=like._process_group
    )
