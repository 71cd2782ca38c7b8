"""Remembers which checkpoints a job wrote, for its restarts under `stoker run --checkpoints`.

`stoker run` names a file that lasts as long as the job, and the rank that saves appends lines of
JSON to it. A *training* is one call of `train` or `fit`. A restart's training continues an earlier
one if it is the same command's, and as many others of that command came before it in its attempt.
"""

import contextlib
import hashlib
import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from stoker._job import CHECKPOINTS_VARIABLE


def begin_training(model: torch.nn.Module, settings: Mapping[str, Any]) -> "Training | None":
    """Returns None unless the job was run with `--checkpoints`."""
    if not (log := os.environ.get(CHECKPOINTS_VARIABLE)):
        return None
    # Text is left out, since names of runs and folders often have the time in them.
    numbers = sorted((str(k), v) for k, v in settings.items() if type(v) in (int, float, bool))
    lazy = torch.nn.parameter.is_lazy
    shapes = [None if lazy(each) else tuple(each.shape) for each in model.parameters()]
    return Training(Path(log), _digest((type(model).__qualname__, shapes, numbers)))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


class Training:
    def __init__(self, log: Path, settings: str) -> None:
        self._log = log
        self._settings = settings
        command = _digest((os.getcwd(), sys.argv))
        # Either `stoker run` or torchrun may have restarted it.
        attempt = [os.environ.get(n) for n in ("STOKER_ATTEMPT", "TORCHELASTIC_RESTART_COUNT")]
        beginning = {"began": command, "attempt": attempt}
        self._name = f"{command}-{list(self._lines()).count(beginning)}"
        self._append(beginning)

    def note(self, checkpoint: str, witness: str) -> None:
        """Call it before a save. `witness` is a file that the save will replace or make."""
        line = {"checkpoint": checkpoint, "witness": witness, "before": _modified(witness)}
        self._append(line | {"training": self._name, "settings": self._settings})

    def saves(self) -> list[dict[str, Any]]:
        """Returns the notes of this training in earlier attempts, newest first."""
        own, taken, has_changed = [], set(), False
        for line in reversed([line for line in self._lines() if "checkpoint" in line]):
            is_same_place = line["training"] == self._name
            if not is_same_place or line["settings"] != self._settings:
                taken.add(line["checkpoint"])  # Another training has saved over it.
                has_changed |= is_same_place
            elif line["checkpoint"] not in taken:
                own.append(line)
        if has_changed and not own:
            warnings.warn(
                "not resuming, since the model or its settings differ from the last attempt's",
                RuntimeWarning,
                stacklevel=2,
            )
        return own

    def _lines(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError):
            for line in self._log.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A killed process may have cut it short.
                    yield json.loads(line)

    def _append(self, line: dict[str, Any]) -> None:
        try:
            self._log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self._log, "a") as file:
                file.write(f"\n{json.dumps(line)}")
        except OSError as error:
            warnings.warn(f"a restart may not resume: {error}", RuntimeWarning, stacklevel=1)


def that_arrived(saves: list[dict[str, Any]]) -> list[Path]:
    """The checkpoints of those saves that reached storage and have not been removed since."""
    arrived = (each for each in saves if _modified(each["witness"]) not in (None, each["before"]))
    return list(dict.fromkeys(Path(each["checkpoint"]) for each in arrived))


def directories(saves: list[dict[str, Any]]) -> list[str]:
    return sorted({os.path.dirname(each["checkpoint"]) for each in saves})


def _modified(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return None
