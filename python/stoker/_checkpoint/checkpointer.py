"""`stoker.Checkpointer`: checks each call, and hands it to the saver or to a restoration."""

import contextlib
import functools
import inspect
import operator
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal

from torch.optim import Optimizer

from stoker import Cancelled, InvalidArgument
from stoker._checkpoint.loop.steps import CheckpointerCalls, Loop
from stoker._checkpoint.restore import restoration
from stoker._checkpoint.restore.sources.merging import PerRank
from stoker._checkpoint.save import auto_close
from stoker._checkpoint.save.capture import check_root
from stoker._checkpoint.save.handle import SaveHandle
from stoker._checkpoint.save.saver import Saver, collector_paused
from stoker._checkpoint.state.origins import Origins, is_temporary
from stoker._checkpoint.state.survey import Survey
from stoker._job import progress
from stoker._native import checkpoint as native

from . import arguments, exit_status, usage_checks
from .meeting import job_store
from .quality import Metrics, Ranking, plain_metrics
from .ranks import Ranks, world
from .signals import Hold, letting_through


class Checkpointer:
    """Saves and restores the steps of one run, as `directory/step-<step>/`.

    Every rank makes the same calls, from one thread at a time. Make it after
    `init_process_group`.

    Args:
        directory: Where the steps go: a path at which all ranks see the same files, or
            `s3://bucket/prefix`.
        keep: How many of the most recently saved steps to keep. By default, all.
        keep_every: Also keep every step that is a multiple of this.
        keep_best: Also keep this many steps with the best `metric`.
        metric: The name of the metric that ranks steps, for `keep_best` and `step="best"`.
        mode: Whether the lowest value of that metric is the best, or the highest. By default
            it is the lowest, but `step="best"` goes by what the steps were saved with.
        storage_every: Write to storage once in this many steps, and keep the rest in memory.
        overlap: An optimizer, or several. Their parameters and state are then copied beside the
            next forward and backward pass, and must not change until `step` or `wait`.
        overwrite: Lets a run that did not call `restore` save at or below an existing step.
        when_behind: Whether a save waits or is skipped while storage holds up every slot.
        timeout: Seconds that a written step waits for the other ranks' parts before it fails, and
            that a call waits for a stager that the system is restarting.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] | None = None,
        storage_every: int = 1,
        overlap: Optimizer | Iterable[Optimizer] | None = None,
        overwrite: bool = False,
        when_behind: Literal["wait", "skip"] = "wait",
        timeout: float = 600.0,
    ) -> None:
        self._directory = arguments.directory(directory)
        keep_every = 0 if keep_every is None else arguments.integer("keep_every", keep_every, 1)
        storage_every = arguments.integer("storage_every", storage_every, 1)
        keep = 0 if keep is None else arguments.integer("keep", keep, 1)
        arguments.choice("when_behind", when_behind, ("wait", "skip"))
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")
        overlapped = arguments.overlapped(overlap)
        self._ranking = ranking = Ranking(keep_best, metric, mode)

        self._schedule = native.StorageSchedule(storage_every, keep_every)
        self._check_state = usage_checks.StateCheck()
        with usage_checks.explaining_a_wait("Checkpointer()", world()[1]):
            self._ranks = Ranks(timeout)
            attempt = self._ranks.broadcast(native.new_attempt())
            rank, size, slots = self._ranks.rank, self._ranks.size, self._schedule.slots
            path = self._directory

            # This must not refer to `self`, or a dropped checkpointer would never be closed.
            def new_writer() -> native.Writer:
                writer = native.Writer(
                    path,
                    attempt=attempt if size > 1 else native.new_attempt(),
                    rank=rank,
                    world_size=size,
                    keep=keep,
                    keep_every=keep_every,
                    when_behind=when_behind,
                    slots=slots,
                    commit_timeout=timeout,
                    metric=ranking.metric,
                    prefers_high=bool(ranking.prefers_high),
                    keep_best=ranking.keep_best,
                )
                if overwrite:
                    writer.allow_overwrite()
                return writer

            self._saver = self._ranks.together(
                lambda: Saver(new_writer, rank, size, overlapped, attempt)
            )
        self._attempt = attempt
        self._keep_every = keep_every
        self._may_skip = when_behind == "skip"
        self._loop: Loop | None = None
        self._has_left_loop = False
        self._reported: Metrics | None = None  # For the step that the loop is in.
        self._metrics_of_last_save: dict[int, Metrics] = {}  # By its step.
        self._timeout = timeout
        self._pid = os.getpid()
        self._closed = False
        self._close_failure: Exception | None = None
        self._due_in_storage: int | None = None
        self._outcome = restoration.Outcome(None, [])  # Of the last restore.
        # Whether a restore has begun to overwrite the state, and has not finished.
        self._half_restored = False
        # While the handlers that a restore held back are running: the step that it took.
        self._step_being_returned: int | None = None
        self._closer = auto_close.AutoCloser(self, self._saver, self._directory, size)

    @property
    def restored_from(self) -> str | None:
        """Where the last `restore` read this rank's state: "memory", "peer" or "storage"."""
        return self._outcome.restored_from

    @property
    def missing(self) -> list[str]:
        """The keys of this rank's state that the last `restore` left as they were."""
        return list(self._outcome.missing)

    def steps(
        self, state: Any, stop: int, every: int | None = None, **restore_options: Any
    ) -> Iterator[int]:
        """Restores `state` at once, and gives the steps that are left of `range(stop)`.

        It saves after a step's body when that step is due or the last, and closes at the end. A
        body that raised or broke out is not saved. On SIGTERM or SIGUSR1 the ranks finish one and
        the same step, make it durable, run the script's handler, and exit with 128 plus the signal.

        Args:
            every: Save the multiples of this. By default, as often as costs 2% of the time, or up
                to 10% in a job that `stoker run` keeps having to restart.
            restore_options: As for `restore`.
        """
        is_named = not is_temporary(sys.getrefcount(state))
        self._check_usable()
        if self._loop is not None:
            raise InvalidArgument("a Checkpointer runs one loop of steps; make a new one")
        if isinstance(state, int) and not isinstance(stop, int):
            raise InvalidArgument("the state comes first, as in steps(state, stop)")
        stop = arguments.integer("stop", stop, 0)
        every = None if every is None else arguments.integer("every", every, 1)
        try:
            call = inspect.signature(self.restore).bind(state, **restore_options)
        except TypeError as error:
            raise InvalidArgument(f"steps takes the options of restore, and {error}") from None
        call.apply_defaults()
        last = self._restore_and_warn(is_named, **call.arguments)

        def save(step: int) -> SaveHandle:
            reported, self._reported = self._reported, None
            if reported is None:
                return self.save(step, state)
            self._due_in_storage = step
            return self.save(step, state, reported)

        def save_last(step: int) -> SaveHandle:
            if self._may_skip:
                self._saver.await_newest(None)
            return save(step)

        def is_reported() -> bool:
            return self._reported is not None

        ranks = self._ranks.size
        store = job_store(f"stoker/{self._attempt}/steps") if ranks > 1 else None
        self._loop = Loop(every, self._keep_every, store, ranks)
        left = range(0 if last is None else last + 1, stop)
        return self._loop.run(
            left,
            CheckpointerCalls(save, save_last, is_reported, self.close, self._close_unfinished),
        )

    def report(self, /, **metrics: Any) -> None:
        """Gives the step that `steps` is in these metrics, and has it saved to storage.

        Every rank calls it at the same steps. A rank that has no figures calls it with none.
        """
        self._check_usable()
        if self._loop is None:
            raise InvalidArgument("report is for a loop of steps; otherwise pass metrics to save")
        given = plain_metrics((self._reported or {}) | metrics)
        if self._reported is None:
            # A rank that saved alone would be out of step with the others from then on.
            with usage_checks.explaining_a_wait("report", self._ranks.size):
                self._ranks.gather(None)
        self._reported = given

    def _close_unfinished(self) -> None:
        # This does not count as `close`, so that a later call of that still raises a failure.
        self._has_left_loop = True
        if self._reported is not None:
            warnings.warn(
                "the step of the last report was not saved, since its body did not end; to stop "
                "early, break at the top of the next step",
                RuntimeWarning,
                stacklevel=3,
            )
        if not self._closed:
            self._closer.close_unless_held_up(keep_snapshot=True)

    def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None) -> SaveHandle:
        """Copies `state` to the stager. On return it survives this process, and may change.

        Earlier saves' failures that nobody waited for are raised here, after this step has been
        staged all the same.

        Args:
            metrics: Numbers and text to store with the step. The lowest rank that gives any counts.
        """
        is_named = not is_temporary(sys.getrefcount(state))
        self._check_usable()
        if isinstance(state, int) and not isinstance(step, int):
            raise InvalidArgument("the step comes first, as in save(step, state)")
        step = arguments.integer("step", step, 0)
        self._check_state(state)
        self._check_restore_is_over(step)
        # A periodic save may fall on the step that an evaluation has just saved.
        earlier = self._metrics_of_last_save.get(step, {})
        given = earlier if metrics is None else plain_metrics(metrics)
        self._metrics_of_last_save = {step: given}
        self._ranking.check_name(given)
        if not self._saver.has_saved:
            self._closer.close_dropped_in_same_directory()
        with (
            progress.Saving(),
            Hold() as hold,
            usage_checks.explaining_a_wait("save", self._ranks.size),
            self._saver.order.turn(hold),
        ):
            self._closer.arm()
            # A save that was interrupted and is made again must still go to storage.
            if self._schedule.advance_to(step):
                self._due_in_storage = step
            durable = step == self._due_in_storage
            handle = self._saver.save(hold, step, state, given, durable=durable, is_named=is_named)
            handle._goes_to_storage = durable
        if exit_status.has_waited():  # An exit handler is saving, and nothing else would wait.
            self._closer.close(keep_snapshot=True)
        # Earlier failures are raised only now. To raise them first would lose this step, and leave
        # this rank a save behind the others.
        self._saver.report(but=handle)
        return handle

    def _check_restore_is_over(self, step: int) -> None:
        if self._half_restored:
            raise InvalidArgument(
                f"step {step} was not saved: a restore stopped when it had overwritten only part "
                "of the state; call restore again first"
            )
        if self._step_being_returned is not None and step < self._step_being_returned:
            raise InvalidArgument(
                f"step {step} was not saved: the signal came during restore, so the state is that "
                f"of step {self._step_being_returned}, which is stored already"
            )

    def restore(
        self,
        state: Any,
        step: int | Literal["best"] | None = None,
        *,
        rewind: bool = False,
        weights_only: bool = True,
        per_rank: PerRank = None,
        cast: bool = False,
        partial: bool = False,
    ) -> int | None:
        """Fills `state` in place, and returns the step, or None if there is no checkpoint.

        Args:
            step: Take this step or raise. "best" is the intact step with the best `metric`. By
                default, the most recently saved that is intact and has not diverged.
            rewind: Make `step` the newest for good, so that a restart takes it too.
            weights_only: Unpickle only safe types and the classes found in `state`.
            per_rank: At another world size, what to do with values that differed by rank: give
                every rank the "first" rank's, or "skip" them. By default they raise.
            cast: Convert tensors to the dtypes that they have in `state`, and load what another
                class of optimizer or object saved.
            partial: Restore the keys that `state` and the checkpoint share. `missing` lists the
                rest of `state`. It is an error if none of a model's weights is among them.

        Raises:
            InvalidArgument: The checkpoint does not fit `state`, which is then unchanged.
            Corrupt: No step that was tried is intact. Tensors may be partly overwritten.
            NotFound: There is no such `step`.
        """
        is_named = not is_temporary(sys.getrefcount(state))
        given = is_named, state, step, rewind, weights_only, per_rank, cast, partial
        if self._loop is None or not (self._closed or self._has_left_loop):
            return self._restore_and_warn(*given)
        # The loop has closed this checkpointer, and scripts often go on to load their best step.
        metric, mode = self._ranking.metric, self._ranking.mode
        with Checkpointer(self._directory, metric=metric, mode=mode, timeout=self._timeout) as new:
            restored = new._restore_and_warn(*given)
        self._outcome = new._outcome
        return restored

    def _restore_and_warn(
        self,
        is_named: bool,
        state: Any,
        step: int | Literal["best"] | None,
        rewind: bool,
        weights_only: bool,
        per_rank: PerRank,
        cast: bool,
        partial: bool,
    ) -> int | None:
        self._check_usable()
        if not self._saver.has_saved:
            self._closer.close_dropped_in_same_directory()
        options = restoration.Options(weights_only, per_rank, cast, partial)
        interrupted = self._half_restored
        try:
            with progress.Restoring(), Hold() as hold, self._saver.order.turn(hold):
                try:
                    restored, notes = self._restore(hold, state, is_named, step, rewind, options)
                except BaseException as error:
                    interrupted |= isinstance(error, Cancelled) or not isinstance(error, Exception)
                    raise
                interrupted = self._half_restored = False
                self._step_being_returned = restored
        finally:
            self._step_being_returned = None
            # After an ordinary error the script has been told that its state is partly restored,
            # and may save it if it likes. After an interruption it may not know.
            self._half_restored &= interrupted
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=3)
        if restored is None and self._ranks.rank == 0:
            usage_checks.warn_of_other_formats(self._directory)
        return restored

    def _restore(
        self,
        hold: Hold,
        state: Any,
        is_named: bool,
        step: int | Literal["best"] | None,
        rewind: bool,
        options: restoration.Options,
    ) -> tuple[int | None, list[str]]:
        """Returns the step and the warnings. The client library chooses the steps to try."""

        is_best = isinstance(step, str) and step == "best"

        def check_arguments() -> tuple[int | None, Origins, Survey]:
            check_root(state)
            arguments.choice("per_rank", options.per_rank, (None, "first", "skip"))
            wanted = None if step is None or is_best else arguments.integer("step", step, 0)
            earlier = self._saver.origins
            origins = Origins(state, from_restore=True, is_named=is_named, earlier=earlier)
            return wanted, origins, Survey(state)

        def try_step(candidate: native.Step) -> None:
            before_overwriting = functools.partial(self._begin_overwriting, hold)
            self._outcome = restoration.restore_step(
                candidate, state, origins, options, self._ranks, before_overwriting
            )

        self._saver.staging.fence()
        hold.is_harmless = lambda _: True
        self._outcome = restoration.Outcome(None, [])
        with collector_paused():
            with usage_checks.explaining_a_wait("restore", self._ranks.size):
                wanted, origins, survey = self._ranks.together(check_arguments)
            # With several ranks, signals wait for `together`. A handler that ended this rank
            # anywhere else would leave the others stuck in a collective.
            with letting_through() if self._ranks.size == 1 else contextlib.nullcontext():
                restored, notes = self._saver.writer.restore(
                    wanted,
                    rewind,
                    self._ranks.gather,
                    try_step,
                    is_best,
                    self._ranking.prefers_high,
                )
            self._saver.note_restore(origins, survey)
            self._schedule.resume_from(restored)
            self._due_in_storage, self._metrics_of_last_save = None, {}
            # Slots are made ahead only for a process that is likely to save, which one that has
            # restored no optimizer is not.
            if restored is None or survey.optimizers:
                self._saver.reserve(survey if restored is None else Survey(state))
        return restored, [*notes, *self._outcome.warnings, *self._saver.writer.take_warnings()]

    def _begin_overwriting(self, hold: Hold) -> None:
        # From here on only Ctrl-C's own handler may run, since any other might save half a state.
        hold.is_harmless = functools.partial(operator.is_, signal.default_int_handler)
        self._saver.staging.fence()  # A handler may have begun an overlapped copy since the last.
        self._half_restored = True

    def close(self) -> None:
        """Waits until the newest step and all pending ones are durable, or raises why not.

        If it is interrupted, the checkpointer is still open, and `close` may be called again. If
        it has failed, it raises the same error again.
        """
        if self._loop is not None:
            self._loop.end()
        if not self._closed and os.getpid() == self._pid:
            with usage_checks.explaining_a_wait("close", self._ranks.size):
                failure = self._closer.close(keep_snapshot=False)
            self._closed, self._close_failure = True, failure
            self._saver.report()
        elif self._close_failure is not None:
            raise self._close_failure

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._closed:
            return
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.close()
        elif os.getpid() == self._pid:
            if self._loop is not None:
                self._loop.end()
            # The job may well be restarted, and then finds its last step in memory.
            self._closer.close_and_warn(keep_snapshot=True)
            self._closed = True

    def _check_usable(self) -> None:
        # A lone rank can open a new writer for a signal handler that saves during `close`. One of
        # several cannot, since the others would not know of it.
        if self._closed or self._has_left_loop or (self._saver.is_closed and self._ranks.size > 1):
            raise InvalidArgument(f"the Checkpointer of {self._directory} is closed")
        if os.getpid() != self._pid:
            raise InvalidArgument("a Checkpointer cannot be used after a fork; make a new one")
        if world()[1] not in (1, self._ranks.size):
            raise InvalidArgument(
                "this Checkpointer was made before init_process_group; make it afterwards"
            )
