"""Cache reads beside Redis, and lookups as the cache grows to a million entries.

Usage: .venv/bin/python bench/cache_speed.py [reads] [scale]

Both servers run on this host and are driven from Python, as PyTorch drives them; Redis through
redis-py with hiredis. Every figure is the median of interleaved rounds.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import redis
import report
from private_home import Home, memory_mib, private_home
from redis_peer import redis_server

from stoker._native import cache

LARGE = 4 << 20
LARGE_COUNT = 32
SMALL = 1024
ROUNDS = 15


class Stack:
    """A private stack with a client of its cache."""

    def __init__(self, home: Home) -> None:
        os.environ["STOKER_HOME"] = str(home.folder)
        self.home = home
        self.client = cache.Client(timeout=60)

    def get(self, key: str) -> bytes | None:
        return self.client.get(key).value

    def get_many(self, keys: list[str]) -> list[bytes | None]:
        return [lookup.value for lookup in self.client.get_many(keys)]


@contextlib.contextmanager
def private_stack() -> Iterator[Stack]:
    with private_home() as home:
        yield Stack(home)


def interleaved(cases: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, case in cases.items():
            samples[name].append(case())
    return samples


def seconds_per_read(get: Callable[[Any], object], expected: list[tuple[Any, object]]) -> float:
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
    """Returns slices of libtorch, which compress about as well as built kernels do."""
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


def reads() -> list[report.Check]:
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
        # Restart the cache, so that it reads the values from its files as it would in real use.
        stack.home.stoker("down")
        os.sync()

        batches: list[tuple[Any, object]] = [([k for k, _ in pairs["small"]], groups["small"])] * 10
        cases: dict[str, Callable[[], float]] = {
            "100 keys, Stoker batch": partial(seconds_per_read, stack.get_many, batches),
            "100 keys, Redis GETs": partial(
                seconds_per_read, lambda k: list(map(peer.get, k)), batches
            ),
            "100 keys, Redis MGET": partial(seconds_per_read, peer.mget, batches),
        }
        for group in ["random", "code"]:
            cases[f"4 MiB {group}, Stoker"] = partial(seconds_per_read, stack.get, pairs[group])
            cases[f"4 MiB {group}, Redis"] = partial(seconds_per_read, peer.get, pairs[group])
        cases["4 MiB random, Redis's C client"] = partial(redis_benchmark, port, "random/0")
        times = interleaved(cases)

    def compare(what: str, case: str, peer: str, limit: float | None) -> report.Check:
        ours = next(found for name, found in times.items() if name.startswith(f"{case}, Stoker"))
        return report.at_most(what, ours, peer, times[f"{case}, {peer}"], limit)

    return [
        compare("100 values of 1 KiB, in one batch", "100 keys", "Redis GETs", 1),
        compare("The same", "100 keys", "Redis MGET", None),
        compare("4 MiB of random bytes", "4 MiB random", "Redis", 2),
        compare("The same", "4 MiB random", "Redis's C client", None),
        compare("4 MiB of machine code, which is stored compressed", "4 MiB code", "Redis", 2),
    ]


def entry(number: int) -> tuple[str, bytes]:
    """Returns the key and the value of an entry, which follow from its number alone."""
    stream = hashlib.shake_128(number.to_bytes(8, "big")).digest(32 + SMALL)
    return f"kernel/{stream[:32].hex()}", stream[32:]


def random_reads(stack: Stack, size: int, batch: int) -> float:
    if batch == 1:
        return seconds_per_read(stack.get, [entry(random.randrange(size)) for _ in range(1000)])
    groups = [[entry(random.randrange(size)) for _ in range(batch)] for _ in range(100)]
    return seconds_per_read(
        stack.get_many, [([k for k, _ in g], [v for _, v in g]) for g in groups]
    )


def scale() -> list[report.Check]:
    with private_stack() as small, private_stack() as large:
        stacks = {100_000: small, 1_000_000: large}
        for size, stack in stacks.items():
            print(f"storing {size:,} entries", file=sys.stderr)
            for first in range(0, size, 500):
                stack.client.put_many([entry(first + i) for i in range(500)])
        os.sync()
        times = interleaved(
            {
                f"{size:,} entries, batch of {batch}": partial(random_reads, stack, size, batch)
                for batch in [1, 100]
                for size, stack in stacks.items()
            }
        )
        peak = memory_mib(large.home.daemons()["cache"]["pid"], "VmHWM")
    checks = [
        report.at_most(
            f"{what} among 1,000,000 entries of 1 KiB",
            times[f"1,000,000 entries, batch of {batch}"],
            "among 100,000",
            times[f"100,000 entries, batch of {batch}"],
            2,
        )
        for what, batch in [("One lookup", 1), ("A batch of 100", 100)]
    ]
    return [*checks, report.under("Peak memory with the 1,000,000", peak, 512, "MiB")]


def main() -> None:
    parts = {"reads": reads, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="reads or scale; both by default")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error("the parts are reads and scale")

    print(report.summary(check for part in arguments.parts or parts for check in parts[part]()))


if __name__ == "__main__":
    main()
