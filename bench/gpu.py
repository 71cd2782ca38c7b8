"""The CUDA back end and CUDA staging beside their peers, on a private stack.

Usage: python bench/gpu.py [ROW...]. Each line starts with met, missed, measured (a figure with no
target) or skipped.
"""

import importlib
import importlib.util
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import stoker

EXAMPLES = Path(__file__).parents[1] / "examples/kernels/tune.py"
STOKER = Path(sys.executable).parent / "stoker"
SCALE = """
extern "C" __global__ void scale(float* x, float a, long n) {
  if (threadIdx.x < n) x[threadIdx.x] *= a;
}
"""


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def medians(rounds: int, *steps: Callable[[], float]) -> list[float]:
    """Returns the median of each step's own timing. They take turns, after 3 rounds to warm up."""
    samples = [[step() for step in steps] for _ in range(rounds + 3)]
    return [statistics.median(column) for column in zip(*samples[3:], strict=True)]


def report(what: str, ours: float, peer: str, theirs: float, least: float | None = None) -> None:
    speed = theirs / ours
    verdict = "measured" if least is None else "met" if speed >= least else "missed"
    target = "" if least is None else f" (target {least:.0%})"
    print(
        f"{verdict}: {what}: {ours * 1e3:.4g} ms; {peer}: {theirs * 1e3:.4g} ms; "
        f"{speed:.0%} of its speed{target}",
        flush=True,
    )


def repeated(count: int, launch: Callable[[], object], wait: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(count):
        launch()
    wait()
    return time.perf_counter() - start


def launches(_: Path) -> None:
    if importlib.util.find_spec("cupy") is None:
        print("skipped: launches needs CuPy")
        return
    cupy = importlib.import_module("cupy")
    raw, array = cupy.RawKernel(SCALE, "scale"), cupy.ones(32, cupy.float32)
    arguments = (array, cupy.float32(1), cupy.int64(32))
    with stoker.device("cuda:0") as device:
        scale, x = device.kernel(SCALE, "scale"), device.zeros(32)
        graph = device.graph()
        for _node in range(1000):
            graph.add(scale, x, 1.0, 32, grid=1, block=32)
        ours, as_graph, theirs = medians(
            50,
            lambda: repeated(1000, lambda: scale(x, 1.0, 32, grid=1, block=32), device.synchronize),
            lambda: repeated(1, graph.launch, device.synchronize),
            lambda: repeated(
                1000, lambda: raw((1,), (32,), arguments), cupy.cuda.Device().synchronize
            ),
        )
    report("1,000 queued launches", ours, "CuPy's RawKernel", theirs, 1.0)
    report("The same as a graph", as_graph, "CuPy's RawKernel", theirs)


def staging(folder: Path) -> None:
    whole = torch.randn(1 << 28, device="cuda")
    state = {f"layer{i}": part.clone() for i, part in enumerate(whole.chunk(64))}
    pinned = torch.empty(whole.shape, pin_memory=True)
    steps = itertools.count()
    torch.cuda.synchronize()
    with stoker.Checkpointer(folder / "checkpoints", keep=1) as checkpoints:

        def save() -> float:
            start = time.perf_counter()
            handle = checkpoints.save(next(steps), state)
            blocked = time.perf_counter() - start
            handle.wait()
            return blocked

        ours, theirs = medians(5, save, lambda: seconds(lambda: pinned.copy_(whole)))
    report("Staging 1 GiB in 64 tensors", ours, "one copy to pinned memory", theirs, 0.9)


def products(_: Path) -> None:
    examples = runpy.run_path(str(EXAMPLES))
    for tune, what, peer, dtype, (m, n, k) in [
        ("tune_matmul", "matrix product", "float32", torch.float32, (2048, 2048, 2048)),
        ("tune_int4_matmul", "int4 product", "float16", torch.float16, (1, 8192, 8192)),
    ]:
        with stoker.device("cuda:0") as device:
            tuning = examples[tune](device, m, n, k)
        report(
            f"Tuned {what}, {m}x{n}x{k}, {tuning.parameters}",
            tuning.seconds,
            f"torch.matmul in {peer}",
            torch_matmul(dtype, m, n, k),
        )


def torch_matmul(dtype: torch.dtype, m: int, n: int, k: int) -> float:
    a, b = (torch.randn(*shape, dtype=dtype, device="cuda") for shape in ((m, k), (k, n)))
    return medians(5, lambda: repeated(100, lambda: a @ b, torch.cuda.synchronize) / 100)[0]


def main() -> None:
    rows = {row.__name__: row for row in (launches, staging, products)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STOKER_HOME"] = folder
        try:
            for name in sys.argv[1:] or rows:
                if torch.cuda.is_available():
                    rows[name](Path(folder))
                else:
                    print("skipped: needs a GPU")
        finally:
            subprocess.run([STOKER, "down"], check=True, capture_output=True)


if __name__ == "__main__":
    main()
