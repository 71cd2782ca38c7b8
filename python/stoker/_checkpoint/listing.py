"""Lists and follows a run's steps from outside it, as an evaluator does."""

import dataclasses
import os
import time
from collections.abc import Iterator

from stoker import InvalidArgument
from stoker._native import checkpoint as native

from . import arguments

_SHORTEST_PAUSE_SECONDS = 0.1
# A listing of many steps, or of a distant store, is repeated less often.
_PAUSE_PER_LISTING = 20


@dataclasses.dataclass(frozen=True)
class StepInfo:
    """One step of a run, as `list_steps` and `follow` give it.

    Attributes:
        status: As `stoker checkpoint ls` gives it, such as "committed" or "diverged".
        metrics: What was given to `save` or `report`.
        path: The step's folder.
    """

    step: int
    status: str
    metrics: dict[str, bool | int | float | str]
    path: str


def _describe(found: native.Step) -> StepInfo:
    return StepInfo(found.step, found.shown_status, found.metrics, found.path)


def list_steps(directory: str | os.PathLike[str]) -> list[StepInfo]:
    """Returns a run's steps, lowest first. A directory that does not exist has none."""
    newest_first = native.list_steps(arguments.directory(directory))
    return sorted(map(_describe, reversed(newest_first)), key=lambda each: each.step)


def follow(directory: str | os.PathLike[str], timeout: float | None = None) -> Iterator[StepInfo]:
    """Yields a run's committed steps in the order of their saving, and then each as it commits.

    A step that is pruned before its turn is left out. The directory need not exist yet.

    Args:
        timeout: End once this many seconds pass with no new step. By default it never ends.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidArgument(f"timeout must be a number of seconds or None, not {timeout!r}")
    return _follow(arguments.directory(directory), timeout)


def _follow(directory: str, timeout: float | None) -> Iterator[StepInfo]:
    given: set[tuple[str, int]] = set()
    waiting_since = time.monotonic()
    while True:
        began = time.monotonic()
        committed = [each for each in native.list_steps(directory) if each.status == "committed"]
        pause = max(_SHORTEST_PAUSE_SECONDS, (time.monotonic() - began) * _PAUSE_PER_LISTING)
        for found in reversed(committed):
            if (found.attempt, found.sequence) not in given:
                given.add((found.attempt, found.sequence))
                yield _describe(found)
                waiting_since = time.monotonic()
                if waiting_since > began + pause:
                    break  # The rest may have been pruned while the caller worked.
        else:
            left = pause if timeout is None else waiting_since + timeout - time.monotonic()
            if left <= 0 and began >= waiting_since:
                return
            time.sleep(min(pause, max(0.0, left)))
