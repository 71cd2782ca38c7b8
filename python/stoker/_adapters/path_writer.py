"""Stages saves that each name their own path."""

import contextlib
import threading
from collections.abc import Sequence

import torch

from stoker import Error
from stoker._checkpoint.staging import Staging
from stoker._native import checkpoint as native


class PathWriter:
    """One rank's slots, reused from save to save. Thread-safe.

    Every rank of an attempt must call `stage` or `abandon` for each save.
    """

    def __init__(
        self, attempt: str = "", rank: int = 0, world_size: int = 1, timeout: float = 600.0
    ) -> None:
        self._writer = native.Writer(
            None, attempt=attempt, rank=rank, world_size=world_size, commit_timeout=timeout
        )
        self._staging = Staging(self._writer)
        self._lock = threading.RLock()
        self._copier: int | None = None

    @property
    def interrupted(self) -> bool:
        """Whether this thread is inside `stage` already, as a signal handler may be."""
        return self._copier == threading.get_ident()

    def stage(
        self,
        path: str,
        plan: native.Plan,
        tensors: Sequence[torch.Tensor],
        values: Sequence[bytes] = (),
    ) -> native.Save:
        """On return the save survives this process."""
        with self._lock:
            try:
                self._copier = threading.get_ident()
                save = self._writer.begin(0, plan, values, path=path)
                self._staging.stage_tensors(save, plan.offsets, tensors)
            finally:
                self._copier = None
        return save

    def abandon(self, path: str, reason: str) -> None:
        """In place of `stage`: the other ranks' saves fail with `reason`."""
        # Not `Writer.abandon`, which has no path through which to tell other nodes.
        with self._lock, contextlib.suppress(Error):
            self._writer.begin(0, native.Plan([]), path=path).abort(reason)

    def close(self) -> None:
        """Waits for what is pending, and frees the slots."""
        with self._lock:
            self._writer.close()
