"""ResNet-50 as ONNX on the agent, beside ONNX Runtime in this process.

Usage: .venv/bin/python bench/onnx_models.py, after ./scripts/setup --bench.
"""

import argparse
import os
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import report
import torch
from private_home import private_home

import stoker

EXAMPLES = runpy.run_path(str(Path(__file__).parents[1] / "examples/export_models.py"))


def in_process(file: Path, threads: int) -> Callable[[Any], Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda image: session.run(None, {"image": image})[0]


def compare(folder: Path) -> report.Check:
    module, example = EXAMPLES["resnet50"]()
    file, image = folder / "resnet50.onnx", example.numpy()
    torch.onnx.export(module, (example,), file, input_names=["image"], dynamo=False)
    device = stoker.device("cpu")
    ours, theirs = device.load_model(file), in_process(file, device._native.compute_units)
    np.testing.assert_array_equal(np.from_dlpack(ours(image)), theirs(image))
    np.testing.assert_allclose(theirs(image), module(example).detach(), rtol=1e-3, atol=1e-3)
    samples: list[list[float]] = [[], []]
    for which in report.interleaved([0, 1], 20):
        # The peer's threads spin for a while after its last call.
        time.sleep(0.1)
        model = (ours, theirs)[which]
        model(image)
        for _ in range(6):
            start = time.perf_counter()
            model(image)
            samples[which].append(time.perf_counter() - start)
    what, peer = "resnet50 as ONNX: one call, with equal results", "ONNX Runtime in process"
    return report.at_most(what, samples[0], peer, samples[1], 1.05)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with private_home() as home:
        os.environ["STOKER_HOME"] = str(home.folder)
        print(report.summary([compare(home.folder)]))


if __name__ == "__main__":
    main()
