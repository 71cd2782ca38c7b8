"""Launches on cores that other processes keep busy, as a data loader's workers do.

Usage: .venv/bin/python bench/busy_cores.py, after ./scripts/setup.
"""

import argparse
import contextlib
import ctypes
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import report
from private_home import Home, private_home

import stoker

KERNELS = """
extern "C" void nothing() {}
extern "C" void two_threads(float* x, long n) {
#pragma omp parallel for num_threads(2)
  for (int half = 0; half < 2; ++half) {
    float v = x[half];
    for (long i = 0; i < n; ++i) v = v * 0.5f + 1;
    x[half] = v;
  }
}"""
CORES = sorted(os.sched_getaffinity(0))[:2]


@contextlib.contextmanager
def running(command: list[str], core: int) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            os.sched_setaffinity(process.pid, [core])
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def kept_busy(cores: list[int]) -> Iterator[None]:
    with contextlib.ExitStack() as processes:
        for core in cores:
            processes.enter_context(running(["sh", "-c", "while :; do :; done"], core))
        yield


def pin(home: Home, client: list[int], executors: list[int]) -> None:
    agent = home.daemons()["agent"]["pid"]
    children = Path(f"/proc/{agent}/task/{agent}/children").read_text().split()
    for pid, cores in [(str(os.getpid()), client), *((child, executors) for child in children)]:
        for thread in os.listdir(f"/proc/{pid}/task"):
            os.sched_setaffinity(int(thread), cores)


def mean_times(steps: list[Callable[[], object]], rounds: int, burst: int) -> list[list[float]]:
    """Returns each step's mean time in each round, so that a call which loses its core counts."""
    means: list[list[float]] = [[] for _ in steps]
    for which in report.interleaved(range(len(steps)), rounds):
        start = time.perf_counter()
        for _ in range(burst):
            steps[which]()
        means[which].append((time.perf_counter() - start) / burst)
    return means


def empty_launches(home: Home) -> Iterator[report.Check]:
    one = CORES[:1]
    for what, executors, busy, limit in [
        ("Empty launch and wait from Python, all on one idle core", one, [], None),
        ("The same, beside one busy process on the core", one, one, 10),
        ("The same, with the executor free to use an idle core", CORES, one, 10),
        ("The same, with that core busy too", CORES, CORES, 10),
    ]:
        with stoker.device("cpu") as device, running(["cat"], CORES[0]) as echo:
            ours, theirs = launch_and_echo(device, echo)
            pin(home, one, executors)
            with kept_busy(busy):
                launches, echoes = mean_times([ours, theirs], rounds=15, burst=1000)
        yield report.at_most(what, launches, "a pipe's round trip", echoes, limit)


def launch_and_echo(
    device: stoker.Device, echo: subprocess.Popen[bytes]
) -> tuple[Callable[[], None], Callable[[], None]]:
    assert echo.stdin and echo.stdout
    nothing, to, back = device.kernel(KERNELS, "nothing"), echo.stdin.fileno(), echo.stdout.fileno()

    def launch() -> None:
        nothing()
        device.synchronize()

    def round_trip() -> None:
        os.write(to, b"x")
        os.read(back, 1)

    return launch, round_trip


def two_threads(home: Home) -> Iterator[report.Check]:
    source, library = home.folder / "kernels.cpp", home.folder / "kernels.so"
    source.write_text(KERNELS)
    home.stoker("build", str(source), "--target", "cpu", "-o", str(library), "--", "-fopenmp")
    device = stoker.device("cpu")
    kernel, x = device.kernel(KERNELS, "two_threads"), device.zeros(2)
    pin(home, CORES, CORES)
    direct = ctypes.CDLL(str(library)).two_threads
    direct.argtypes = [ctypes.c_void_p, ctypes.c_long]
    values = (ctypes.c_float * 2)()
    [[taken]] = mean_times([lambda: direct(values, 10**6)], rounds=1, burst=100)
    steps = int(1e6 * 1e-3 / taken)

    def through_agent() -> None:
        kernel(x, steps)
        device.synchronize()

    with kept_busy(CORES):
        ours, theirs = mean_times([through_agent, lambda: direct(values, steps)], 15, burst=50)
    yield report.at_most("A 1 ms two-thread kernel on busy cores", ours, "in process", theirs, 1.5)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with private_home() as home:
        os.environ["STOKER_HOME"] = str(home.folder)
        home.stoker("up")
        print(report.summary([*empty_launches(home), *two_threads(home)]))


if __name__ == "__main__":
    main()
