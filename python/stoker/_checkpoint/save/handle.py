"""`stoker.SaveHandle`, by which a script waits for one save."""

from stoker._checkpoint import exit_status, signals
from stoker._native import checkpoint as native

from .staging import Staging


class SaveHandle:
    """One save on its way to storage. Dropping it changes nothing."""

    def __init__(self, save: native.Save, staging: Staging) -> None:
        self._save = save
        self._staging = staging
        # Whether `wait` has raised this save's failure to the script.
        self._reported = False
        # False for a step that `storage_every` leaves in memory.
        self._goes_to_storage = True

    @property
    def step(self) -> int:
        return self._save.step

    @property
    def skipped(self) -> bool:
        """Whether nothing was saved, because storage was behind and `when_behind` is "skip"."""
        return self._save.state == "skipped"

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        with signals.Hold() as hold:
            return hold.wait(self._save.done)

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the step is durable, or raises why it is not.

        A step that was to stay in memory is written now. After `timeout` seconds this raises
        `stoker.Timeout`, and the save goes on.
        """
        self._staging.fence()
        if (failure := self._outcome(timeout)) is not None:
            if self._save.state == "failed":
                self._reported = True
                exit_status.forget(self)
            raise failure

    def _outcome(self, timeout: float | None) -> Exception | None:
        """What `wait` would raise, for a save that is no longer being copied."""
        return self._staging.failures.get(self._save) or signals.outcome_of(self._save, timeout)
