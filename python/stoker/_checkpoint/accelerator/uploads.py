"""Fills a device's tensors through pinned memory, reading some while others are on their way."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from . import copies, streams
from .pinning import pinned_buffer

# Enough for several threads to read, and for its upload to take milliseconds.
_BATCH_BYTES = 128 << 20
_ALIGNMENT = 64


class _Upload(NamedTuple):
    part: range  # Of the buffer.
    ended: torch.Event


def can_fill(target: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `fill` takes this tensor, for saved elements of that type."""
    return streams.owns(target.device) and target.dtype is dtype


def fill(targets: Sequence[torch.Tensor], read: Callable[[dict[int, torch.Tensor]], None]) -> None:
    """Returns once every target has its contents.

    `read` is called many times, each time with a host tensor to fill for some of the targets'
    positions. If it raises, those targets are left as they were.
    """
    by_device: dict[torch.device, list[int]] = {}
    for position, target in enumerate(targets):
        if target.numel():
            by_device.setdefault(target.device, []).append(position)
    for device, positions in by_device.items():
        batches = list(_batches({position: targets[position].nbytes for position in positions}))
        sizes = [size for _, size in batches]
        # A tensor is checked as a whole, so the buffer must hold the largest.
        room = max(*sizes, min(sum(sizes), 3 * _BATCH_BYTES))
        with torch.accelerator.device_index(device.index), pinned_buffer(room, device) as buffer:
            try:
                _fill_in_turn(targets, batches, buffer, read)
            finally:
                streams.synchronize([device])


def _batches(sizes: dict[int, int]) -> Iterator[tuple[dict[int, int], int]]:
    """Groups the targets. It gives the offset of each within its group, and the group's size."""
    offsets: dict[int, int] = {}
    used = 0
    for position, size in sizes.items():
        if offsets and used + size > _BATCH_BYTES:
            yield offsets, used
            offsets, used = {}, 0
        offsets[position] = used
        used += size + -size % _ALIGNMENT
    yield offsets, used


def _fill_in_turn(
    targets: Sequence[torch.Tensor],
    batches: list[tuple[dict[int, int], int]],
    buffer: torch.Tensor,
    read: Callable[[dict[int, torch.Tensor]], None],
) -> None:
    """Uses the buffer as a ring, and waits only to reuse a part that is still being uploaded."""
    pending: collections.deque[_Upload] = collections.deque()
    part = range(0)
    for offsets, size in batches:
        start = part.stop if part.stop + size <= len(buffer) else 0
        part = range(start, start + size)
        while any(each.part.start < part.stop and start < each.part.stop for each in pending):
            pending.popleft().ended.synchronize()
        hosts = {
            position: copies.shaped_like(buffer[start + offset :], targets[position])
            for position, offset in offsets.items()
        }
        read(hosts)
        for position, host in hosts.items():
            copies.upload(targets[position], host)
        pending.append(_Upload(part, torch.accelerator.current_stream().record_event()))
