"""The shape of the dictionary that `Device.memory_stats` returns."""

from typing import TypedDict


class AllocatorEvent(TypedDict):
    action: str
    bytes: int
    buffer: int
    label: str
    seconds: float


class MemoryStats(TypedDict):
    """One client's use of a device's memory, with its allocator's latest events in `history`."""

    allocated_bytes: int
    peak_allocated_bytes: int
    reserved_bytes: int
    quota_bytes: int
    buffers: int
    allocations: int
    cache_hits: int
    history: list[AllocatorEvent]
