"""distilgpt2 and ResNet-50 on the agent, beside AOTInductor's own runner, on a private stack.

Usage: .venv/bin/python bench/models.py [MODEL...], after ./scripts/setup --bench.
"""

import contextlib
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import report
import torch
from private_home import Home, private_home

import stoker

ROOT = Path(__file__).parents[1]
EXAMPLES = runpy.run_path(str(ROOT / "examples/export_models.py"))
#: This is the peer of examples/run_model.cpp. It does the same with AOTInductor's own runner.
PYTHON_CLIENT = """
import sys, torch
package, dtype, *shape = sys.argv[1:]
model = torch._inductor.aoti_load_package(package)
x = torch.empty(*map(int, shape), dtype=getattr(torch, dtype))
while sys.stdin.buffer.readinto(x.numpy().data):
    sys.stdout.buffer.write(model(x).numpy().data)
    sys.stdout.flush()
"""
CLIENTS = 4


@dataclass
class ExportedModel:
    name: str
    package: Path
    stock_package: Path
    example: torch.Tensor
    expected: torch.Tensor
    weights: int

    def command(self, ours: bool) -> list[str]:
        program = (
            [ROOT / "build/release/bin/run_model", self.package]
            if ours
            else [sys.executable, "-c", PYTHON_CLIENT, self.stock_package]
        )
        dtype = str(self.example.dtype).removeprefix("torch.")
        return list(map(str, [*program, dtype, *self.example.shape]))

    def call(self, client: subprocess.Popen[bytes]) -> bytes:
        assert client.stdin and client.stdout
        client.stdin.write(self.example.numpy().tobytes())
        client.stdin.flush()
        return client.stdout.read(self.expected.nbytes)

    def check(self, result: torch.Tensor) -> None:
        torch.testing.assert_close(result, self.expected, rtol=1e-4, atol=1e-4)


def prepare(name: str, home: Home) -> ExportedModel:
    program, package, stock = (home.folder / f"{name}{end}.pt2" for end in ("", "-cpu", "-stock"))
    module, example = EXAMPLES["export"](name, program)
    home.stoker("model", "build", str(program), "-o", str(package))
    torch._inductor.aoti_compile_and_package(torch.export.load(program), package_path=str(stock))
    weights = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    return ExportedModel(name, package, stock, example, module(example).detach(), weights)


def latency(exported: ExportedModel) -> report.Check:
    device = stoker.device("cpu")
    models: list[Callable[[torch.Tensor], torch.Tensor]] = [
        device.load_model(exported.package),
        torch._inductor.aoti_load_package(str(exported.stock_package)),
    ]
    samples: list[list[float]] = [[], []]
    for which in report.interleaved([0, 1], 30):
        # The other contender's threads spin for a while after its last call, so this first call is
        # not timed.
        exported.check(models[which](exported.example))
        for _ in range(6):
            start = time.perf_counter()
            models[which](exported.example)
            samples[which].append(time.perf_counter() - start)
    device.close()
    return report.at_most(f"{exported.name}: one call", samples[0], "in process", samples[1], 1.05)


@contextlib.contextmanager
def client(exported: ExportedModel, ours: bool) -> Iterator[tuple[subprocess.Popen[bytes], float]]:
    """Starts a client, and yields it with the seconds that it took to give its first result."""
    start = time.perf_counter()
    with subprocess.Popen(
        exported.command(ours), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        result = exported.call(process)
        taken = time.perf_counter() - start
        flat = torch.frombuffer(bytearray(result), dtype=exported.expected.dtype)
        exported.check(flat.view_as(exported.expected))
        yield process, taken


def first_result(exported: ExportedModel) -> report.Check:
    samples: dict[bool, list[float]] = {True: [], False: []}
    with client(exported, ours=True):
        for ours in report.interleaved([True, False], 5):
            with client(exported, ours) as (_, taken):
                samples[ours].append(taken)
            # Let the process, or its executor, finish exiting before the next is timed.
            time.sleep(1)
    what = f"{exported.name}: a second client's first result"
    return report.faster(what, samples[True], "a new Python process", samples[False], 10)


def process_tree(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return [pid, *(member for child in children for member in process_tree(child))]


def resident_bytes(pids: Sequence[int]) -> int:
    """Counts each page of anonymous and shared memory once. Files are left out, being evictable."""
    rows = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids).splitlines()
    return 1024 * sum(
        int(row.split()[1]) for row in rows if row.startswith(("Pss_Anon", "Pss_Shm"))
    )


def memory(exported: ExportedModel, home: Home) -> list[report.Check]:
    home.stoker("down")
    home.stoker("up")
    resting, working = {}, {}
    for ours in True, False:
        with contextlib.ExitStack() as running:
            clients = [running.enter_context(client(exported, ours))[0] for _ in range(CLIENTS)]
            pids = [each.pid for each in clients]
            pids += process_tree(home.daemons()["agent"]["pid"]) if ours else []
            time.sleep(2)
            resting[ours] = resident_bytes(pids)
            for each in clients:
                exported.call(each)
            working[ours] = resident_bytes(pids)

    def row(what: str, totals: dict[bool, int], target: float | None) -> report.Check:
        ratio = totals[True] / exported.weights
        return report.Check(
            what,
            f"{totals[True] / 2**20:.0f} MiB",
            f"{totals[False] / 2**20:.0f} MiB, four Python processes",
            f"{ratio:.3f} times its {exported.weights / 2**20:.0f} MiB of weights",
            f"under {target}" if target else "",
            ratio < target if target else None,
        )

    return [
        row(f"{exported.name}: four clients at rest", resting, 1.3),
        row("The same, just after a call by each", working, None),
    ]


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(EXAMPLES["MODELS"]):
        sys.exit(f"{__doc__}The models are {', '.join(EXAMPLES['MODELS'])}, not {min(unknown)}.")
    checks = []
    with private_home() as home:
        os.environ["STOKER_HOME"] = str(home.folder)
        for name in sys.argv[1:] or EXAMPLES["MODELS"]:
            exported = prepare(name, home)
            os.sync()
            checks += [latency(exported), first_result(exported), *memory(exported, home)]
    print(report.summary(checks))


if __name__ == "__main__":
    main()
