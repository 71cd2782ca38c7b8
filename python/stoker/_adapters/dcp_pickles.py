"""Unpickles a DCP checkpoint as `Checkpointer.restore` would: only types known to be safe."""

import io
import os
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from stoker import Corrupt, InvalidArgument
from stoker._checkpoint.restore.sources import stock_metadata
from stoker._checkpoint.restore.sources.stock import LARGEST_METADATA_MIB
from stoker._checkpoint.state.objects import class_name
from stoker._checkpoint.state.pickling import Trust, UntrustedError, restricted_loads
from stoker._limited_read import read_limited

_METADATA_PARTS = {
    class_name(part): part
    for part in (
        *(each for each in vars(metadata).values() if isinstance(each, type)),
        filesystem._StorageInfo,
        torch.serialization._get_layout,
    )
    if part.__module__.startswith(("torch.distributed.checkpoint.", "torch.serialization"))
}


class _SafeTypes(Trust):
    """Trusts only PyTorch's safe types.

    A `Checkpointer` also trusts the classes of the objects in the state that it restores. That
    cannot be done here, because DCP replaces those objects with their state dicts before a reader
    sees them.
    """

    remedy = "is not one of PyTorch's safe types; give it to torch.serialization.add_safe_globals"

    def __init__(self) -> None:
        super().__init__(weights_only=True)


def load_metadata(path: os.PathLike[str]) -> metadata.Metadata:
    """Unpickles DCP's own classes and the safe types, and nothing else."""
    data = read_limited(path, LARGEST_METADATA_MIB)
    trust = _SafeTypes()
    try:
        loaded = restricted_loads(data, lambda name: _METADATA_PARTS.get(name) or trust.find(name))
        if type(loaded) is not metadata.Metadata:
            raise ValueError("it is not DCP's metadata")
        stock_metadata.listing(loaded)
        if not isinstance(loaded.storage_meta, metadata.StorageMeta | None):
            raise ValueError("it does not describe its storage as DCP does")
    except UntrustedError as error:
        raise InvalidArgument(f"{path} was not loaded: {error}") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise Corrupt(f"{path} is damaged: {error!r}") from error
    return loaded


class CheckedPlanner:
    """Stands in for a planner, and gives it only values that are safe for it to unpickle."""

    def __init__(self, planner: LoadPlanner) -> None:
        self._planner = planner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)

    def load_bytes(self, item: ReadItem, value: io.BytesIO) -> None:
        try:
            _SafeTypes().load_archive(io.BytesIO(value.getvalue()))
        except UntrustedError as error:
            raise InvalidArgument(f"{item.dest_index.fqn}: {error}") from error
        except Exception as error:
            # Another planner may store bytes in a format of its own, which are no pickle at all.
            is_archive = value.getvalue().startswith(b"PK\3\4")
            if is_archive or type(self._planner).load_bytes is DefaultLoadPlanner.load_bytes:
                raise InvalidArgument(
                    f"{item.dest_index.fqn} cannot be unpickled: {error!r}"
                ) from error
        self._planner.load_bytes(item, value)
