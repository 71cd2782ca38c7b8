"""The device agent's CPU back end beside its peers, on a private stack.

Usage: .venv/bin/python bench/agent.py [ROW...], after ./scripts/setup.
"""

import ctypes
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import stoker

ROOT = Path(__file__).parents[1]
STOKER = Path(sys.executable).parent / "stoker"
KERNELS = """
extern "C" void store(volatile int* x, int value) { *x = value; }
extern "C" void work(float* x, long n) { float v = *x; while (n--) v = v * 0.5f + 1; *x = v; }
"""


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def medians(rounds: int, *steps: Callable[[], object], burst: int = 1) -> list[float]:
    """The steps take turns, `burst` calls at a time, so that all meet the same noise."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, taken in zip(steps, samples, strict=True):
            taken.extend(seconds(step) for _ in range(burst))
    return [statistics.median(taken) for taken in samples]


def report(what: str, ours: float, peer: str, theirs: float) -> None:
    print(
        f"{what}: {ours * 1e3:.4g} ms; {peer}: {theirs * 1e3:.4g} ms; ratio {theirs / ours:.3g}",
        flush=True,
    )


def library(folder: Path) -> Path:
    (folder / "kernels.cpp").write_text(KERNELS)
    command = [str(STOKER), "build", "kernels.cpp", "--target", "cpu", "-o", "kernels.so"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "kernels.so"


def crash(folder: Path) -> None:
    device = stoker.device("cpu")
    store, x = device.kernel(KERNELS, "store"), device.zeros(1, "int32")

    def recover() -> None:
        store(None, 0)
        try:
            device.synchronize()
        except stoker.KernelFault:
            store(x, 7)
        assert np.from_dlpack(x)[0] == 7
        x.zero()

    script = (
        "import ctypes, os, sys, torch; x = torch.zeros(1, dtype=torch.int32)\n"
        "ctypes.CDLL(sys.argv[1]).store(ctypes.c_void_p(x.data_ptr()), 7); os._exit(int(x) - 7)"
    )
    command = [sys.executable, "-c", script, str(library(folder))]
    subprocess.run(command, check=True)
    (fresh,) = medians(3, lambda: subprocess.run(command, check=True))
    report(
        "Crash to next result, back to back", medians(200, recover)[0], "new Python process", fresh
    )


def launch(_: Path) -> None:
    program = ROOT / "build/release/bin/bench_agent_launch"
    found = json.loads(subprocess.run([program], check=True, stdout=subprocess.PIPE).stdout)
    report("Empty launch and wait, C++", found["launch"], "ZeroMQ round trip", found["zeromq"])


def idle(_: Path) -> None:
    device = stoker.device("cpu")
    device.kernel(KERNELS, "store")(device.zeros(1, "int32"), 1)
    status = subprocess.run([STOKER, "status", "--json"], capture_output=True, check=False)
    agent = json.loads(status.stdout)["daemons"]["agent"]["pid"]
    family = [agent, *Path(f"/proc/{agent}/task/{agent}/children").read_text().split()]

    def used() -> float:
        threads = [file for pid in family for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]
        return sum(int(file.read_text().split()[0]) for file in threads) / 1e9

    before = used()
    waited = seconds(lambda: time.sleep(3))
    print(f"Idle agent and executors, one client: {(used() - before) / waited:.2%} of a core")


def python(folder: Path) -> None:
    device = stoker.device("cpu")
    work, x = device.kernel(KERNELS, "work"), device.zeros(1)
    direct = ctypes.CDLL(str(library(folder))).work
    direct.argtypes = [ctypes.c_void_p, ctypes.c_long]
    value = ctypes.byref(ctypes.c_float())
    steps = int(1e6 * 1e-3 / medians(20, lambda: direct(value, 10**6))[0])

    def through_agent() -> None:
        work(x, steps)
        device.synchronize()

    ours, theirs = medians(20, through_agent, lambda: direct(value, steps), burst=25)
    report("1 ms kernel from Python", ours, "in process", theirs)
    ours, theirs = medians(300, through_agent, lambda: direct(value, steps))
    report("1 ms kernel from Python, taking turns", ours, "in process", theirs)
    ours, theirs, _ = medians(
        200, through_agent, lambda: direct(value, steps), lambda: direct(value, 4 * steps)
    )
    report("1 ms kernel from Python, executor asleep", ours, "in process", theirs)


def attach(folder: Path) -> None:
    device = stoker.device("cpu")
    weights = {f"layer{i}": torch.ones(1 << 22) for i in range(64)}
    file = folder / "weights.safetensors"
    safetensors.torch.save_file(weights, file)
    for name, tensor in weights.items():
        device.publish(name, tensor)
    names = list(weights)
    del weights

    def attached() -> list[torch.Tensor]:
        return [torch.from_dlpack(tensor) for tensor in device.attach_all(names).values()]

    def one_by_one() -> list[torch.Tensor]:
        return [torch.from_dlpack(device.attach(name)) for name in names]

    def mapped() -> list[torch.Tensor]:
        return list(safetensors.torch.load_file(file).values())

    def read() -> list[torch.Tensor]:
        return list(safetensors.torch.load_file(file, backend="pread").values())

    def timed(load: Callable[[], list[torch.Tensor]], use: bool) -> float:
        samples = []
        for _ in range(5):
            start = time.perf_counter()
            tensors = load()
            assert not use or sum(float(tensor.sum()) for tensor in tensors) == 1 << 28
            samples.append(time.perf_counter() - start)
            del tensors
        return statistics.median(samples)

    ours, reading = timed(attached, False), timed(read, False)
    report("Attach 1 GiB in 64 tensors", ours, "safetensors, read into memory", reading)
    report("Attach them one by one", timed(one_by_one, False), "safetensors, read", reading)
    report("Attach 1 GiB in 64 tensors", ours, "safetensors, only mapped", timed(mapped, False))
    report("Attach and sum it", timed(attached, True), "safetensors, mapped", timed(mapped, True))
    for name in names:
        device.unpublish(name)


def matmul(_: Path) -> None:
    device = stoker.device("cpu")
    n = 1024
    tuning = runpy.run_path(str(ROOT / "examples/kernels/tune.py"))["tune_matmul"](device, n, n, n)
    a, b, c = torch.randn(n, n), torch.randn(n, n), torch.empty(n, n)
    tensors = [device.tensor(each) for each in (a, b, c)]

    def tuned() -> None:
        tuning.kernel(*tensors, n, n, n)
        device.synchronize()

    torch.set_num_threads(device._native.compute_units)
    ours, theirs = medians(4, tuned, lambda: torch.matmul(a, b, out=c), burst=15)
    torch.testing.assert_close(torch.from_dlpack(tensors[2]), c, rtol=1e-4, atol=1e-3)
    report(f"Matrix product, {tuning.parameters}", ours, "torch.matmul", theirs)


def main() -> None:
    rows = {row.__name__: row for row in (crash, launch, idle, python, attach, matmul)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STOKER_HOME"] = folder
        subprocess.run([STOKER, "up"], check=True, capture_output=True)
        try:
            for name in sys.argv[1:] or rows:
                rows[name](Path(folder))
        finally:
            subprocess.run([STOKER, "down"], check=True)


if __name__ == "__main__":
    main()
