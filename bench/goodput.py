"""The time that one training job loses to kills, under Stoker and under stock PyTorch at its best.

Every run must end with the weights of the uninterrupted one, bit for bit.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import goodput_chart
import report
from goodput_accounting import CAUSES, Attempt, SaveCost, time_lost, wall_time
from private_home import private_home
from redis_peer import as_remote_cache, redis_server

JOB = Path(__file__).with_name("goodput_job.py")
STEPS = 180
#: The job is killed the first time that it finishes each of these steps. They were drawn as
#: `sorted(random.Random(0).sample(range(10, 180), 4))`.
KILLS = (20, 76, 108, 117)
TRIAL_STEPS, TRIAL_INTERVAL = 39, 10


@dataclass(frozen=True)
class Setup:
    saver: str
    environment: dict[str, str]
    #: This folder holds PyTorch's local caches, already filled by a short run of the job.
    warm_node: Path
    interval: int = STEPS
    keeps_node: bool = False


def run_attempt(
    command: list[str], environment: dict[str, str], began: float, kill: int | None
) -> Attempt:
    """Runs the job until it has finished the step `kill`, or has given its result, and kills it."""
    attempt = Attempt(began)
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        assert job.stdout is not None
        try:
            for line in job.stdout:
                attempt.events.append(event := json.loads(line))
                if event["event"] == "result" or (event["event"], event.get("step")) == (
                    "step",
                    kill,
                ):
                    return attempt
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    sys.exit("the job failed")


def train(setup: Setup, scratch: Path, steps: int, kills: Sequence[int] = ()) -> list[Attempt]:
    """Runs the job through its kills. Each restart is on a new node, unless `keeps_node` is set."""
    print(f"{setup.saver}: {steps} steps, saving every {setup.interval}", file=sys.stderr)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    words = [sys.executable, JOB, setup.saver, folder / "checkpoints", steps, setup.interval]
    attempts: list[Attempt] = []
    os.sync()
    for kill in [*kills, None]:
        is_warm = setup.keeps_node or not attempts
        node = setup.warm_node if is_warm else Path(tempfile.mkdtemp(dir=folder))
        local = {"TMPDIR": str(node), "TORCHINDUCTOR_CACHE_DIR": str(node / "inductor")}
        began = attempts[-1].events[-1]["at"] if attempts else time.monotonic()
        attempts.append(run_attempt(list(map(str, words)), setup.environment | local, began, kill))
    shutil.rmtree(folder)
    if kills and attempts[-1].events[-1]["graphs_compiled"]:
        sys.exit("a graph missed in the remote cache")
    return attempts


def cost_of_saving(setup: Setup, scratch: Path, step: float) -> SaveCost:
    (trial,) = train(replace(setup, interval=TRIAL_INTERVAL), scratch, TRIAL_STEPS)
    cost = SaveCost.measured(trial, step)
    print(cost, file=sys.stderr)
    return cost


def best_of_stock(stock: Setup, scratch: Path, step: float) -> Setup:
    """Chooses the mode and interval that would lose stock PyTorch least, knowing the kills."""
    choices = []
    for mode in ("thread", "process"):
        cost = cost_of_saving(replace(stock, saver=mode), scratch, step)
        interval = cost.interval_in_hindsight(STEPS, KILLS)
        choices.append((cost.predicted_loss(interval, STEPS, KILLS), mode, interval))
    _, mode, interval = min(choices)
    return replace(stock, saver=mode, interval=interval)


def compare(stock: Setup, ours: Setup, scratch: Path, chart: Path | None) -> None:
    for setup in (stock, ours):
        train(setup, scratch, steps=2)
    (uninterrupted,) = train(stock, scratch, STEPS)
    stock = best_of_stock(stock, scratch, uninterrupted.mean_step_seconds())
    ours = replace(ours, saver="stoker")
    cost = cost_of_saving(ours, scratch, uninterrupted.mean_step_seconds())
    contenders = {
        "Stoker": replace(ours, interval=cost.interval_by_young(STEPS, KILLS)),
        "Stock": stock,
        "Stock, local caches kept": replace(stock, keeps_node=True),
    }
    losses, rows = {}, []
    for name, setup in contenders.items():
        attempts = train(setup, scratch, STEPS, KILLS)
        if attempts[-1].events[-1]["digest"] != uninterrupted.events[-1]["digest"]:
            sys.exit(f"{name} ended with other weights")
        lost = losses[name] = time_lost(attempts, uninterrupted)
        seconds = [f"{part:.1f}" for part in (*lost.values(), sum(lost.values()))]
        goodput = wall_time([uninterrupted]) / wall_time(attempts)
        rows.append([name, str(setup.interval), *seconds, f"{goodput:.0%}"])

    print(report.table(["Seconds lost", "Steps per save", *CAUSES, "In all", "Goodput"], rows))
    mine, theirs, kept = (sum(lost.values()) for lost in losses.values())
    print(
        f"\nStoker loses {report.marked(f'{mine / theirs:.2f}', 3 * mine <= theirs)} of what stock "
        f"does (target: at most a third), and {mine / kept:.2f} of what stock does with its local "
        f"caches kept. Uninterrupted, the {STEPS} steps take {wall_time([uninterrupted]):.0f} s. "
        f"Stock's better mode of `dcp.async_save` was a {stock.saver}."
    )
    if chart:
        title = f"Seconds lost to {len(KILLS)} kills while fine-tuning distilgpt2"
        goodput_chart.draw(losses, title, chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw in")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.directory.resolve()) as scratch,
        redis_server() as port,
        private_home() as home,
    ):
        home.stoker("up")
        nodes = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2)]
        stock = Setup("none", os.environ | as_remote_cache(port), nodes[0])
        ours = Setup("none", home.environment | {"STOKER_TORCH_COMPILE": "1"}, nodes[1])
        compare(stock, ours, Path(scratch), arguments.chart)


if __name__ == "__main__":
    main()
