"""Removes old checkpoints, but only once the saves that replace them are durable."""

import os
import threading
import warnings
from collections.abc import Callable

from stoker._checkpoint import signals

from . import readers
from .pending import pending


class Removals:
    """The removals that are waiting for saves, each on a thread of its own.

    If a save fails or this process dies, the removal does not happen. That leaves one checkpoint
    too many, which is safer than one too few.
    """

    def __init__(self) -> None:
        self._threads: dict[str, threading.Thread] = {}

    def request(self, path: str, remove: Callable[[], None]) -> None:
        """Calls `remove` once every save that is pending now is durable, and never if one fails."""
        self.wait(path)
        saves = pending.current_batch()
        if not saves:
            remove()
            return

        def remove_later() -> None:
            try:
                if saves.succeeds():
                    with readers.not_waiting():
                        remove()
            except OSError as error:
                warnings.warn(f"could not remove {path}: {error}", RuntimeWarning, stacklevel=1)

        thread = threading.Thread(target=remove_later, name="stoker-removal")
        thread.start()
        self._threads = {p: t for p, t in self._threads.items() if t.is_alive()} | {path: thread}

    def wait(self, path: str | None = None) -> None:
        """Waits until the removal of `path`, or every removal, has happened or been cancelled."""
        for removed_path, thread in self._threads.items():
            if path in (None, removed_path):
                signals.join(thread)


removals = Removals()
os.register_at_fork(after_in_child=removals.__init__)  # type: ignore[misc]
