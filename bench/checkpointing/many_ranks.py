"""Counts what stagers and ranks read when a job has many ranks.

One process plays all ranks, through the client library. Each eight have a real stager of their own.
Every rank holds a small shard of each tensor, as under FSDP, and the shards change at each step.
"""

import contextlib
import os
import resource
import shutil
import statistics
import tempfile
import time
import warnings
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import report
import torch

from stoker._native import checkpoint as native

from . import counting_store, machine

FEW, MANY, RANKS_PER_NODE = 8, 1024, 8
LAYERS, TENSORS_PER_LAYER, SHARD = 97, 12, (2, 8)
SAVES, RANKS_SAMPLED = 2, 7
KINDS = "value", "mean", "square"
KEYS = [
    f"optim.state.layers.{layer}.block{number // 3}.weight.{KINDS[number % 3]}"
    for layer in range(LAYERS)
    for number in range(TENSORS_PER_LAYER)
]


class SaveCost(NamedTuple):
    indexes_read: float  # What all stagers read, in multiples of the size of the save's indexes.
    first_stager_seconds: float  # Of CPU time, in the stager of rank 0.


class Costs(NamedTuple):
    saves: list[SaveCost]
    first_stager_peak: int
    sizes: dict[str, int]  # Of the last step's files, summed by suffix.
    restore_bytes: list[int]  # For rank 0, and then for each rank that is sampled.
    restore_requests: list[int]


def _bytes_read(pid: int) -> int:
    lines = Path(f"/proc/{pid}/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["rchar"])


def _cpu_seconds(pid: int) -> float:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def _shards(rank: int, step: int) -> torch.Tensor:
    return torch.full((len(KEYS), *SHARD), float(step * MANY + rank))


def _plan(rank: int, ranks: int) -> native.Plan:
    shape, offsets = (ranks * SHARD[0], SHARD[1]), (rank * SHARD[0], 0)
    return native.Plan(
        [
            native.Item(
                key,
                dtype="float32",
                shape=shape,
                offsets=offsets,
                sizes=SHARD,
                path=tuple(key.split(".")),
            )
            for key in KEYS
        ]
    )


def _stop_stager(home: str) -> None:
    os.environ["STOKER_HOME"] = home
    machine.stoker("down")


def _save(run: Path, ranks: int) -> tuple[list[SaveCost], int]:
    attempt, writers, stagers, costs = native.new_attempt(), [], [], []
    plans = [_plan(rank, ranks) for rank in range(ranks)]
    with contextlib.ExitStack() as cleanup:
        for rank in range(ranks):
            if is_new_node := rank % RANKS_PER_NODE == 0:
                os.environ["STOKER_HOME"] = cleanup.enter_context(tempfile.TemporaryDirectory())
                cleanup.callback(_stop_stager, os.environ["STOKER_HOME"])
            writer = native.Writer(
                str(run), attempt=attempt, rank=rank, world_size=ranks, keep=1, slots=1
            )
            writers.append(writer)
            cleanup.callback(writer.close)
            if is_new_node:
                writer.reserve(plans[rank])  # This starts the node's stager.
                while writer.is_reserving:
                    time.sleep(0.01)
                stagers.append(machine.stager_pid())
        for step in range(SAVES):
            read, seconds, saves = sum(map(_bytes_read, stagers)), _cpu_seconds(stagers[0]), []
            for rank, (writer, plan) in enumerate(zip(writers, plans, strict=True)):
                shards = _shards(rank, step)
                saves.append(writer.begin(step, plan))
                saves[-1].copy(array("Q", [shard.data_ptr() for shard in shards]))
                saves[-1].seal()
            for save in saves:
                save.wait()
            indexes = sum(path.stat().st_size for path in run.glob(f"step-{step}/*-*.json"))
            read = sum(map(_bytes_read, stagers)) - read
            costs.append(SaveCost(read / indexes, _cpu_seconds(stagers[0]) - seconds))
        return costs, machine.sizes(f"/proc/{stagers[0]}/status")["VmHWM"]


def _restore(directory: str, ranks: int, count: Callable[[], int]) -> list[int]:
    """Restores on rank 0 and on some others, in turn, and returns how much each raised the count.

    Each of the others is given what rank 0 said, as it would be through the job's store.
    """
    attempt, said_by_first = native.new_attempt(), list[bytes]()

    def restore(rank: int) -> int:
        shards, replay = _shards(-1, 0), iter(said_by_first)

        def gather(own: bytes) -> list[bytes]:
            if rank == 0:
                said_by_first.append(own)
                return [own] + [b""] * (ranks - 1)
            return [next(replay)] + [own] * (ranks - 1)

        def fill(step: native.Step) -> None:
            with contextlib.closing(native.Snapshot(step)) as snapshot:
                keys, offsets = [e.key for e in snapshot.entries(rank)], (rank * SHARD[0], 0)
                reads = zip(keys, shards, strict=True)
                snapshot.read([(k, to.data_ptr(), offsets, SHARD, None) for k, to in reads], rank)

        writer = native.Writer(directory, attempt=attempt, rank=rank, world_size=ranks)
        with contextlib.closing(writer):
            before = count()
            writer.restore(None, False, gather, fill)
            if not torch.equal(shards, _shards(rank, SAVES - 1)):
                raise SystemExit(f"rank {rank} restored the wrong values")
            return count() - before

    return [restore(n * (ranks - 1) // RANKS_SAMPLED) for n in range(RANKS_SAMPLED + 1)]


def _measure(folder: Path, ranks: int) -> Costs:
    warnings.simplefilter("ignore")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    home, run = os.environ["STOKER_HOME"], folder / "run"
    saves, peak = _save(run, ranks)
    os.environ["STOKER_HOME"] = home
    sizes: dict[str, int] = {}
    for path in run.glob("step-*/*"):
        kind = path.suffix if "-" in path.name else path.name
        sizes[kind] = sizes.get(kind, 0) + path.stat().st_size
    read = _restore(str(run), ranks, lambda: _bytes_read(os.getpid()))
    with counting_store.serving(folder) as store:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{store.server_port}"
        os.environ.pop("AWS_ENDPOINT_URL_S3", None)
        os.environ.pop("AWS_SESSION_TOKEN", None)
        os.environ |= {"AWS_ACCESS_KEY_ID": "unchecked", "AWS_SECRET_ACCESS_KEY": "unchecked"}
        requests = _restore("s3://bucket/run", ranks, lambda: len(store.requests))
    shutil.rmtree(run)
    return Costs(saves, peak, sizes, read, requests)


def many_ranks(folder: Path, _rounds: int) -> report.Section:
    """These are counts, so one round is enough."""
    jobs = {ranks: machine.in_new_process(_measure, folder, ranks) for ranks in (FEW, MANY)}

    def besides_data(ranks: int) -> float:
        costs = jobs[ranks]
        return statistics.median(costs.restore_bytes) - costs.sizes[".distcp"] / ranks

    def row(what: str, figure: Callable[[Costs], str]) -> list[str]:
        return [what, *map(figure, jobs.values())]

    def check(what: str, few: float, many: float, unit: str) -> report.Check:
        figures = (
            f"{many:.0f} {unit}",
            f"{few:.0f} {unit} among {FEW}",
            report.in_words(many, few, "less", "more"),
        )
        return report.Check(f"{MANY:,} ranks, {what}", *figures, "at most 2", many <= 2 * few)

    rows = [
        row("Indexes, MB", lambda c: f"{c.sizes['.json'] / 1e6:.1f}"),
        row("`.metadata`, MB", lambda c: f"{c.sizes['.metadata'] / 1e6:.1f}"),
        row("Map of pieces, kB", lambda c: f"{c.sizes['.pieces'] / 1e3:.0f}"),
        row(
            "Times that each save read them",
            lambda c: ", ".join(f"{s.indexes_read:.2f}" for s in c.saves),
        ),
        row(
            "CPU seconds of rank 0's stager",
            lambda c: ", ".join(f"{s.first_stager_seconds:.2f}" for s in c.saves),
        ),
        row("Its peak memory, MB", lambda c: f"{c.first_stager_peak / 1e6:.0f}"),
        row("S3 requests of rank 0's restore", lambda c: str(c.restore_requests[0])),
    ]
    most_read = max(save.indexes_read for save in jobs[MANY].saves)
    requests = (statistics.median(costs.restore_requests) for costs in jobs.values())
    return report.Section(
        report.table([f"{len(KEYS):,} tensors", *(f"{n:,} ranks" for n in jobs)], rows),
        [
            report.Check(
                f"{MANY:,} ranks, read by all stagers for a save",
                f"{most_read * jobs[MANY].sizes['.json'] / 1e6:.0f} MB",
                f"{jobs[MANY].sizes['.json'] / 1e6:.0f} MB of indexes",
                report.in_words(most_read, 1, "less", "more"),
                "at most 2",
                most_read <= 2,
            ),
            check(
                "read by the median rank besides its data",
                besides_data(FEW) / 1e3,
                besides_data(MANY) / 1e3,
                "kB",
            ),
            check("the median rank's S3 requests", next(requests), next(requests), "requests"),
        ],
    )
