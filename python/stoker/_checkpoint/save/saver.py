"""Makes one rank's saves: walks a state, reuses or remakes its layout, and copies it to a slot."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stoker import Error, InvalidArgument
from stoker._checkpoint import exit_status
from stoker._checkpoint.accelerator import streams
from stoker._checkpoint.quality import Metrics
from stoker._checkpoint.signals import Hold, Interrupted
from stoker._checkpoint.state import pickling
from stoker._checkpoint.state.changes import Comparison, is_added, read_back_warning
from stoker._checkpoint.state.objects import Path, show
from stoker._checkpoint.state.origins import Origins
from stoker._checkpoint.state.shards import ShardFinder
from stoker._checkpoint.state.survey import Survey
from stoker._native import checkpoint as native

from . import restorable, slot_sizing
from .capture import Capture
from .handle import SaveHandle
from .layout import Layout, measure
from .replicas import ReplicaCheck
from .save_order import SaveOrder
from .staging import Staging, filling


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses Python's garbage collector.

    A walk of a state makes enough short-lived tuples to set off a full collection, which would take
    longer than the walk.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Saver:
    """Drives a `native.Writer`. Each failure is raised once, or fails the process at exit."""

    def __init__(
        self,
        new_writer: Callable[[], native.Writer],
        rank: int,
        world_size: int,
        overlap: Sequence[Optimizer],
        attempt: str,
    ) -> None:
        self.writer = new_writer()
        self.staging = Staging(self.writer)
        self.order = SaveOrder()
        self.is_closed = False
        # The classes that a restart's state will have. They are unknown until `restore` is called.
        self._restart_classes: set[str] | None = None
        # What the state was made of at the first `restore`, or failing that at the first save.
        self.origins: Origins | None = None
        self._new_writer = new_writer
        self._rank = rank
        self._world_size = world_size
        self._overlap = overlap
        self._shards = ShardFinder()
        self._layout: Layout | None = None
        self._replicas = ReplicaCheck(attempt, rank, world_size)
        self._warned_of_pickle = self._warned_of_variable = False
        self._stepping: set[int] = set()
        self._hooks = [hook for optimizer in overlap for hook in self._hook_into(optimizer)]
        self._newest: SaveHandle | None = None
        # The saves that are pending, or whose failure the script has not been told of.
        self._outstanding: list[SaveHandle] = []
        self._writer_failure: Error | None = None

    def _hook_into(self, optimizer: Optimizer) -> list[RemovableHandle]:
        """Makes the optimizer's `step` wait for an overlapped copy of its tensors to end."""

        def before_step(stepped: Optimizer, *_: object) -> None:
            self._stepping.add(id(stepped))
            self.staging.fence()

        def after_step(stepped: Optimizer, *_: object) -> None:
            self._stepping.discard(id(stepped))

        return [
            optimizer.register_step_pre_hook(torch.compiler.disable(before_step)),
            optimizer.register_step_post_hook(torch.compiler.disable(after_step)),
        ]

    @property
    def has_saved(self) -> bool:
        return self._newest is not None

    def note_restore(self, origins: Origins, survey: Survey) -> None:
        """Takes the state that `restore` was given for the one that a restart will begin with."""
        self._restart_classes = survey.classes
        if self.origins is None or not (self.origins.from_restore or self.has_saved):
            self.origins = origins

    def save(
        self, hold: Hold, step: int, state: Any, metrics: Metrics, *, durable: bool, is_named: bool
    ) -> SaveHandle:
        """Stages a step. The caller has its turn in `order`, and calls `report` after the hold."""
        self.staging.fence()
        if self.is_closed:
            self._reopen()
        self._replicas.begin_save(step)
        # First the state is walked, and the ranks agree on who writes the replicas.
        with collector_paused():
            try:
                if self.origins is None:
                    self.origins = Origins(state, from_restore=False, is_named=is_named)
                comparison = Comparison(self.origins, state)
                changes = comparison.changes
                is_new = functools.partial(is_added, self.origins, changes, state)
                capture, layout, addresses = self._capture(state, is_new)
            except BaseException as error:
                self._replicas.end_save()
                self.writer.abandon(step, str(error) or type(error).__name__)
                raise
        # Then the writer waits for a slot, and `fill` copies the tensors into it. It is a callback
        # because a signal handler that saves during the wait has to complete this save first.
        handles = []

        def fill(save: native.Save) -> None:
            self._replicas.end_save()
            with collector_paused(), filling(save):
                current = _measure_again(capture, layout) if hold.disturbed else addresses
                # If a handler is saving from inside `optimizer.step`, the rest of that step would
                # not wait for an overlapped copy, so everything is copied now.
                self.staging.stage(save, layout, capture, current, overlap=not self._stepping)
            self._newest = SaveHandle(save, self.staging)
            self._outstanding.append(self._newest)
            handles.append(self._newest)

        hold.disturbed = False
        structure = layout.structure(changes)
        begin = functools.partial(
            self.writer.begin,
            step,
            layout.plan,
            capture.values,
            structure,
            durable=durable,
            metrics=metrics,
        )
        try:
            save = self.order.run(hold, begin, fill)
        except Error:
            self._replicas.end_save()
            raise
        self._replicas.end_save()
        self._warn_of_pickles(capture)
        self._warn_of_variables(comparison.to_read_back)
        return handles[0] if handles else SaveHandle(save, self.staging)

    def _capture(
        self, state: Any, is_new: Callable[[Path], bool]
    ) -> tuple[Capture, Layout, list[int]]:
        capture = Capture(
            state,
            world_size=self._world_size,
            shards=self._shards,
            overlap=self._overlap,
            is_added=is_new,
        )
        form, addresses = measure(capture)
        if self._layout is not None and self._layout.form == form:
            form = self._layout.form
        else:
            restorable.check(capture)
        streams.await_pinned(capture.tensors)
        self.staging.expect(form.devices)
        shares = self._replicas.shares(capture, form)
        if self._layout is None or self._layout.form is not form or self._layout.shares != shares:
            self._layout = Layout(capture, form, self._rank, shares)
        return capture, self._layout, addresses

    def _reopen(self) -> None:
        """Opens a new writer, for a signal handler that saves after `close` has closed the old."""
        self.writer = self._new_writer()
        if self.has_saved:
            self.writer.allow_overwrite()
        self.staging = Staging(self.writer)
        self.is_closed = False

    def report(self, *, but: SaveHandle | None = None) -> None:
        """Gives the writer's warnings, and raises the failures that have not been raised yet.

        `but` is the save that has just been made, whose failure is left for its handle.
        """
        for warning in self.staging.take_warnings():
            warnings.warn(warning, RuntimeWarning, stacklevel=3)
        failures = self._unreported(but)
        for key in failures:
            if isinstance(key, SaveHandle):
                key._reported = True
            exit_status.forget(key)
        self._writer_failure = None
        if failures:
            raise _joined(list(failures.values()))

    def _unreported(self, but: SaveHandle | None = None) -> dict[object, Exception]:
        """Each failure that has not been raised, under its key in `exit_status`."""
        try:
            self.writer.check()
        except Error as error:
            self._writer_failure = error
        self._outstanding = [
            handle
            for handle in self._outstanding
            if not handle._reported and handle._save.state not in ("durable", "skipped")
        ]
        failed = [h for h in self._outstanding if h._save.state == "failed"]
        if any(handle._save not in handle._staging.failures for handle in failed):
            self._writer_failure = None  # The handles report the same failure, with its step.
        failures: dict[object, Exception | None] = {self: self._writer_failure}
        failures |= {handle: handle._outcome(0) for handle in failed if handle is not but}
        return {key: failure for key, failure in failures.items() if failure is not None}

    def await_newest(self, timeout: float | None) -> bool:
        """Whether the newest save has ended in time, well or not."""
        self.staging.fence()
        if self._newest is not None:
            self._newest._outcome(timeout)
        return self._newest is None or self._newest._save.state != "staged"

    def close(self, keep_snapshot: bool) -> Exception | None:
        """Waits for what is pending, and for what signal handlers save meanwhile.

        Returns the unreported failures, which fail the process unless they are raised after all.
        """
        with Hold() as hold, self.order.turn(hold):
            while not self.is_closed:
                self.staging.fence()
                with contextlib.suppress(Interrupted):
                    self._close_writer(hold, keep_snapshot)
                hold.run_handlers()
            for hook in self._hooks:
                hook.remove()
            failures = self._unreported()
        return _joined(list(failures.values())) if failures else None

    def _close_writer(self, hold: Hold, keep_snapshot: bool) -> None:
        try:
            hold.attempt(self.writer.close, keep_snapshot)
        except Error as error:
            self._writer_failure = error
        self.is_closed = True
        self.staging.close()
        # The failures are noted before any signal handler runs, since one may end the process.
        for key, failure in self._unreported().items():
            exit_status.note(key, failure)

    def _warn_of_variables(self, paths: list[Path]) -> None:
        """Warns once of values that a restore will bring back to the state but not a variable."""
        if paths and not self._warned_of_variable:
            self._warned_of_variable = True
            warnings.warn(read_back_warning(paths), UserWarning, stacklevel=4)

    def _warn_of_pickles(self, capture: Capture) -> None:
        """Warns once of a class or function that a restore would refuse to unpickle."""
        if self._warned_of_pickle:
            return
        for path, named, in_stateful in capture.needs:
            for name, value in named.items():
                expected = (
                    self._restart_classes is None or in_stateful or name in self._restart_classes
                )
                if expected and pickling.vouches_for_itself(name, value):
                    continue
                if pickling.safe_global(name) is None:
                    self._warned_of_pickle = True
                    warnings.warn(
                        f"{show(path)} needs {name.replace(':', '.')}, so restoring it will take "
                        "weights_only=False; to avoid that, save plain data, or classes that the "
                        "state given to restore also has",
                        UserWarning,
                        stacklevel=4,
                    )
                    return

    def reserve(self, survey: Survey) -> None:
        """Has slots made in the background for a state like this one, a few steps on."""
        try:
            least, likely = slot_sizing.estimate(survey, self._rank, self._world_size, self._shards)
            plan = native.Plan([native.Item("tensors", dtype="uint8", shape=[least])])
            self.staging.expect(tensor.device for tensor in survey.tensors.values())
        except Exception:  # The save itself will say what is wrong with this state.
            return
        self.staging.reserve(plan, max(0, likely - least))


def _measure_again(capture: Capture, layout: Layout) -> list[int]:
    """The tensors' addresses, which a signal handler may have changed while the save waited."""
    form, addresses = measure(capture)
    if form != layout.form:
        raise InvalidArgument(
            "a signal handler changed the shapes or types in the state while it was being saved; "
            "save it again"
        )
    return addresses


def _joined(failures: Sequence[Exception]) -> Exception:
    first = failures[0]
    if len(failures) == 1:
        return first
    kind = type(first) if isinstance(first, Error) else Error
    return kind("\nand ".join(map(str, failures)))
