"""`stoker tune`, which the command line runs as a module since it needs NumPy and PyTorch."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import stoker

if TYPE_CHECKING:  # This imports PyTorch, which is too slow for --help or a usage error.
    from stoker._device.variant_runner import Variant


def _number(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return text.strip()


def _value(text: str) -> object:
    if not isinstance(number := _number(text), str):
        return number
    try:
        return np.load(text, allow_pickle=False)
    except (EOFError, OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text} is no number or .npy file: {error}") from error


def _choices(text: str) -> tuple[str, list[int | float | str]]:
    name, _, values = text.partition("=")
    if not values:
        raise argparse.ArgumentTypeError(f"write it as TILE=8,16,32, not {text}")
    return name.strip(), [_number(value) for value in values.split(",") if value.strip()]


def _expectation(text: str) -> tuple[int, object]:
    index, _, file = text.partition("=")
    if not index.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"write it as 2=result.npy, not {text}")
    return int(index), _value(file)


def _extents(text: str) -> Callable[[Variant], list[int]]:
    """Parses a grid or a block, such as "1024/TILE,4", into a function of the variant.

    Each axis is a number or a macro, or one of those divided by another and rounded up.
    """

    def term(word: str, variant: Variant) -> int:
        value = variant.get(word.strip(), _number(word))
        if not isinstance(value, int) or value <= 0:
            raise stoker.InvalidArgument(f"{word!r} in {text} is no positive integer or parameter")
        return value

    def extents(variant: Variant) -> list[int]:
        axes = (axis.partition("/") for axis in text.split(","))
        return [-(-term(size, variant) // term(step or "1", variant)) for size, _, step in axes]

    return extents


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker tune",
        description="Find the fastest variant of a kernel that gives the expected result.",
        epilog="Example: stoker tune scale.cpp scale --space UNROLL=1,4,8 "
        "--arg x.npy --arg 2.0 --arg 1000 --expect 0=scaled.npy",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("file", type=Path, help="the kernel's source")
    add("name", help="the function")
    add(
        "--space",
        type=_choices,
        action="append",
        required=True,
        metavar="MACRO=A,B",
        help="values to try",
    )
    add(
        "--arg",
        type=_value,
        action="append",
        required=True,
        help="each argument in turn: a number or .npy file",
    )
    add(
        "--expect",
        type=_expectation,
        action="append",
        required=True,
        metavar="INDEX=FILE",
        help="an argument's right value after one launch",
    )
    add("--device", default="cpu", help="such as cuda:0; cpu by default")
    add("--option", action="append", default=[], help="a compiler flag, as --option=-O3")
    add("--grid", type=_extents, help="on a GPU, such as 1024/TILE,1024/TILE")
    add("--block", type=_extents, help="on a GPU, such as TILE,TILE")
    add("--rtol", type=float, help="the relative error to allow; by default, the dtype's")
    add("--atol", type=float, help="the absolute error to allow")
    add("--timeout", type=float, default=10.0, help="seconds for one launch; 10 by default")
    add("--retune", action="store_true", help="replace the cached winner")
    add("--json", action="store_true", help="report as JSON")
    return parser


def main() -> int:
    given = _parser().parse_args()
    try:
        tuning = stoker.tune(
            stoker.device(given.device),
            given.file,
            given.name,
            space=dict(given.space),
            arguments=given.arg,
            expected=dict(given.expect),
            options=given.option,
            grid=given.grid,
            block=given.block,
            rtol=given.rtol,
            atol=given.atol,
            timeout=given.timeout,
            retune=given.retune,
            progress=None if given.json else True,
        )
    except stoker.Error as error:
        print(f"stoker: {error}", file=sys.stderr)
        return 1
    report = {
        "parameters": tuning.parameters,
        "seconds": tuning.seconds,
        "cached": tuning.cached,
        "trials": [dataclasses.asdict(trial) for trial in tuning.trials],
    }
    print(json.dumps(report, indent=2) if given.json else tuning)
    return 0


if __name__ == "__main__":
    sys.exit(main())
