"""The first step under torch.compile, with Stoker and with each of stock PyTorch's caches.

Usage: .venv/bin/python bench/compile_speed.py [--models M ...] [--rows R ...] [--rounds N]

Every step runs in a new process. A node is an empty temporary directory, which is where Inductor
keeps everything, its precompiled headers included. Rows are run for each model:

  new      a new node beside a warm one          cold     everything cold
  peers    a new node with Mega-Cache and Redis  changed  an edited model on a warm pool
  ranks    the builds of four ranks, each on its own node

With --keep FOLDER only the row new is run, from caches that stay in FOLDER, so that only the first
such run pays for cold builds. It also gives the CPU time of the job and its children.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import report
from private_home import STOKER, Home, private_home
from redis_peer import as_remote_cache, redis_server

STEP = Path(__file__).with_name("compile_step.py")
MODELS = ["gpt2-small", "distilgpt2", "resnet18"]
ROWS = ["new", "cold", "peers", "changed", "ranks"]
#: Each comparison names Stoker's case, the peer's, and the most of the peer's time that is wanted.
COMPARISONS = {
    "A new node, beside a warm stock one": ("Stoker, new node", "Stock, warm", 1.25),
    "A new node, beside one with Redis": ("Stoker, new node", "Redis, new node", 1 / 8),
    "Cold, beside stock": ("Stoker, cold", "Stock, cold", 1),
    "A changed model, beside stock": ("Stoker, changed model", "Stock, cold, changed model", 2 / 3),
}


def builds(stack: Home) -> int:
    """Returns how many builds the stack's pool has run."""
    url = stack.daemons()["compile"]["metrics_url"]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        return int(float(page.read().split(b"\nstoker_compile_builds_total ")[1].split()[0]))


class ModelRun:
    """One model's measurements. Each step's loss and gradients must equal the first one's."""

    def __init__(self, model: str, scratch: Path) -> None:
        self.model = model
        self.scratch = scratch
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.digests: dict[bool, str] = {}
        self.notes_cpu_time = False

    def node(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def step(
        self, case: str | None, node: Path, *options: str, stack: Home | None = None, **extra: str
    ) -> dict[str, Any]:
        """Runs the first step in a new process on `node`, under Stoker if there is a `stack`.

        Its time, and under Stoker the number of compilers that ran, are recorded as `case`. With no
        `case` nothing is recorded.
        """
        command = [sys.executable, str(STEP), self.model, *options]
        if stack:
            command = [str(STOKER), "run", "--json", "--", *command]
            extra |= {"STOKER_HOME": str(stack.folder)}
        extra |= {"TMPDIR": str(node), "TORCHINDUCTOR_CACHE_DIR": str(node / "inductor")}
        done = subprocess.run(command, env=os.environ | extra, capture_output=True, text=True)  # noqa: PLW1510
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        result: dict[str, Any] = json.loads(done.stdout)
        if self.digests.setdefault("--edited" in options, result["digest"]) != result["digest"]:
            raise RuntimeError(f"{case} gave another loss or other gradients")
        if case:
            self.note(f"{case} (s)", result["seconds"])
        if case and self.notes_cpu_time:
            self.note(f"{case}, CPU (s)", result["cpu"])
        if case and stack:
            kernels = json.loads(done.stderr.splitlines()[-1])["kernels"]
            self.note(f"{case}, compiler runs", sum(kernels.values()) - kernels["hits"])
        return result

    def note(self, name: str, value: float) -> None:
        self.samples[name].append(value)
        print(f"{self.model}: {name}: {value:.2f}", file=sys.stderr)

    def round(self, rows: list[str], repeats: int) -> None:
        stock, artifacts = self.node(), str(self.node() / "artifacts")
        if set(rows) != {"ranks"}:
            self.step("Stock, cold", stock, "--save", artifacts)
        if "peers" in rows:
            self.step("Mega-Cache, new node", self.node(), "--load", artifacts)
            self.with_redis(stock)
        with private_home() as stack:
            self.step("Stoker, cold", self.node(), stack=stack)
            self.note("One rank, builds", builds(stack))
            if {"new", "peers"} & set(rows):
                self.new_beside_warm(stock, stack, repeats)
            if "changed" in rows:
                self.step("Stock, cold, changed model", self.node(), "--edited")
                self.step("Stoker, changed model", self.node(), "--edited", stack=stack)
        if "ranks" in rows:
            with private_home() as stack, ThreadPoolExecutor(4) as ranks:
                list(ranks.map(lambda _: self.step(None, self.node(), stack=stack), range(4)))
                self.note("Four ranks, builds", builds(stack))

    def new_beside_warm(self, stock: Path, stack: Home, repeats: int) -> None:
        for _ in range(repeats):
            self.step("Stock, warm", stock)
            if self.step("Stoker, new node", self.node(), stack=stack)["graphs_traced"]:
                raise RuntimeError("the autograd cache did not serve every graph")

    def from_kept_caches(self, folder: Path, repeats: int) -> None:
        self.notes_cpu_time = True
        stock, stack = folder / self.model, Home(folder / "home")
        stock.mkdir(parents=True, exist_ok=True)
        try:
            # These two untimed steps add whatever the kept caches lack.
            self.step(None, stock)
            self.step(None, self.node(), stack=stack)
            self.new_beside_warm(stock, stack, repeats)
        finally:
            stack.stoker("down")

    def with_redis(self, warm: Path) -> None:
        with redis_server() as port:
            remote = as_remote_cache(port)
            # Redis is filled by a node that has its kernels but not its graphs. It compiles the
            # graphs again and stores them, which is much quicker than another cold build.
            graphs = [warm / "inductor" / name for name in ("fxgraph", "aotautograd")]
            aside = [Path(shutil.move(folder, self.node())) for folder in graphs]
            self.step(None, warm, stack=None, **remote)
            for folder, kept in zip(graphs, aside, strict=True):
                shutil.rmtree(folder)
                shutil.move(kept, folder)
            if self.step("Redis, new node", self.node(), stack=None, **remote)["graphs_compiled"]:
                raise RuntimeError("Redis did not serve every graph")

    def figures(self) -> dict[str, str]:
        medians = {name: statistics.median(values) for name, values in self.samples.items()}
        figures = {
            name: f"{value:.1f}" if name.endswith("(s)") else f"{value:g}"
            for name, value in sorted(medians.items())
        }
        for name, (ours, peer, most) in COMPARISONS.items():
            mine, other = self.samples.get(f"{ours} (s)"), self.samples.get(f"{peer} (s)")
            if mine and other:
                check = report.at_most(f"{self.model}: {name}", mine, peer, other, most)
                figures[name] = report.judged(check)
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, default=1, help="figures are medians over these")
    parser.add_argument("--repeats", type=int, default=3, help="of the row new, in each round")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where the caches stay")
    arguments = parser.parse_args()

    results = {}
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            run = ModelRun(model, Path(scratch))
            for _ in range(arguments.rounds):
                if arguments.keep:
                    run.from_kept_caches(arguments.keep.absolute(), arguments.repeats)
                else:
                    run.round(arguments.rows, arguments.repeats)
        results[model] = run.figures()
    rows = [[name, *(found[name] for found in results.values())] for name in results[model]]
    print(report.table(["", *results], rows))


if __name__ == "__main__":
    main()
