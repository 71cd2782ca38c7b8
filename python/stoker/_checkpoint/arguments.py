"""Checks what a caller passes, and gives it in the one form that the rest expects."""

import operator
import os
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from stoker import InvalidArgument, Unsupported
from stoker._checkpoint.state import optimizers


def path_text(path: Any) -> str:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise InvalidArgument(f"{path!r} is not a path") from None
    if not text or "\0" in text:
        raise InvalidArgument(f"{text!r} is not a path")
    return text


def directory(path: Any) -> str:
    """An absolute path, or `s3://BUCKET/PREFIX`."""
    text = path_text(path)
    if text.lower().startswith("s3:/"):  # pathlib leaves only one of the slashes.
        return "s3://" + text[len("s3:/") :].strip("/")
    if "://" in text:
        raise Unsupported(f"{text} is neither s3://BUCKET/PREFIX nor a mounted directory")
    return os.path.abspath(os.path.expanduser(text))


def integer(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number < 2**63:
        raise InvalidArgument(f"{name} must be an integer from {least} to 2**63 - 1, not {value!r}")
    return number


def choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InvalidArgument(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def overlapped(overlap: Any) -> list[Optimizer]:
    given = [] if overlap is None else overlap if isinstance(overlap, Iterable) else [overlap]
    found = [optimizers.innermost(optimizer) for optimizer in given]
    if not all(isinstance(optimizer, Optimizer) for optimizer in found):
        raise InvalidArgument(f"overlap must be an optimizer or a list of them, not {overlap!r}")
    return found
