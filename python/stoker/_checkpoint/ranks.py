"""Collectives by which the ranks of a job agree when they open and restore. A save uses none."""

import pickle
import weakref
import zlib
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

import stoker

from . import signals
from .meeting import Meeting

_T = TypeVar("_T")
# When ranks fail differently, all raise the error that is lowest here. Any other counts as 0.
_MILDNESS = {"NotFound": 1, "Corrupt": 2}
_MOST_BYTES_A_ROUND = 4 << 20  # A TCPStore refuses a value of more than 8 MiB.


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class Ranks:
    """All ranks of the job. They meet in its store, apart from the trainer's own collectives.

    Making one, and every method, is a collective.
    """

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = world()
        if self.size > 1:
            self._group = weakref.ref(dist.group.WORLD)
            self._meeting = Meeting("Checkpointer", self.rank, self.size, timeout)

    def gather(self, value: _T) -> list[_T]:
        if self.size == 1:
            return [value]
        if self._group() is None or self._group() is not dist.group.WORLD:
            raise stoker.InvalidArgument(
                "the process group was destroyed after this Checkpointer was made; make a new one"
            )
        return self._meeting.gather(value)

    def broadcast(self, value: _T) -> _T:
        """Returns a copy of rank 0's value, of any size."""
        unsent = zlib.compress(pickle.dumps(value), 1) if self.rank == 0 else b""
        received, is_last = b"", False
        while not is_last:
            part, unsent = unsent[:_MOST_BYTES_A_ROUND], unsent[_MOST_BYTES_A_ROUND:]
            part, is_last = self.gather((part, not unsent))[0]
            received += part
        copy: _T = pickle.loads(zlib.decompress(received))
        return copy

    def together(self, action: Callable[[], _T]) -> _T:
        """Runs `action` on every rank. If it raises on any, it raises on all.

        Callers carry on after `Corrupt` and `NotFound`, so all ranks get those or none does.
        """
        try:
            # A signal that lands here, and not in a collective, can be told to the other ranks.
            with signals.letting_through():
                result = action()
        except BaseException as error:
            if self.size > 1:
                kind, message = describe_error(error)
                worst = self._worst((kind, message))
                if worst is not None and kind in _MILDNESS and type(worst).__name__ != kind:
                    raise worst from error
            raise
        if (worst := self._worst(None)) is not None:
            raise worst
        return result

    def _worst(self, own: tuple[str, str] | None) -> Exception | None:
        """Gathers each rank's failure, if it has one, and returns the gravest."""
        failures = [(rank, *failure) for rank, failure in enumerate(self.gather(own)) if failure]
        if not failures:
            return None
        rank, kind, message = min(failures, key=lambda failure: _MILDNESS.get(failure[1], 0))
        error: Exception = getattr(stoker, kind, stoker.Error)(f"on rank {rank}: {message}")
        return error


def describe_error(error: BaseException) -> tuple[str, str]:
    """The name of the `stoker.Error` that other ranks raise for `error`, and its message."""
    if not isinstance(error, Exception):
        return "Cancelled", f"the call was interrupted by {error!r}"
    if not isinstance(error, stoker.Error):
        return "Error", repr(error)
    public = next(kind for kind in type(error).__mro__ if kind.__module__ == "stoker")
    return public.__name__, str(error)
