"""Measures what sharing unchanged tensors gains for LoRA, and what it costs dense training."""

import os
import shutil
import statistics
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import report
import torch

import stoker

from . import machine
from .workload import Job

LAYERS, WIDTH, RANK = 64, 2048, 10
SAVES = 4


class Cost(NamedTuple):
    """The seconds from the call of `save` until the step was durable, and the bytes written."""

    seconds: float
    written: int


def _written_bytes() -> int:
    """All that the stager has passed to `write` and its kin, by the kernel's count."""
    lines = Path(f"/proc/{machine.stager_pid()}/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["wchar"])


def _fine_tune(folder: Path) -> tuple[int, list[Cost]]:
    """Returns the bytes that each training step changes, and the cost of each save."""
    warnings.simplefilter("ignore")
    model = torch.nn.ParameterDict()
    for layer in range(LAYERS):
        model[f"base{layer}"] = torch.nn.Parameter(torch.rand(WIDTH, WIDTH), requires_grad=False)
        model[f"down{layer}"] = torch.rand(RANK, WIDTH)
        model[f"up{layer}"] = torch.rand(WIDTH, RANK)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    costs = []
    with stoker.Checkpointer(folder, keep=2) as checkpoints:
        for step in range(SAVES):
            for parameter in trained:
                parameter.grad = torch.rand_like(parameter)
            optimizer.step()
            before, start = _written_bytes(), time.perf_counter()
            checkpoints.save(step, {"model": model, "optim": optimizer}).wait()
            costs.append(Cost(time.perf_counter() - start, _written_bytes() - before))
            machine.await_idle(machine.stager_pid())
    # AdamW has two moments for each parameter.
    return 3 * sum(parameter.nbytes for parameter in trained), costs


def lora(folder: Path, rounds: int) -> report.Section:
    """A frozen model of 1 GiB, with adapters that are 1% of its size."""
    runs = []
    for _ in range(rounds):
        machine.stoker("up")
        changed, costs = machine.in_new_process(_fine_tune, folder / "run")
        runs.append(costs)
        machine.stoker("down")
        shutil.rmtree(folder / "run")
        os.sync()
    rows = [
        [
            str(number + 1),
            report.spread([costs[number].seconds for costs in runs]),
            f"{statistics.median(costs[number].written for costs in runs) / 1e6:.1f}",
        ]
        for number in range(SAVES)
    ]
    later = [cost for costs in runs for cost in costs[1:]]
    written = max(cost.written for cost in later)
    return report.Section(
        report.table(["Save", "Seconds until durable", "MB written"], rows),
        [
            report.Check(
                "LoRA, written by a later save",
                f"{written / 1e6:.1f} MB",
                f"{changed / 1e6:.1f} MB changed",
                report.in_words(written, changed, "less", "more"),
                "at most 2",
                written <= 2 * changed,
            ),
            report.faster(
                "LoRA, a later save until durable",
                [cost.seconds for cost in later],
                "the first save",
                [costs[0].seconds for costs in runs],
                5,
            ),
        ],
    )


def _train_densely(folder: Path, rounds: int) -> dict[bool, list[float]]:
    """Returns the seconds until each save was durable, by whether the stager was sharing."""
    warnings.simplefilter("ignore")
    job = Job.trained()
    config = Path(os.environ["STOKER_HOME"]) / "stoker.toml"
    times: dict[bool, list[float]] = {True: [], False: []}
    with stoker.Checkpointer(folder, keep=1) as checkpoints:
        for step, shares in enumerate([True, False, *report.interleaved([True, False], rounds)]):
            config.write_text(f"[stager]\nshare_unchanged = {str(shares).lower()}\n")
            machine.stoker("up")  # It has the stager read its config again.
            job.step()
            machine.await_idle(machine.stager_pid())
            start = time.perf_counter()
            checkpoints.save(step, job.state).wait()
            times[shares].append(time.perf_counter() - start)
    config.unlink()
    # The first two saves made the slots.
    return {shares: samples[1:] for shares, samples in times.items()}


def dense(folder: Path, rounds: int) -> report.Section:
    """GPT-2 with AdamW, where every tensor changes. Twice the rounds make a small gap visible."""
    times = machine.in_new_process(_train_densely, folder, 2 * rounds)
    rows = [[str(shares).lower(), report.spread(samples)] for shares, samples in times.items()]
    check = report.at_most(
        "Dense training, until durable", times[True], "with sharing off", times[False], 1.05
    )
    return report.Section(report.table(["Sharing", "Seconds until durable"], rows), [check])
