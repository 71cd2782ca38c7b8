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
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import report
import safetensors.torch
import torch
from private_home import STOKER, private_home

import stoker

ROOT = Path(__file__).parents[1]
KERNELS = """
extern "C" void store(volatile int* x, int value) { *x = value; }
extern "C" void work(float* x, long n) { float v = *x; while (n--) v = v * 0.5f + 1; *x = v; }
"""


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def medians(rounds: int, *steps: Callable[[], object], burst: int = 1) -> list[float]:
    """Returns each step's median time. They take turns, `burst` calls each, to share any noise."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, taken in zip(steps, samples, strict=True):
            taken.extend(seconds(step) for _ in range(burst))
    return [statistics.median(taken) for taken in samples]


Checks = Iterator[report.Check]


def faster(what: str, ours: float, peer: str, theirs: float, least: float | None) -> report.Check:
    return report.faster(what, [ours], peer, [theirs], least)


def at_most(what: str, ours: float, peer: str, theirs: float, limit: float | None) -> report.Check:
    return report.at_most(what, [ours], peer, [theirs], limit)


def build_library(folder: Path) -> Path:
    (folder / "kernels.cpp").write_text(KERNELS)
    command = [str(STOKER), "build", "kernels.cpp", "--target", "cpu", "-o", "kernels.so"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "kernels.so"


def crash(folder: Path) -> Checks:
    """Times a crash and the next result, beside restarting a process that runs the kernel."""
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
    command = [sys.executable, "-c", script, str(build_library(folder))]
    subprocess.run(command, check=True)
    (fresh,) = medians(3, lambda: subprocess.run(command, check=True))
    (ours,) = medians(200, recover)
    yield faster("From a crash to the next result", ours, "a new Python process", fresh, 30)


def launch(_: Path) -> Checks:
    program = ROOT / "build/release/bin/bench_agent_launch"
    found = json.loads(subprocess.run([program], check=True, stdout=subprocess.PIPE).stdout)
    peer = "a bare ZeroMQ round trip"
    yield faster("Empty launch and wait, C++", found["launch"], peer, found["zeromq"], 10)


def idle(_: Path) -> Checks:
    """Measures the processor time that the agent and its executors use while nothing runs."""
    device = stoker.device("cpu")
    device.kernel(KERNELS, "store")(device.zeros(1, "int32"), 1)
    status = subprocess.run([STOKER, "status", "--json"], capture_output=True, check=False)
    agent = json.loads(status.stdout)["daemons"]["agent"]["pid"]
    processes = [agent, *Path(f"/proc/{agent}/task/{agent}/children").read_text().split()]

    def used() -> float:
        threads = [
            file for pid in processes for file in Path(f"/proc/{pid}/task").glob("*/schedstat")
        ]
        return sum(int(file.read_text().split()[0]) for file in threads) / 1e9

    before = used()
    waited = seconds(lambda: time.sleep(3))
    share = 100 * (used() - before) / waited
    yield report.under("Idle agent and executors, one client", share, 1, "% of a core")


def python(folder: Path) -> Checks:
    """Times a kernel of about 1 ms through the agent, beside calling it in this process."""
    device = stoker.device("cpu")
    work, x = device.kernel(KERNELS, "work"), device.zeros(1)
    direct = ctypes.CDLL(str(build_library(folder))).work
    direct.argtypes = [ctypes.c_void_p, ctypes.c_long]
    value = ctypes.byref(ctypes.c_float())
    steps = int(1e6 * 1e-3 / medians(20, lambda: direct(value, 10**6))[0])

    def through_agent() -> None:
        work(x, steps)
        device.synchronize()

    ours, theirs = medians(20, through_agent, lambda: direct(value, steps), burst=25)
    yield at_most("A 1 ms kernel from Python, in a loop", ours, "in process", theirs, 1.05)
    # With no burst the two take turns, so the executor is idle for 1 ms between launches. The third
    # step in the next measurement makes that 5 ms.
    ours, theirs = medians(300, through_agent, lambda: direct(value, steps))
    yield at_most("The same, with 1 ms between launches", ours, "in process", theirs, 1.05)
    ours, theirs, _ = medians(
        200, through_agent, lambda: direct(value, steps), lambda: direct(value, 4 * steps)
    )
    yield at_most("The same, with 5 ms between launches", ours, "in process", theirs, 1.05)


def attach(folder: Path) -> Checks:
    """Times attaching published weights, beside loading them from a cached safetensors file."""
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
    peer = "safetensors reading a cached file"
    yield faster("Attaching 1 GiB in 64 tensors, with `attach_all`", ours, peer, reading, 20)
    yield faster("The same with 64 calls of `attach`", timed(one_by_one, False), peer, reading, 20)
    peer = "safetensors mapping it"
    yield at_most("`attach_all` again", ours, peer, timed(mapped, False), None)
    yield at_most(
        "The same, then summing it", timed(attached, True), peer, timed(mapped, True), None
    )
    for name in names:
        device.unpublish(name)


def matmul(_: Path) -> Checks:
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
    yield faster("Tuned matrix product, 1024³ float32", ours, "`torch.matmul`", theirs, 0.6)


def main() -> None:
    rows = {row.__name__: row for row in (crash, launch, idle, python, attach, matmul)}
    with private_home() as home:
        os.environ["STOKER_HOME"] = str(home.folder)
        home.stoker("up")
        checks = [check for name in sys.argv[1:] or rows for check in rows[name](home.folder)]
    print(report.summary(checks))


if __name__ == "__main__":
    main()
