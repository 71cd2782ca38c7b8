"""Reports mistakes in a training script that would otherwise lose work, or hang, in silence."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker import InvalidArgument

from .rng import RngState

_WARN_AFTER_SECONDS = 60.0
_OTHER_FORMATS = {
    "checkpoint-*/trainer_state.json": "stoker.huggingface.Trainer",
    "*.ckpt": "Lightning",
    "*.pt": "stoker.load",
    "*.pth": "stoker.load",
}


class StateCheck:
    """Checks the top level of each state that is saved for two common mistakes."""

    def __init__(self) -> None:
        self._last_groups: dict[Any, object] = {}
        self._warned = False

    def __call__(self, state: Any) -> None:
        for key, value in state.items() if isinstance(state, dict) else ():
            if value is RngState:
                raise InvalidArgument(f"{key} is the class; write stoker.RngState()")
            # Each call of an optimizer's `state_dict` makes a new list.
            if type(value) is dict and type(groups := value.get("param_groups")) is list:
                if self._last_groups.get(key) is groups and not self._warned:
                    self._warned = True
                    warnings.warn(
                        f"{key} is the same state_dict() as at the last save, so it misses what "
                        "the optimizer has gained since; put the optimizer itself in the state",
                        stacklevel=3,
                    )
                self._last_groups[key] = groups


def warn_of_other_formats(directory: str) -> None:
    """Warns if a directory in which `restore` found nothing has checkpoints of another format."""
    for pattern, reader in () if directory.startswith("s3://") else _OTHER_FORMATS.items():
        if found := next(Path(directory).glob(pattern), None):
            warnings.warn(
                f"starting afresh, since a Checkpointer does not read {found}; to carry on from "
                f"that, load it once with {reader}",
                stacklevel=4,
            )
            return


@contextlib.contextmanager
def explaining_a_wait(call: str, ranks: int) -> Iterator[None]:
    """Warns if a call that another rank can hold up is taking long."""
    if ranks == 1:
        yield
        return
    text = (
        f"{call} has waited {_WARN_AFTER_SECONDS:.0f} s. Unless storage or a rank is that slow, "
        "check that every rank makes the same Checkpointer calls, on the same shared directory"
    )
    timer = threading.Timer(_WARN_AFTER_SECONDS, warnings.warn, (text, RuntimeWarning))
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
