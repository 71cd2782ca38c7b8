"""One rank's saves: captures a state, reuses or remakes its layout, and stages it."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from stoker._native import checkpoint as native

from . import optimizers, pickling
from .capture import Capture
from .handle import SaveHandle
from .layout import Layout, measure
from .objects import show
from .shards import ShardFinder
from .staging import Staging

# For estimates: room for the objects that are not looked into, and for one tensor's framing.
_HEADROOM = 1 << 18
_RECORD_BYTES = 2048


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes enough short-lived tuples to set off a full collection, which outlasts it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Saver:
    """Drives a `native.Writer`. One thread at a time may use it."""

    def __init__(
        self, writer: native.Writer, rank: int, world_size: int, overlap: Sequence[Optimizer]
    ) -> None:
        self.writer = writer
        self.staging = Staging(writer)
        # The classes that a restart's state will have, once one such state has been seen.
        self.restorable: set[str] | None = None
        self._rank = rank
        self._world_size = world_size
        self._overlap = overlap
        self._shards = ShardFinder()
        self._layout: Layout | None = None
        self._warned_of_pickle = False

    def save(self, step: int, state: Any, *, durable: bool) -> SaveHandle:
        self.staging.fence()
        with collector_paused():
            save = self._stage(step, state, durable)
        self._pass_on_warnings(stacklevel=4)
        # Only now, so that an old failure costs no new step and all ranks' saves stay in line.
        self.staging.raise_failure()
        self.writer.check()
        return SaveHandle(save, self.staging)

    def _stage(self, step: int, state: Any, durable: bool) -> native.Save:
        try:
            capture = Capture(
                state, world_size=self._world_size, shards=self._shards, overlap=self._overlap
            )
            form, addresses = measure(capture)
            if self._layout is None or self._layout.form != form:
                self._layout = Layout(capture, form, self._rank)
        except BaseException as error:
            self.writer.abandon(step, str(error) or type(error).__name__)
            raise
        layout = self._layout
        save = self.writer.begin(
            step, layout.plan, capture.values, layout.structure, durable=durable
        )
        if save.state != "skipped":
            self.staging.stage(save, layout, capture, addresses)
            self._warn_of_pickles(capture)
        return save

    def _pass_on_warnings(self, stacklevel: int) -> None:
        for warning in self.writer.take_warnings():
            warnings.warn(warning, RuntimeWarning, stacklevel=stacklevel)

    def _warn_of_pickles(self, capture: Capture) -> None:
        if self._warned_of_pickle:
            return
        for path, named, in_stateful in capture.needs:
            for name, value in named.items():
                expected = self.restorable is None or in_stateful or name in self.restorable
                if expected and pickling.vouches_for_itself(name, value):
                    continue
                if pickling.safe_global(name) is None:
                    self._warned_of_pickle = True
                    warnings.warn(
                        f"{show(path)} needs {name.replace(':', '.')}, so restoring it will take "
                        "weights_only=False; to avoid that, save plain data, or classes that the "
                        "state given to restore also has",
                        UserWarning,
                        stacklevel=5,
                    )
                    return

    def reserve(self, state: Any) -> None:
        """Has slots made in the background for a state like this one, a few steps on."""
        try:
            capture = Capture(state, world_size=self._world_size, shards=self._shards, sizing=True)
            layout = Layout(capture, measure(capture)[0], self._rank)
        except Exception:  # The save itself will say what is wrong with this state.
            return
        staged = {id(capture.tensors[transfer.tensor]) for transfer in layout.now}
        extra = sum(map(len, capture.values)) + _HEADROOM
        for optimizer in capture.index.optimizers:
            if not optimizer.state:
                copies = optimizers.expected_copies(optimizer)
                local = [getattr(p, "_local_tensor", p) for p in optimizers.parameters(optimizer)]
                sizes = [p.nbytes for p in local if id(p) in staged]
                extra += copies * sum(sizes) + (copies + 1) * _RECORD_BYTES * len(sizes)
        self.writer.reserve(layout.plan, extra)

    def close(self, keep_snapshot: bool) -> None:
        self.staging.close()
        self.writer.close(keep_snapshot)
        self.staging.raise_failure()
        self._pass_on_warnings(stacklevel=5)
