"""Storage for `torch.distributed.checkpoint`'s `save`, `async_save` and `load`."""

from stoker._adapters.dcp_direct import async_save
from stoker._adapters.dcp_reader import StorageReader
from stoker._adapters.dcp_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter", "async_save"]
