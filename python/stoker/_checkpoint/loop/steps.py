"""The loop of `Checkpointer.steps`: yields each step, saves those that are due, and stops."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from stoker._checkpoint.save.handle import SaveHandle
from stoker._job import connection, progress

from .interval import FixedInterval, MeasuredInterval
from .loader_workers import LoaderWorkers
from .stop_agreement import LoneStop, StopAgreement
from .stop_signals import StopSignals


class CheckpointerCalls(NamedTuple):
    """What the loop needs of its checkpointer."""

    save: Callable[[int], SaveHandle]
    # Stages a step that must not be skipped, however far storage is behind.
    save_last: Callable[[int], SaveHandle]
    # Whether the body has reported metrics, which makes its step due.
    is_reported: Callable[[], bool]
    close: Callable[[], None]
    # Closes a run that is to be resumed, whose last step therefore stays in memory. It only warns
    # of a failure, which also fails the process at exit.
    close_unfinished: Callable[[], None]


class Loop:
    """One rank's loop. `store` is the job's, under this loop's prefix, or None for one rank."""

    def __init__(self, every: int | None, keep_every: int, store: Any, ranks: int) -> None:
        self._interval = (
            MeasuredInterval(keep_every, store, ranks)
            if every is None
            else FixedInterval(every, keep_every)
        )
        self._stop = LoneStop() if store is None else StopAgreement(store, ranks)
        self._signals = StopSignals(self._stop.ask)
        self._workers = LoaderWorkers()
        self._cleanup = contextlib.ExitStack()
        self._pid = os.getpid()

    def run(self, steps: range, saving: CheckpointerCalls) -> Iterator[int]:
        """Python closes this generator when the body raises or breaks, without saying which."""
        try:
            if steps:
                self._begin(steps[0])
                last = yield from self._run_to_last_save(steps, saving)
                last.wait()
            self.end()
            if (number := self._stop.signal) is not None:
                connection.tell(was_preempted=True)
                self._signals.run_scripts_handlers()
                raise SystemExit(128 + number)
        except BaseException:
            # When Python is shutting down, the exit handlers have closed everything already.
            if os.getpid() == self._pid and not sys.is_finalizing():
                self.end()
                try:
                    saving.close_unfinished()
                finally:
                    # A signal was put off for a save that will not be made, and must not be lost.
                    self._signals.send_again()
            raise
        saving.close()

    def _begin(self, first: int) -> None:
        atexit.register(self.end)
        self._cleanup.callback(atexit.unregister, self.end)
        self._cleanup.callback(self._signals.put_back)
        self._cleanup.callback(self._workers.put_back)
        self._cleanup.callback(self._stop.close)
        self._stop.start(first, self._signals)
        self._signals.catch()
        self._workers.shelter()

    def _run_to_last_save(
        self, steps: range, saving: CheckpointerCalls
    ) -> Generator[int, None, SaveHandle]:
        interval, stop, last = self._interval, self._stop, steps[-1]
        for step in steps:
            yield step
            # The step's body has ended.
            progress.note_loop_step(step)
            self._signals.catch()
            self._workers.shelter()
            if stop.is_last(step) or step == last:
                break
            saved = interval.save_if_due(step, saving.save, saving.is_reported())
            # A request to stop either finds the next step here, or is seen on the line after.
            stop.step = step + 1
            if stop.is_last(step):
                # Every rank must save as often as the others, so only a lone one can try again.
                if saved is not None and not (saved.skipped and isinstance(stop, LoneStop)):
                    return saved
                break
        return saving.save_last(step)

    def end(self) -> None:
        """Gives the process its signals back. It may be called again, and at any time."""
        if os.getpid() == self._pid:
            self._cleanup.close()
