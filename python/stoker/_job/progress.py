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
_OPTIMIZERS_DESCRIBED = 4
# Another optimizer that takes this many steps in a row is the one that trains now, as after a
# search for the learning rate.
_STEPS_TO_TAKE_OVER = 10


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
    """Counts the steps of one optimizer, at first the first. Those of any other are heartbeats."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._counted: weakref.ref[Any] | None = None
        self._other, self._others_steps = 0, 0  # The id of the last other to step, and its run.
        self._seen: set[int] = set()
        self._starts: list[str] = []
        self._compiled = types.SimpleNamespace(has_stepped=False)
        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(self._before_step)
        hooks.register_optimizer_step_post_hook(self._after_step)
        connection.on_probe.append(self._pass_on_compiled_steps)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        global _has_begun
        self._counted, self._seen, self._starts, _has_begun = None, set(), [], False

    def _before_step(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        if self._torch.compiler.is_compiling():
            return
        is_new = len(self._seen) < _OPTIMIZERS_DESCRIBED and id(optimizer) not in self._seen
        if is_new and not _is_step_for_allocating():
            self._seen.add(id(optimizer))
            _note_beginning()
            self._tell_start(optimizer)

    def _after_step(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        # A call would break the graph of a compiled step, but Dynamo replays an assignment.
        if self._torch.compiler.is_compiling():
            self._compiled.has_stepped = True
            return
        counted = None if self._counted is None else self._counted()
        if counted is None and _is_step_for_allocating():
            return
        steps = 1
        if counted is not None and counted is not optimizer:
            steps += self._others_steps if self._other == id(optimizer) else 0
            self._other, self._others_steps = id(optimizer), steps
            if steps < _STEPS_TO_TAKE_OVER:
                native.note_heartbeat()
                return
        if counted is not optimizer:
            self._counted = weakref.ref(optimizer)
            _note_beginning()  # Dynamo may have compiled the other hook, and not this one.
        self._others_steps = 0
        for _ in range(steps):
            native.note_optimizer_step()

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
            weights = [each for group in optimizer.param_groups for each in group["params"]]
            # The gradients tell apart runs that begin with the same weights on other data.
            for weight in [each for each in weights if each.grad is not None][-_WEIGHTS_SUMMED:]:
                for tensor, digits in ((weight, 9), (weight.grad, 3)):
                    local = getattr(tensor, "_local_tensor", tensor).detach()
                    self._starts.append(f"{float(local.sum(dtype=torch.float32)):.{digits}g}")
            connection.tell(starting_weights=" ".join(self._starts))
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
