"""Measures what Stoker costs before any work: `stoker up`, and the idle daemons' memory."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import report
from private_home import memory_mib, private_home

ROUNDS = 9
IDLE_SECONDS = 5


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for found in lists for child in found.read_text().split()]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    ups, imports = [], []
    for _ in range(ROUNDS):
        imports.append(timed(lambda: subprocess.check_call([sys.executable, "-c", "import torch"])))
        with private_home() as home:
            ups.append(timed(lambda: home.stoker("up")))
    checks = [report.at_most("`stoker up`", ups, "`import torch`", imports, 1 / 4)]

    with private_home() as home:
        home.stoker("up")
        time.sleep(IDLE_SECONDS)
        for name, state in home.daemons().items():
            held = sum(memory_mib(pid, "VmRSS") for pid in [state["pid"], *children(state["pid"])])
            checks.append(report.under(f"Idle `stoker-{name}`, with its children", held, 50, "MiB"))
    print(report.summary(checks))


if __name__ == "__main__":
    main()
