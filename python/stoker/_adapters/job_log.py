"""Remembers which checkpoints a job wrote, for its restarts under `stoker run --checkpoints`.

`stoker run` names a file that lasts as long as the job, and the rank that saves appends lines of
JSON to it. A *training* is one call of `train` or `fit`, and its *identity* is a digest of all that
tells it from others. A restarted script may skip the trainings that it has finished, so their order
proves nothing. A training continues an earlier one only if it can be no other.
"""

import contextlib
import hashlib
import json
import os
import secrets
import sys
import warnings
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import torch

from stoker._job import CHECKPOINTS_VARIABLE

Line = dict[str, Any]


def begin_training(model: torch.nn.Module, settings: object) -> "Training | None":
    """Returns None unless the job was run with `--checkpoints`."""
    if not (log := os.environ.get(CHECKPOINTS_VARIABLE)):
        return None
    lazy = torch.nn.parameter.is_lazy
    shapes = [None if lazy(each) else tuple(each.shape) for each in model.parameters()]
    return Training(Path(log), _digest((type(model).__qualname__, shapes, _plain(settings))))


def size_of(data: object) -> int | None:
    """The number of examples in a data set or a loader, if it tells."""
    if isinstance(data, torch.utils.data.DataLoader):
        data = data.dataset
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(data) if isinstance(data, Sized) else None
    return None


def _plain(value: object) -> object:
    """Keeps numbers, text and paths. Of any other object, only the type is sure to recur."""
    if isinstance(value, Mapping):
        return sorted(ascii((_plain(key), _plain(each))) for key, each in value.items())
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, str | int | float | None) else type(value).__qualname__


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


class Training:
    """Each line has the `training` that it is about, by a name that continuing it keeps."""

    def __init__(self, log: Path, identity: str) -> None:
        self._log = log
        # Either `stoker run` or torchrun may have restarted it.
        counts = [os.environ.get(n) for n in ("STOKER_ATTEMPT", "TORCHELASTIC_RESTART_COUNT")]
        self._attempt, self._command = _digest(counts), _digest((os.getcwd(), sys.argv))
        self._name = self._continued(identity) or secrets.token_hex(16)
        self._write(began=identity)

    def _continued(self, identity: str) -> str | None:
        """Returns the name of the earlier attempt's training that this one certainly is."""
        lines = [line for line in self._lines() if line.get("command") == self._command]
        earlier = [line for line in lines if line["attempt"] != self._attempt]
        if not any("checkpoint" in line for line in earlier):
            return None
        begun = {line.get("began") for line in lines if line["attempt"] == self._attempt}
        if not (alike := [line for line in earlier if line.get("began") == identity]):
            if not begun:
                _warn("its model, data or settings differ from the last attempt's")
            return None
        name, attempt = alike[-1]["training"], alike[-1]["attempt"]
        then = [line for line in earlier if line["attempt"] == attempt]
        if identity in begun or sum(line["attempt"] == attempt for line in alike) > 1:
            _warn("the job has several like it; give each an output folder of its own")
            return None
        # After a finished training, the script may have gone on to another just like it. But it
        # cannot have passed the one that was cut short.
        if _has_finished(name, then):
            last = next(line for line in reversed(then) if "began" in line)
            savers = {line["training"] for line in earlier if "checkpoint" in line}
            was_cut_short = last["training"] in savers and not _has_finished(last["training"], then)
            if not was_cut_short or last["began"] in begun:
                _warn("one like it had finished, and this may be the next")
                return None
        return str(name)

    def note(self, checkpoint: str, witness: str, step: int, **details: object) -> None:
        """Call it before a save. `witness` is a file that the save will replace or make."""
        before = _modified(witness)
        self._write(checkpoint=checkpoint, witness=witness, before=before, step=step, **details)

    def rule_out(self, checkpoint: str) -> None:
        """What is at that path from now on must not be resumed from."""
        self._write(checkpoint=checkpoint, step=None)

    def finish(self, step: int) -> None:
        self._write(finished=step)

    def saves(self) -> list[Line]:
        """Returns the notes of this training that it may resume from, newest first."""
        own, taken, end = [], set(), float("inf")
        for line in reversed(list(self._lines())):
            is_own = line["training"] == self._name
            if is_own and "finished" in line:
                end = line["finished"]
            elif "checkpoint" not in line:
                continue
            elif not is_own or line["step"] is None or line["step"] >= end:
                taken.add(line["checkpoint"])
            elif line["checkpoint"] not in taken:
                own.append(line)
        return own

    def _lines(self) -> Iterator[Line]:
        with contextlib.suppress(FileNotFoundError):
            for line in self._log.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A killed process may have cut it short.
                    yield json.loads(line)

    def _write(self, **line: object) -> None:
        line |= {"training": self._name, "command": self._command, "attempt": self._attempt}
        try:
            self._log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self._log, "a") as file:
                file.write(f"\n{json.dumps(line)}")
        except OSError as error:
            warnings.warn(f"a restart may not resume: {error}", RuntimeWarning, stacklevel=1)


def _has_finished(name: str, lines: list[Line]) -> bool:
    return any(line["training"] == name and "finished" in line for line in lines)


def _warn(reason: str) -> None:
    warnings.warn(f"not resuming this training, since {reason}", RuntimeWarning, stacklevel=2)


def that_arrived(saves: list[Line]) -> list[Path]:
    """The checkpoints of those saves that reached storage and have not been removed since."""
    arrived = (each for each in saves if _modified(each["witness"]) not in (None, each["before"]))
    return list(dict.fromkeys(Path(each["checkpoint"]) for each in arrived))


def directories(saves: list[Line]) -> list[str]:
    return sorted({os.path.dirname(each["checkpoint"]) for each in saves})


def _modified(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return None
