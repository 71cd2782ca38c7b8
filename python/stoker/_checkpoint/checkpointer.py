"""The public face of checkpoints."""

import atexit
import os
import warnings
import weakref
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from stoker import Error, InvalidArgument
from stoker._native import checkpoint as native

from . import arguments, candidates, pickling, slips
from .capture import check_root
from .handle import SaveHandle
from .merging import PerRank
from .objects import contents
from .ranks import Ranks, world
from .restoration import Restoration
from .saver import Saver, collector_paused
from .staging import Staging


class Checkpointer:
    """Saves and restores the steps of one run, as `directory/step-<step>/`.

    Every rank makes the same calls, from one thread at a time. Make it after
    `init_process_group`.

    Args:
        directory: Where the steps go: a path at which all ranks see the same files, or
            `s3://bucket/prefix`.
        keep: How many of the most recently saved steps to keep. By default, all.
        keep_every: Also keep every step that is a multiple of this.
        storage_every: Write to storage once in this many steps, and keep the rest in memory.
        overlap: An optimizer, or several. Their parameters and state are then copied beside the
            next forward and backward pass, and must not change until `step` or `wait`.
        overwrite: Lets a run that did not call `restore` save at or below an existing step.
        when_behind: Whether a save waits or is skipped while storage holds up every slot.
        timeout: Seconds that a written step waits for the other ranks' parts before it fails.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: int | None = None,
        *,
        keep_every: int | None = None,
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

        self._schedule = native.StorageSchedule(storage_every, keep_every)
        self._check_state = slips.StateCheck()
        with slips.explaining_a_wait("Checkpointer()", world()[1]):
            self._ranks = Ranks()
            attempt = self._ranks.gather(native.new_attempt())[0]
        writer = native.Writer(
            self._directory,
            attempt=attempt,
            rank=self._ranks.rank,
            world_size=self._ranks.size,
            keep=keep,
            keep_every=keep_every,
            when_behind=when_behind,
            slots=self._schedule.slots,
            commit_timeout=timeout,
        )
        if overwrite:
            writer.allow_overwrite()
        self._saver = Saver(writer, self._ranks.rank, self._ranks.size, overlapped)
        hooks = [self._fence_before_step(optimizer) for optimizer in overlapped]
        # The hooks would keep a dropped checkpointer's hold on its directory.
        self._unhook = weakref.finalize(self, _unhook, self._saver.staging, hooks)
        self._pid = os.getpid()
        self._closed = False
        self._restored_from: str | None = None
        _unclosed[weakref.ref(self)] = self._directory, self._pid

    def _fence_before_step(self, optimizer: Optimizer) -> Any:
        staging = self._saver.staging

        def fence(*_: object) -> None:
            staging.fence()

        return optimizer.register_step_pre_hook(torch.compiler.disable(fence))

    @property
    def restored_from(self) -> str | None:
        """Where the last `restore` read this rank's state: "memory", "peer" or "storage"."""
        return self._restored_from

    def save(self, step: int, state: Any) -> SaveHandle:
        """Copies `state` to the stager. On return it survives this process, and may change.

        Earlier saves' failures that nobody waited for are raised here, after this step has been
        staged all the same.
        """
        self._check_usable()
        if isinstance(state, int) and not isinstance(step, int):
            raise InvalidArgument("the step comes first, as in save(step, state)")
        step = arguments.integer("step", step, 0)
        self._check_state(state)
        with slips.explaining_a_wait("save", self._ranks.size):
            return self._saver.save(step, state, durable=self._schedule.advance_to(step))

    def restore(
        self,
        state: Any,
        step: int | None = None,
        *,
        weights_only: bool = True,
        per_rank: PerRank = None,
        cast: bool = False,
        partial: bool = False,
    ) -> int | None:
        """Fills `state` in place, and returns the step, or None if there is no checkpoint.

        Args:
            step: Take this step or raise. By default, the most recently saved that is intact.
            weights_only: Unpickle only safe types and the classes found in `state`.
            per_rank: At another world size, what to do with values that differed by rank: give
                every rank the "first" rank's, or "skip" them. By default they raise.
            cast: Convert tensors to the dtypes that they have in `state`.
            partial: Restore the keys that `state` and the checkpoint share, and ignore the rest.

        Raises:
            InvalidArgument: The checkpoint does not fit `state`, which is then unchanged.
            Corrupt: No step that was tried is intact. Tensors may be partly overwritten.
            NotFound: There is no such `step`.
        """
        self._check_usable()
        check_root(state)
        arguments.choice("per_rank", per_rank, (None, "first", "skip"))
        step = None if step is None else arguments.integer("step", step, 0)
        self._saver.staging.fence()
        self._restored_from = None
        with slips.explaining_a_wait("restore", self._ranks.size):
            self._ranks.together(self._saver.writer.resubmit)

        def fill(candidate: candidates.Candidate) -> None:
            sources = []

            def prepare() -> Restoration:
                sources.append(candidate.open(self._ranks, per_rank))
                restoration = Restoration(
                    sources[0], state, weights_only=weights_only, cast=cast, partial=partial
                )
                restoration.prepare(candidate.path)
                return restoration

            try:
                restoration = self._ranks.together(prepare)
                if partial or per_rank == "skip":
                    # The next step tried might not overwrite all that a damaged one had.
                    self._ranks.together(restoration.destinations.check)
                self._ranks.together(restoration.read)
                restoration.apply()
                self._restored_from = sources[0].origin
            finally:
                for source in sources:
                    source.close()

        with collector_paused():
            restorable = set(pickling.classes_in([state]))
            restored = candidates.take_newest(self._directory, self._ranks, step, fill)
            self._saver.restorable = restorable
            self._saver.writer.note_restore()
            self._schedule.resume_from(restored)
            # A process that restores no optimizer is unlikely to save.
            if restored is None or any(isinstance(v, Optimizer) for _, v in contents(state)):
                self._saver.reserve(state)
        if restored is None and self._ranks.rank == 0:
            slips.warn_of_other_formats(self._directory)
        return restored

    def close(self) -> None:
        """Waits until the newest step and all pending ones are durable, or raises why not."""
        with slips.explaining_a_wait("close", self._ranks.size):
            self._close(keep_snapshot=False)

    def _close(self, keep_snapshot: bool) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        del _unclosed[weakref.ref(self)]
        self._unhook()
        self._saver.close(keep_snapshot)

    def _leave(self) -> None:
        """Closes for a job that may well be restarted, and then finds its last step in memory."""
        try:
            self._close(keep_snapshot=True)
        except Error as failure:
            # The trainer's own exception or exit status is the one to see.
            warnings.warn(f"a checkpoint failed: {failure}", RuntimeWarning, stacklevel=3)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._leave()

    def _check_usable(self) -> None:
        if self._closed:
            raise InvalidArgument(f"the Checkpointer of {self._directory} is closed")
        if os.getpid() != self._pid:
            raise InvalidArgument("a Checkpointer cannot be used after a fork; make a new one")
        if world()[1] not in (1, self._ranks.size):
            raise InvalidArgument(
                "this Checkpointer was made before init_process_group; make it afterwards"
            )


# The directory and the process of each checkpointer that was never closed.
_unclosed: dict[weakref.ref[Checkpointer], tuple[str, int]] = {}


@atexit.register
def _leave_all() -> None:
    """A scheduler may end the stager with the job, and a failure must not go unheard."""
    for reference, (directory, pid) in list(_unclosed.items()):
        if (checkpointer := reference()) is not None:
            checkpointer._leave()
        elif pid == os.getpid():
            native.settle(directory)


def _unhook(staging: Staging, hooks: list[Any]) -> None:
    staging.fence()
    for hook in hooks:
        hook.remove()
