"""The stager's memory for a folder's files.

Each file of a save has a writer with a single slot, and the files come in the same order every
time. So no file waits for an earlier one's write, and the slots add up to one checkpoint.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterable, Iterator

import torch

from stoker._adapters import readers
from stoker._adapters.pending import PendingFiles

# A save with more files than this goes round again, and waits for the first ones' writes.
_MOST_FILES = 8

_writers: dict[int, PendingFiles] = {}
_is_foreseen = contextvars.ContextVar("is_foreseen", default=False)
os.register_at_fork(after_in_child=_writers.clear)


def for_file(position: int) -> PendingFiles:
    return _writers.setdefault(position % _MOST_FILES, PendingFiles(slots=1))


def reserve(sizes: Iterable[int]) -> None:
    """Has slots made in the background for files of about these sizes, ahead of the first save."""
    readers.prepare()
    for position, size in enumerate(() if _is_foreseen.get() else sizes):
        for_file(position).reserve(size)


@contextlib.contextmanager
def reserving_only(sizes: Iterable[int]) -> Iterator[None]:
    """As `reserve`, for a library that knows better than those that it calls in this block."""
    reserve(sizes)
    token = _is_foreseen.set(True)
    try:
        yield
    finally:
        _is_foreseen.reset(token)


def size_of(tensors: Iterable[object]) -> int:
    """The bytes of the plain tensors among these. Sharded and lazy ones count for nothing."""
    plain = torch.Tensor, torch.nn.Parameter
    return sum(each.nbytes for each in tensors if type(each) in plain)  # type: ignore[attr-defined]


def optimizer_size(optimizer: torch.optim.Optimizer) -> int:
    """Foresees the size of the state of PyTorch's Adam and SGD. Others count for nothing."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return 0
    return sum(
        (2 if "betas" in group else bool(group.get("momentum")))
        * size_of(each for each in group["params"] if each.requires_grad)
        for group in optimizer.param_groups
    )
