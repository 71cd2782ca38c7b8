"""The time that one training job loses to kills, under Stoker and under stock PyTorch at its best.

Every run must end with the weights of the uninterrupted one, bit for bit.
"""

import argparse
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import goodput_chart
import report
from goodput_accounting import CAUSES, Attempt, SaveCost, time_lost, wall_time
from private_home import STOKER, private_home
from redis_peer import as_remote_cache, redis_server
from running_job import RunningJob, running

JOB = Path(__file__).with_name("goodput_job.py")
STEPS = 120
#: The job is killed the first time that it finishes each of these steps. They were drawn as
#: `sorted(random.Random(0).sample(range(10, 180), 4))`.
KILLS = (20, 76, 108, 117)
TRIAL_STEPS, TRIAL_INTERVAL = 39, 10
STOCK_MODES = ["thread", "process"]
OURS, KEPT, NEW_NODES = "Stoker", "Stock, local caches kept", "Stock, on new nodes"


@dataclass(frozen=True)
class Setup:
    saver: str
    environment: dict[str, str]
    #: This folder holds PyTorch's local caches, already filled by a short run of the job.
    warm_node: Path
    #: The steps between stock's saves. Stoker picks its own.
    interval: int = 0
    keeps_node: bool = True


def follow_attempt(
    job: RunningJob, attempts: list[Attempt], began: float, kill: int | None
) -> None:
    """Adds the job's next attempt, up to its result or the step `kill`, where it is killed."""
    dead = {each.events[0]["pid"] for each in attempts}
    attempts.append(attempt := Attempt(attempts[-1].events[-1]["at"] if attempts else began))
    while True:
        attempt.events.append(event := job.next_event(lambda each: each["pid"] not in dead))
        if event["event"] == "result":
            return
        if (event["event"], event.get("step")) == ("step", kill):
            os.kill(event["pid"], signal.SIGKILL)
            return


def train(setup: Setup, scratch: Path, steps: int, kills: Sequence[int] = ()) -> list[Attempt]:
    """Runs the job through its kills. Stock's is restarted here, and Stoker's by `stoker run`."""
    print(f"{setup.saver}: {steps} steps, {len(kills)} kills", file=sys.stderr)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, JOB, setup.saver, folder / "checkpoints", steps, setup.interval]
    # Each list is the ends of the attempts that one command makes.
    launches: list[list[int | None]] = [[end] for end in (*kills, None)]
    if setup.saver == "stoker":
        command = [STOKER, "run", f"--restarts={len(kills)}", "--", *command]
        launches = [[*kills, None]]
    attempts: list[Attempt] = []
    os.sync()
    began = time.monotonic()
    for ends in launches:
        is_warm = setup.keeps_node or not attempts
        node = setup.warm_node if is_warm else Path(tempfile.mkdtemp(dir=folder))
        local = {"TMPDIR": str(node), "TORCHINDUCTOR_CACHE_DIR": str(node / "inductor")}
        with running(command, setup.environment | local) as job:
            for kill in ends:
                follow_attempt(job, attempts, began, kill)
    shutil.rmtree(folder)
    if kills and attempts[-1].events[-1]["graphs_compiled"]:
        sys.exit("a graph missed in the remote cache")
    return attempts


def cost_of_saving(setup: Setup, scratch: Path, step: float) -> SaveCost:
    (trial,) = train(replace(setup, interval=TRIAL_INTERVAL), scratch, TRIAL_STEPS)
    cost = SaveCost.measured(trial, step)
    print(cost, file=sys.stderr)
    return cost


def best_of_stock(stock: Setup, scratch: Path, step: float, steps: int) -> Setup:
    """Chooses the mode and interval that would lose stock PyTorch least, knowing the kills."""
    choices, kills = [], kills_within(steps)
    for mode in STOCK_MODES:
        cost = cost_of_saving(replace(stock, saver=mode), scratch, step)
        interval = cost.interval_in_hindsight(steps, kills)
        choices.append((cost.predicted_loss(interval, steps, kills), mode, interval))
    _, mode, interval = min(choices)
    return replace(stock, saver=mode, interval=interval)


def kills_within(steps: int) -> list[int]:
    return [kill for kill in KILLS if kill < steps]


def measure(
    stock: Setup, ours: Setup, scratch: Path, arguments: argparse.Namespace
) -> tuple[Setup, Attempt, dict[str, list[dict[str, float]]]]:
    """Returns stock's best setup, the uninterrupted run, and what each contender's runs lost."""
    steps, kills = arguments.steps, kills_within(arguments.steps)
    for setup in (stock, ours):
        train(setup, scratch, steps=2)
    (uninterrupted,) = train(stock, scratch, steps)
    if arguments.stock_interval:
        stock = replace(stock, saver=arguments.stock_mode, interval=arguments.stock_interval)
    else:
        stock = best_of_stock(stock, scratch, uninterrupted.mean_step_seconds(), steps)
    setups = {OURS: ours, KEPT: stock, NEW_NODES: replace(stock, keeps_node=False)}
    wanted = dict.fromkeys(setups, arguments.runs)
    if arguments.new_node_runs is not None:
        wanted[NEW_NODES] = arguments.new_node_runs
    losses: dict[str, list[dict[str, float]]] = {name: [] for name in setups if wanted[name] > 0}
    for name in report.interleaved(list(losses), max(wanted.values())):
        if len(losses[name]) < wanted[name]:
            attempts = train(setups[name], scratch, steps, kills)
            if attempts[-1].events[-1]["digest"] != uninterrupted.events[-1]["digest"]:
                sys.exit(f"{name} ended with other weights")
            losses[name].append(lost := time_lost(attempts, uninterrupted))
            starts = [f"{each.startup_seconds():.1f}" for each in attempts]
            print(f"  {name}: {lost}; start-ups {starts}", file=sys.stderr)
    return stock, uninterrupted, losses


def total(lost: dict[str, float]) -> float:
    return sum(lost.values())


def compare(stock: Setup, ours: Setup, scratch: Path, arguments: argparse.Namespace) -> None:
    stock, uninterrupted, losses = measure(stock, ours, scratch, arguments)
    needed = wall_time([uninterrupted])
    medians, rows = {}, []
    for name, runs in losses.items():
        totals = [total(run) for run in runs]
        lost = medians[name] = runs[totals.index(statistics.median_high(totals))]
        seconds = [f"{part:.1f}" for part in (*lost.values(), total(lost))]
        goodput = f"{needed / (needed + total(lost)):.0%}"
        rows.append([name, *seconds, goodput, ", ".join(f"{each:.1f}" for each in totals)])
    print(report.table(["Seconds lost", *CAUSES, "In all", "Goodput", "Each run"], rows))

    def share(peer: str, target: float) -> str:
        ratio = total(medians[OURS]) / total(medians[peer])
        check = report.Check(peer, "", "", f"{ratio:.0%}", f"at most {target:.0%}", ratio <= target)
        return report.judged(check)

    kills = len(kills_within(arguments.steps))
    verdict = f"{share(KEPT, 1 / 3)} of what stock does with its local caches kept"
    if NEW_NODES in medians:
        verdict += f", and {share(NEW_NODES, 0.1)} of what it does on new nodes"
    print(
        f"\nTo {kills} kills, Stoker loses {verdict}. Uninterrupted, the {arguments.steps} steps "
        f"take {needed:.0f} s. Stock saved every {stock.interval} steps, in a {stock.saver}."
    )
    if arguments.chart:
        title = f"Seconds lost to {kills} kills while fine-tuning distilgpt2"
        goodput_chart.draw(medians, title, arguments.chart)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw in")
    parser.add_argument("--steps", type=int, default=STEPS, help=f"kills come after {KILLS}")
    parser.add_argument("--runs", type=report.count, default=3, help="of each contender")
    parser.add_argument("--new-node-runs", type=int, help="of stock on new nodes, the slowest")
    trials = parser.add_argument_group("to skip stock's trials, give what an earlier run chose")
    trials.add_argument("--stock-interval", type=report.count)
    trials.add_argument("--stock-mode", choices=STOCK_MODES, default="process")
    arguments = parser.parse_args()
    if not kills_within(arguments.steps):
        parser.error(f"--steps must be over {KILLS[0]}, where the first kill comes")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.directory.resolve()) as scratch,
        redis_server() as port,
        private_home() as home,
    ):
        home.stoker("up")
        nodes = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2)]
        stock = Setup("none", os.environ | as_remote_cache(port), nodes[0])
        ours = Setup("stoker", home.environment, nodes[1])
        compare(stock, ours, Path(scratch), arguments)


if __name__ == "__main__":
    main()
