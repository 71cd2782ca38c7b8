"""Stages saves that each go to a path of their own, and not to a numbered step of one directory."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence

import torch

from stoker import Error
from stoker._checkpoint import exit_status
from stoker._checkpoint.accelerator import streams
from stoker._checkpoint.save.save_order import SaveOrder
from stoker._checkpoint.save.staging import Staging, filling
from stoker._checkpoint.signals import Hold
from stoker._native import checkpoint as native


class PathWriter:
    """One rank's session with the stager, whose slots are reused from save to save.

    Threads and signal handlers may share it. The stager matches the ranks' saves by counting them,
    so every rank of an attempt must call either `stage` or `abandon` for each save.
    """

    def __init__(
        self,
        attempt: str = "",
        rank: int = 0,
        world_size: int = 1,
        timeout: float = 600.0,
        slots: int = 2,
    ) -> None:
        self._writer = native.Writer(
            None,
            attempt=attempt,
            rank=rank,
            world_size=world_size,
            slots=slots,
            commit_timeout=timeout,
        )
        self._staging = Staging(self._writer)
        self._order = SaveOrder()

    def stage(
        self,
        hold: Hold,
        path: str,
        plan: native.Plan,
        tensors: Sequence[torch.Tensor],
        values: Sequence[bytes] = (),
        *,
        awaited: bool = False,
        before_copy: Callable[[], None] = lambda: None,
        after_seal: Callable[[native.Save], None] = lambda _: None,
    ) -> native.Save:
        """Copies the data to the stager. Once this returns, the save survives this process.

        If `before_copy` raises, the save is given up. `after_seal` is called as soon as the copy is
        complete, even if a signal handler completes it and then never returns to this call.
        """

        def fill(save: native.Save) -> None:
            with filling(save):
                before_copy()
                self._staging.stage_tensors(save, plan.offsets, tensors)
            after_seal(save)

        streams.await_pinned(tensors)
        with self._order.turn(hold):
            self._staging.expect(tensor.device for tensor in tensors)
            begin = functools.partial(
                self._writer.begin, 0, plan, values, path=path, awaited=awaited
            )
            save = self._order.run(hold, begin, fill)
        for warning in self._staging.take_warnings():
            warnings.warn(warning, RuntimeWarning, stacklevel=4)
        return save

    def reserve(self, size: int) -> None:
        """Has slots of that size made in the background."""
        self._writer.reserve(native.Plan([]), size)

    def abandon(self, path: str, reason: str) -> None:
        """Gives up this rank's part of a save. The other ranks' parts fail with `reason`."""
        # A save is begun and aborted, because `Writer.abandon` does not know the path, and other
        # nodes learn of the failure only through that path.
        begin = functools.partial(self._writer.begin, 0, native.Plan([]), path=path)
        with Hold() as hold, self._order.turn(hold), contextlib.suppress(Error):
            self._order.run(hold, begin, lambda save: save.abort(reason))

    def close(self) -> None:
        """Waits for pending saves, frees the slots, and raises any failure not yet raised."""
        with Hold() as hold, self._order.turn(hold):
            try:
                hold.wait(self._writer.close)
            finally:
                self._staging.close()

    def close_quietly(self) -> None:
        """Closes when there is no caller to raise to. A failure makes the exit status 1."""
        try:
            self.close()
        except Error as error:
            exit_status.note(self, error)
