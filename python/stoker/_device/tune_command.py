"""`stoker tune`, which the command line runs as a module since it needs NumPy and PyTorch."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import stoker
from stoker._device.search_space import Variant

_TENSOR_FILES = "a .npy file, or a .npz or .pt file that holds one tensor"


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
        with open(text, "rb") as file:
            is_npy = file.read(6) == b"\x93NUMPY"
        tensors = [np.load(text, allow_pickle=False)] if is_npy else _read_archive(text)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error.strerror}") from error
    except Exception as error:  # Each library has many errors for a file that it cannot read.
        raise argparse.ArgumentTypeError(
            f"{text} is damaged, or holds more than plain numbers; give {_TENSOR_FILES}"
        ) from error
    if len(tensors) != 1 or not hasattr(tensors[0], "__dlpack__"):
        raise argparse.ArgumentTypeError(
            f"{text} is not {_TENSOR_FILES}; write one with numpy.save, which keeps its type"
        )
    return tensors[0]


def _read_archive(file: str) -> list[Any]:
    """Returns what a file of numpy.savez or torch.save holds, and nothing for any other file."""
    if not zipfile.is_zipfile(file):
        return []
    with zipfile.ZipFile(file) as archive:
        is_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
    if not is_torch:
        with np.load(file, allow_pickle=False) as arrays:
            return list(arrays.values())
    import torch  # It is too slow to import for --help or a usage error.

    saved = torch.load(file, map_location="cpu", weights_only=True)
    values = saved.values() if isinstance(saved, dict) else [saved]
    return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]


def _restriction(text: str) -> Callable[[Variant], object]:
    """Makes a function of the variant from a Python expression, such as "ROWS * COLUMNS <= 64"."""
    try:
        code = compile(text.strip(), "--restrict", "eval")
    except SyntaxError as error:
        raise argparse.ArgumentTypeError(f"{text} is not a Python expression") from error

    def allows(variant: Variant) -> object:
        try:
            return eval(code, dict(variant))
        except Exception as error:
            raise stoker.InvalidArgument(
                f"cannot evaluate {text} for {variant}: {error}"
            ) from error

    return allows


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
        help="each argument in turn: a number, or a .npy, .npz or .pt file of one tensor",
    )
    add(
        "--expect",
        type=_expectation,
        action="append",
        required=True,
        metavar="INDEX=FILE",
        help="an argument's right value after one launch",
    )
    add(
        "--restrict",
        type=_restriction,
        action="append",
        default=[],
        metavar="CONDITION",
        help="skip variants for which this Python is false, as 'ROWS * COLUMNS <= 64'",
    )
    add("--budget", type=int, help="search a larger space within this many trials")
    add("--device", default="cpu", help="such as cuda:0; cpu by default")
    add("--option", action="append", default=[], help="a compiler flag, as --option -O3")
    add("--grid", type=_extents, help="on a GPU, such as 1024/TILE,1024/TILE")
    add("--block", type=_extents, help="on a GPU, such as TILE,TILE")
    add("--rtol", type=float, help="the relative error to allow; by default, the dtype's")
    add("--atol", type=float, help="the absolute error to allow")
    add("--timeout", type=float, default=10.0, help="seconds for one launch; 10 by default")
    add("--retune", action="store_true", help="replace the cached winner")
    add("--json", action="store_true", help="report as JSON")
    return parser


def main() -> int:
    # By itself, argparse would take a value such as -1e-3 or -O3 for another option.
    words = iter(sys.argv[1:])
    given = _parser().parse_args(
        [f"{word}={next(words, '')}" if word in ("--arg", "--option") else word for word in words]
    )
    try:
        tuning = stoker.tune(
            stoker.device(given.device),
            given.file,
            given.name,
            space=dict(given.space),
            arguments=given.arg,
            expected=dict(given.expect),
            restrict=lambda variant: all(allows(variant) for allows in given.restrict),
            budget=given.budget,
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
