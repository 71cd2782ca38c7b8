"""Tunes the example matrix product with a tenth of the trials, beside trying every variant.

Usage: .venv/bin/python bench/tuning.py, after ./scripts/setup.
"""

import argparse
import os
import time
from pathlib import Path

import report
import torch
from private_home import private_home

import stoker

SOURCE = Path(__file__).parents[1] / "examples/kernels/matmul.cpp"
SPACE = {"ROWS": range(1, 11), "VECTORS": range(1, 6), "DEPTH": [16, 32, 64, 128]}
SIZE = 384


def fits_registers(variant: dict[str, int | float | str]) -> bool:
    return int(variant["ROWS"]) * int(variant["VECTORS"]) <= 32


def compare(device: stoker.Device) -> report.Check:
    a, b = torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE)
    tensors = [device.tensor(each) for each in (a, b, torch.zeros(SIZE, SIZE))]

    def tune(budget: int | None) -> stoker.Tuning:
        return stoker.tune(
            device,
            SOURCE,
            "matmul",
            space=SPACE,
            arguments=[*tensors, SIZE, SIZE, SIZE],
            expected={2: a @ b},
            restrict=fits_registers,
            budget=budget,
            rtol=1e-4,
            atol=1e-3,
        )

    every = tune(None)
    winners = [tune(len(every.trials) // 10), every]
    # Each winner's own time is the luckiest of many, so the two are timed again, in turns.
    samples: list[list[float]] = [[], []]
    for which in report.interleaved([0, 1], 40):
        start = time.perf_counter()
        for _ in range(20):
            winners[which].kernel(*tensors, SIZE, SIZE, SIZE)
        device.synchronize()
        samples[which].append((time.perf_counter() - start) / 20)
    what = f"The winner of {len(winners[0].trials)} trials"
    return report.at_most(what, samples[0], f"that of all {len(every.trials)}", samples[1], 1.05)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # PyTorch's own threads, which check each variant, would go on spinning while it is timed.
    torch.set_num_threads(1)
    with private_home() as home:
        os.environ["STOKER_HOME"] = str(home.folder)
        print(report.summary([compare(stoker.device("cpu"))]))


if __name__ == "__main__":
    main()
