"""Kernels on the agent beside their peers in the trainer's own process."""

import importlib
import importlib.util
import runpy
import time
from collections.abc import Callable
from pathlib import Path

import report
import torch

import stoker

from .setting import Setting

EXAMPLES = Path(__file__).parents[2] / "examples/kernels/tune.py"
SCALE = """
extern "C" __global__ void scale(float* x, float a, long n) {
  if (threadIdx.x < n) x[threadIdx.x] *= a;
}
"""


def _samples(rounds: int, *steps: Callable[[], float]) -> list[tuple[float, ...]]:
    """Returns each step's own timings. They take turns, after 3 rounds to warm up."""
    samples = [[step() for step in steps] for _ in range(rounds + 3)]
    return list(zip(*samples[3:], strict=True))


def _repeated(count: int, launch: Callable[[], object], wait: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(count):
        launch()
    wait()
    return time.perf_counter() - start


def launches(setting: Setting) -> None:
    if setting.is_rehearsal or importlib.util.find_spec("cupy") is None:
        print("skipped: needs a GPU and CuPy")
        return
    cupy = importlib.import_module("cupy")
    raw, array = cupy.RawKernel(SCALE, "scale"), cupy.ones(32, cupy.float32)
    arguments = (array, cupy.float32(1), cupy.int64(32))
    with stoker.device("cuda:0") as device:
        scale, x = device.kernel(SCALE, "scale"), device.zeros(32)
        graph = device.graph()
        for _node in range(1000):
            graph.add(scale, x, 1.0, 32, grid=1, block=32)
        wait = device.synchronize
        ours, as_graph, theirs = _samples(
            50,
            lambda: _repeated(1000, lambda: scale(x, 1.0, 32, grid=1, block=32), wait),
            lambda: _repeated(1, graph.launch, wait),
            lambda: _repeated(
                1000, lambda: raw((1,), (32,), arguments), cupy.cuda.Device().synchronize
            ),
        )
    setting.report(report.at_most("1,000 queued launches", ours, "CuPy's RawKernel", theirs, 1))
    setting.report(report.at_most("The same as a graph", as_graph, "CuPy", theirs, None))


def products(setting: Setting) -> None:
    if setting.is_rehearsal:
        print("skipped: needs a GPU")
        return
    examples = runpy.run_path(str(EXAMPLES))
    for tune, what, dtype, (m, n, k) in [
        ("tune_matmul", "matrix product", torch.float32, (2048, 2048, 2048)),
        ("tune_int4_matmul", "int4 product", torch.float16, (1, 8192, 8192)),
    ]:
        with stoker.device("cuda:0") as device:
            tuning = examples[tune](device, m, n, k)
        tuned, peer = f"Tuned {what}, {m}x{n}x{k}, {tuning.parameters}", f"torch.matmul in {dtype}"
        setting.report(report.at_most(tuned, [tuning.seconds], peer, _matmul(dtype, m, n, k), None))


def _matmul(dtype: torch.dtype, m: int, n: int, k: int) -> tuple[float, ...]:
    a, b = (torch.randn(*shape, dtype=dtype, device="cuda") for shape in ((m, k), (k, n)))
    return _samples(5, lambda: _repeated(100, lambda: a @ b, torch.cuda.synchronize) / 100)[0]
