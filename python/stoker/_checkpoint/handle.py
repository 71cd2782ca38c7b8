"""What a save returns."""

from stoker._native import checkpoint as native

from .staging import Staging


class SaveHandle:
    """One save on its way to storage. Dropping it changes nothing."""

    def __init__(self, save: native.Save, staging: Staging | None = None) -> None:
        self._save = save
        self._staging = staging

    @property
    def step(self) -> int:
        return self._save.step

    @property
    def skipped(self) -> bool:
        """Whether nothing was saved, because storage was behind and `when_behind` is "skip"."""
        return self._save.state == "skipped"

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._save.done()

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the step is durable, or raises why it is not.

        A step that was to stay in memory is written now. After `timeout` seconds this raises
        `stoker.Timeout`, and the save goes on.
        """
        if self._staging is not None:
            self._staging.fence()
            self._staging.raise_failure(of=self._save)
        self._save.wait(timeout)
