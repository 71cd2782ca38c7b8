"""Shows `stoker run` the job's steps, and the time that it spends on other things."""

import contextlib
import os
import sys
import types
import weakref
from typing import Any

from stoker import _patches
from stoker._job import SOCKET_VARIABLE, connection
from stoker._job.standby import recipe
from stoker._native import job as native

_WEIGHTS_SUMMED = 4


def heartbeat() -> None:
    """Tells `stoker run` that this process is alive, from code that shows no other sign of it.

    It counts as a step does for `--hang-timeout`, and does nothing outside `stoker run`.
    """
    _note_beginning()
    native.note_heartbeat()


def note_loop_step(step: int) -> None:
    _note_beginning()
    native.note_loop_step(step)


_has_begun = False


def _note_beginning() -> None:
    global _has_begun  # noqa: PLW0603
    if not _has_begun:
        _has_begun = True
        if SOCKET_VARIABLE in os.environ:
            recipe.note_first_step()
            connection.note_training_thread()


class Saving(contextlib.ContextDecorator):
    """A context in which the time counts as lost to saving."""

    def __enter__(self) -> None:
        native.begin_saving()

    def __exit__(self, *_: object) -> None:
        native.end_phase()


class Restoring(Saving):
    def __enter__(self) -> None:
        native.begin_restoring()


class _OptimizerWatch:
    """Counts the steps of the first optimizer to take one. Those of any other are heartbeats."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._first: weakref.ref[Any] | None = None
        self._compiled = types.SimpleNamespace(has_stepped=False)
        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(self._before_step)
        hooks.register_optimizer_step_post_hook(self._after_step)
        connection.on_probe.append(self._pass_on_compiled_steps)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        global _has_begun
        self._first, _has_begun = None, False

    def _before_step(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        if self._torch.compiler.is_compiling():
            return
        if self._first is None and self._is_counted(optimizer):
            self._tell_start(optimizer)

    def _after_step(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        # A call would break the graph of a compiled step, but Dynamo replays an assignment.
        if self._torch.compiler.is_compiling():
            self._compiled.has_stepped = True
        elif self._is_counted(optimizer):
            native.note_optimizer_step()
        elif self._first is not None:
            native.note_heartbeat()

    def _is_counted(self, optimizer: Any) -> bool:
        """Either hook may be the first to ask, since Dynamo can compile one and not the other."""
        if self._first is not None and (first := self._first()) is not None:
            return first is optimizer
        if _is_step_for_allocating():
            return False
        self._first = weakref.ref(optimizer)
        _note_beginning()
        return True

    def _pass_on_compiled_steps(self) -> None:
        if self._compiled.has_stepped:
            self._compiled.has_stepped = False
            native.note_heartbeat()

    def _tell_start(self, optimizer: Any) -> None:
        """Tells where a script that resumes in its own way has resumed, as far as that shows."""
        torch = self._torch
        try:
            states: list[dict[str, Any]] = list(optimizer.state.values())
            taken = states[0].get("step", 0) if states else 0
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return  # To read a tensor would spoil the CUDA graph.
            if int(taken) > 0:
                native.note_optimizer_resumed(int(taken))
            groups = optimizer.param_groups
            trained = [
                each for group in groups for each in group["params"] if each.grad is not None
            ]
            local = [getattr(each, "_local_tensor", each) for each in trained[-_WEIGHTS_SUMMED:]]
            sums = [float(each.detach().sum(dtype=torch.float32)) for each in local]
            connection.tell(starting_weights=" ".join(map(repr, sums)))
        except Exception:  # An optimizer or a tensor of an unusual kind only stays unknown.
            return


def _is_step_for_allocating() -> bool:
    """Distributed Checkpoint steps a fresh optimizer, only to have it allocate its state."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


_optimizers: _OptimizerWatch | None = None


def watch_torch() -> None:
    """Attaches a process that has imported torch, and has it report its steps and compiling."""
    global _optimizers  # noqa: PLW0603
    if _optimizers is None and connection.attach():
        _optimizers = _OptimizerWatch(sys.modules["torch"])
        _patches.watch(_patches.JOB)
