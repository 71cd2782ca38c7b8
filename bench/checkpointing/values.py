"""States that are not dense tensors, beside `torch.save` and a contiguous tensor of their size."""

import collections
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import report
import torch

import stoker

from . import machine

ROWS = 50_000
SIZE = 300 << 20
# Each weight is that of a 3 by 3 convolution, with 512 channels in and 512 or 1,024 out.
WEIGHT_BYTES = 512 * 512 * 3 * 3 * 4


def _rows(seed: int) -> dict[str, Any]:
    rows = (
        {"step": i, "loss": 1 / (i + 1), "lr": 1e-4, "grad_norm": 0.5, "epoch": i / 1000}
        for i in range(ROWS * seed)
    )
    return {"history": list(rows)}


def _array(seed: int) -> dict[str, Any]:
    return {"buffer": numpy.full(SIZE // 4, seed, numpy.float32)}


def _weights(dtype: torch.dtype, layout: torch.memory_format) -> Callable[[int], dict[str, Any]]:
    shape = 512 * 4 // dtype.itemsize, 512, 3, 3

    def make(seed: int) -> dict[str, Any]:
        ramp = torch.arange(512 * 9, dtype=dtype).view(512, 3, 3) * seed
        weight = ramp.expand(shape).contiguous(memory_format=layout)
        return {str(number): weight.clone() for number in range(SIZE // WEIGHT_BYTES)}

    return make


CONTIGUOUS = "contiguous tensors"
# Each gives the state that is saved for a seed of 1, and the one that a restart begins with for 0.
STATES: dict[str, Callable[[int], dict[str, Any]]] = {
    f"{ROWS:,} logged rows": _rows,
    "A 300 MiB array": _array,
    "Channels-last, float32": _weights(torch.float32, torch.channels_last),
    "Channels-last, bfloat16": _weights(torch.bfloat16, torch.channels_last),
    CONTIGUOUS: _weights(torch.float32, torch.contiguous_format),
}


class Times(NamedTuple):
    save: list[float]
    restore: list[float]
    torch_save: list[float]
    torch_load: list[float]


def _is_equal(first: Any, second: Any) -> bool:
    same = first == second
    return bool(same if isinstance(same, bool) else same.all())


def _measure(folder: Path, name: str, rounds: int) -> Times:
    """`torch.save` gets its fastest protocol and no `fsync`, and `torch.load` its defaults."""
    warnings.simplefilter("ignore")
    state, file = STATES[name](1), folder / "stock.pt"
    is_array = STATES[name] is _array
    seconds: dict[str, list[float]] = collections.defaultdict(list)

    def timed(what: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        machine.await_idle(stager)
        start = time.perf_counter()
        result = call(*arguments, **options)
        seconds[what].append(time.perf_counter() - start)
        return result

    with stoker.Checkpointer(folder / name, keep=1) as checkpoints:
        for step in range(2):
            checkpoints.save(step, state).wait()
        stager = machine.stager_pid()
        for step in range(2, 2 + rounds):
            timed("save", checkpoints.save, step, state).wait()
            restored = STATES[name](0)
            timed("restore", checkpoints.restore, restored)
            assert all(_is_equal(restored[key], state[key]) for key in state)
            timed("torch_save", torch.save, state, file, pickle_protocol=4 if is_array else 2)
            timed("torch_load", torch.load, file, weights_only=not is_array)
            file.unlink()
    return Times(**seconds)


def other_values(folder: Path, rounds: int) -> report.Section:
    times = {name: machine.in_new_process(_measure, folder, name, rounds) for name in STATES}
    dense, checks = times[CONTIGUOUS], []
    for name, own in times.items():
        if own is dense:
            continue
        checks.append(report.at_most(f"{name}: save", own.save, "`torch.save`", own.torch_save, 1))
        if STATES[name] is not _rows:
            checks.append(report.at_most("The same", own.save, CONTIGUOUS, dense.save, 2))
        checks.append(
            report.at_most(f"{name}: restore", own.restore, "`torch.load`", own.torch_load, 1)
        )
        if STATES[name] is not _rows:
            checks.append(report.at_most("The same", own.restore, CONTIGUOUS, dense.restore, 2))
    return report.Section(
        report.table(
            ["Seconds", "`save`", "`restore`", "`torch.save`", "`torch.load`"],
            [[name, *map(report.spread, own)] for name, own in times.items()],
        ),
        checks,
    )
