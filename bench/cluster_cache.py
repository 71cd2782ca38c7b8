"""One cluster cache under many nodes at once, beside Redis under as many clients.

Each simulated node has a CURVE connection of its own, sends its next request as soon as the last is
answered, and checks every reply. Redis is driven by redis-benchmark, unencrypted and unchecked. The
clients share this host's processors with the servers. Exits with 1 if a reply was lost or wrong.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from private_home import Home, memory_mib, private_home
from redis_peer import redis_server

CLIENTS = Path(__file__).parents[1] / "build/release/bin/bench_cluster_cache_clients"


@dataclass
class Load:
    name: str
    verb: str
    size: int
    #: How many requests each client sends.
    requests: int


LOADS = [
    Load("Read 1 KiB", "get", 1 << 10, 100),
    Load("Read 64 KiB", "get", 64 << 10, 30),
    Load("Read 1 MiB", "get", 1 << 20, 4),
    Load("Write 64 KiB", "put", 64 << 10, 10),
]


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def drive_stoker(node: Home, load: Load, clients: int) -> dict[str, Any]:
    """Puts the load on a new cluster cache, from clients that have `node`'s key."""
    with private_home('[cache]\nlisten = "127.0.0.1:0"\n') as hub:
        hub.stoker("keys", "allow", node.stoker("keys", "show").strip(), "nodes", "read,write")
        hub.stoker("up")
        cache = hub.daemons()["cache"]
        words = [CLIENTS, cache["address"], clients, load.requests, load.size, load.verb]
        with subprocess.Popen(
            list(map(str, words)), env=node.environment, stdout=subprocess.PIPE, text=True
        ) as driver:
            assert driver.stdout is not None
            if not driver.stdout.readline():
                sys.exit("the clients could not connect")
            before = processor_seconds(cache["pid"])
            figures: dict[str, Any] = json.loads(driver.stdout.readline())
            figures["processor"] = processor_seconds(cache["pid"]) - before
        return figures | {"memory": memory_mib(cache["pid"], "VmHWM")}


def drive_redis(load: Load, clients: int) -> float:
    """Puts the same load on Redis, and returns the requests that it served each second."""
    with redis_server() as port:
        command = ["redis-benchmark", "-h", "127.0.0.1", "-p", port, "--csv", "-d", load.size]
        subprocess.check_output(list(map(str, [*command, "-t", "set", "-n", 1, "-c", 1])))
        command += ["-t", "get" if load.verb == "get" else "set"]
        command += ["-c", clients, "-n", clients * load.requests]
        table = subprocess.check_output(list(map(str, command)), text=True)
    return float(next(csv.DictReader(table.splitlines()))["rps"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    clients = parser.parse_args().clients
    print(
        "| | Requests | Lost or wrong | A second | MB/s | Median, 99th (ms) | Cores | Peak MiB "
        "| Redis, a second |\n" + "|---" * 9 + "|"
    )
    failures = 0
    with private_home() as node:
        for load in LOADS:
            ours, theirs = drive_stoker(node, load, clients), drive_redis(load, clients)
            rate = ours["requests"] / ours["seconds"]
            failures += ours["lost"] + ours["wrong"]
            print(
                f"| {load.name} | {ours['requests']:,} | {ours['lost'] + ours['wrong']} "
                f"| {rate:,.0f} | {rate * load.size / 1e6:.0f} "
                f"| {ours['p50'] * 1e3:,.0f}, {ours['p99'] * 1e3:,.0f} "
                f"| {ours['processor'] / ours['seconds']:.2f} | {ours['memory']:,.0f} "
                f"| {theirs:,.0f} |",
                flush=True,
            )
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
