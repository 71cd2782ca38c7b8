"""Cache reads beside Redis, and lookups as the cache grows to a million entries.

Usage: .venv/bin/python bench/cache_speed.py [reads] [scale] [--json FILE]

Both servers run on this host and are driven from Python, as PyTorch drives them; Redis through
redis-py with hiredis. Every figure is the median of interleaved rounds.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import redis
from redis_peer import redis_server

from stoker._native import cache

STOKER = Path(sys.executable).parent / "stoker"
LARGE = 4 << 20
LARGE_COUNT = 32
SMALL = 1024
ROUNDS = 15

Figures = dict[str, float]


class Stack:
    """A private stack with a client of its cache."""

    def __init__(self, home: str) -> None:
        os.environ["STOKER_HOME"] = home
        self.environment = dict(os.environ)
        self.client = cache.Client(timeout=60)

    def run(self, *arguments: str) -> bytes:
        return subprocess.run(
            [STOKER, *arguments], env=self.environment, stdout=subprocess.PIPE, check=False
        ).stdout

    def peak_resident_mib(self) -> float:
        pid = json.loads(self.run("status", "--json"))["daemons"]["cache"]["pid"]
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def get(self, key: str) -> bytes | None:
        return self.client.get(key).value

    def get_many(self, keys: list[str]) -> list[bytes | None]:
        return [lookup.value for lookup in self.client.get_many(keys)]


@contextlib.contextmanager
def private_stack() -> Iterator[Stack]:
    with tempfile.TemporaryDirectory() as home:
        stack = Stack(home)
        try:
            yield stack
        finally:
            stack.run("down")


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleaved(cases: dict[str, Callable[[], float]]) -> Figures:
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, case in cases.items():
            samples[name].append(case())
    return {name: statistics.median(values) for name, values in samples.items()}


def per_read(get: Callable[[Any], object], expected: list[tuple[Any, object]]) -> float:
    """The mean time of a read. Each result is checked, outside the timing."""
    total = 0.0
    for key, value in expected:
        start = time.perf_counter()
        got = get(key)
        total += time.perf_counter() - start
        if got != value:
            raise RuntimeError(f"wrong value for {key}")
    return total / len(expected)


def machine_code(count: int) -> list[bytes]:
    """Slices of libtorch, which compress as built kernels do."""
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    with (Path(torch.origin).parent / "lib/libtorch_cpu.so").open("rb") as library:
        library.seek(32 << 20)
        return [library.read(LARGE) for _ in range(count)]


def redis_benchmark(port: int, key: str) -> float:
    """The mean time of a GET by Redis's own C client."""
    command = ["redis-benchmark", "-p", str(port), "-c", "1", "-n", "64", "--csv", "GET", key]
    last = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return 1 / float(last[-1].split(",")[1].strip('"'))


def reads() -> Figures:
    groups = {
        "small": [os.urandom(SMALL) for _ in range(100)],
        "random": [os.urandom(LARGE) for _ in range(LARGE_COUNT)],
        "code": machine_code(LARGE_COUNT),
    }
    pairs: dict[str, list[tuple[Any, Any]]] = {
        group: [(f"{group}/{i}", value) for i, value in enumerate(values)]
        for group, values in groups.items()
    }
    with private_stack() as stack, redis_server() as port:
        peer: Any = redis.Redis("127.0.0.1", port)
        for items in pairs.values():
            stack.client.put_many(items)
            peer.mset(dict(items))
        # After a restart the values are read from the store's files, as they are in use.
        stack.run("down")
        os.sync()

        batches: list[tuple[Any, object]] = [([k for k, _ in pairs["small"]], groups["small"])] * 10
        cases: dict[str, Callable[[], float]] = {
            "100 keys, Stoker batch": partial(per_read, stack.get_many, batches),
            "100 keys, Redis GETs": partial(per_read, lambda k: list(map(peer.get, k)), batches),
            "100 keys, Redis MGET": partial(per_read, peer.mget, batches),
        }
        for group in ["random", "code"]:
            cases[f"4 MiB {group}, Stoker"] = partial(per_read, stack.get, pairs[group])
            cases[f"4 MiB {group}, Redis"] = partial(per_read, peer.get, pairs[group])
        cases["4 MiB random, Redis's C client"] = partial(redis_benchmark, port, "random/0")
        times = interleaved(cases)

    figures = {f"{name} (ms)": value * 1e3 for name, value in times.items()}
    figures["100 keys, times faster than GETs (must be over 1)"] = (
        times["100 keys, Redis GETs"] / times["100 keys, Stoker batch"]
    )
    for group in ["random", "code"]:
        figures[f"4 MiB {group}, share of Redis's throughput (must reach 0.5)"] = (
            times[f"4 MiB {group}, Redis"] / times[f"4 MiB {group}, Stoker"]
        )
    return figures


def entry(number: int) -> tuple[str, bytes]:
    stream = hashlib.shake_128(number.to_bytes(8, "big")).digest(32 + SMALL)
    return f"kernel/{stream[:32].hex()}", stream[32:]


def random_reads(stack: Stack, size: int, batch: int) -> float:
    if batch == 1:
        return per_read(stack.get, [entry(random.randrange(size)) for _ in range(1000)])
    groups = [[entry(random.randrange(size)) for _ in range(batch)] for _ in range(100)]
    return per_read(stack.get_many, [([k for k, _ in g], [v for _, v in g]) for g in groups])


def scale() -> Figures:
    with private_stack() as small, private_stack() as large:
        stacks = {100_000: small, 1_000_000: large}
        figures = {}
        for size, stack in stacks.items():
            print(f"storing {size:,} entries", file=sys.stderr)
            figures[f"{size:,} entries, storing (s)"] = sum(
                seconds(partial(stack.client.put_many, [entry(first + i) for i in range(500)]))
                for first in range(0, size, 500)
            )
        os.sync()
        times = interleaved(
            {
                f"{size:,} entries, batch of {batch}": partial(random_reads, stack, size, batch)
                for batch in [1, 100]
                for size, stack in stacks.items()
            }
        )
        figures |= {f"{name} (ms)": value * 1e3 for name, value in times.items()}
        for batch in [1, 100]:
            figures[f"batch of {batch}, slow-down (must be within 2)"] = (
                times[f"1,000,000 entries, batch of {batch}"]
                / times[f"100,000 entries, batch of {batch}"]
            )
        figures["peak resident MiB (must be under 512)"] = large.peak_resident_mib()
    return figures


def main() -> None:
    parts = {"reads": reads, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="reads or scale; both by default")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error("the parts are reads and scale")

    results = {}
    for part in arguments.parts or parts:
        results[part] = parts[part]()
        for name, value in results[part].items():
            print(f"{name:<64}{value:>10.3f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
