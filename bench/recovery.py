"""How soon a job trains again after a kill or a hang, and what being watched costs a step."""

import argparse
import contextlib
import itertools
import os
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import report
from private_home import STOKER, private_home
from running_job import Event, RunningJob, running

JOB = Path(__file__).with_name("recovery_job.py")
#: `scripts/setup --bench` installs it here.
FT_LAUNCHER = Path(__file__).parents[1] / "build/ft_launcher"
MODELS = {"llama": "Llama", "convnet": "Convolutional net"}
ROWS = ["kill", "hang", "watch"]
HANGS = ["stopped", "deadlocked"]

STEPS_BEFORE_FAULT = 10
LONGEST_WAIT_FOR_STANDBYS = 90
DEFAULT_HANG_LIMIT = 60
TURN_SECONDS = 2


@dataclass(frozen=True)
class Case:
    model: str
    launcher: str  # "python", "torchrun" or "ft_launcher".
    ranks: int
    is_supervised: bool

    def command(self, saver: str, folder: Path) -> list[object]:
        job = [JOB, self.model, saver, folder]
        stoker = [STOKER, "run", "--restarts=100", "--"] if self.is_supervised else []
        if self.launcher == "python":
            return [*stoker, sys.executable, *job, f"--spawn={self.ranks}"]
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={self.ranks}"]
        if not self.is_supervised:
            options += ["--max-restarts=100", "--monitor-interval=0.1"]
        if self.launcher == "torchrun":
            return [*stoker, STOKER.with_name("torchrun"), *options, *job]
        module = "nvidia_resiliency_ext.fault_tolerance.launcher"
        return [sys.executable, "-m", module, "--ignore-missing-fault-tol-cfg", *options, *job]


class Trainer:
    """A case that is running, and the last step that each of its ranks was seen to finish."""

    def __init__(self, case: Case, job: RunningJob, folder: Path) -> None:
        self.case, self.job, self.folder = case, job, folder
        self.latest = self._first_steps(old_pids=set())

    def _first_steps(self, old_pids: set[int]) -> dict[int, Event]:
        first: dict[int, Event] = {}
        while len(first) < self.case.ranks:
            event = self.job.next_event(lambda each: each["pid"] not in old_pids)
            first.setdefault(event["rank"], event)
        return first

    def take_steps(self) -> None:
        now = time.monotonic()
        for _ in range(STEPS_BEFORE_FAULT * self.case.ranks):
            event = self.job.next_event(lambda each: each["at"] > now)
            self.latest[event["rank"]] = event

    def pause_until_standbys_are_ready(self) -> set[int]:
        """The pause only shortens the wait, since a standby runs at idle priority."""
        (self.folder / "pause").touch()
        ready = self.job.await_standbys(self.case.ranks, LONGEST_WAIT_FOR_STANDBYS)
        (self.folder / "pause").unlink()
        return ready

    def signal_last_rank(self, number: int) -> None:
        os.kill(self.latest[self.case.ranks - 1]["pid"], number)

    def pids(self) -> set[int]:
        return {event["pid"] for event in self.latest.values()}

    def await_restart(self) -> float:
        """Returns the time at which every rank had finished a step in a new process."""
        self.latest = self._first_steps(self.pids())
        if any(event["step"] == 0 or event["graphs_compiled"] for event in self.latest.values()):
            raise RuntimeError(f"{self.case} did not resume with warm caches: {self.latest}")
        return float(max(event["at"] for event in self.latest.values()))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@dataclass
class Bench:
    scratch: Path
    caches: Path
    stokers_environment: dict[str, str]

    @contextlib.contextmanager
    def start(self, case: Case, saves: bool = True) -> Iterator[Trainer]:
        print(case, file=sys.stderr)
        side = "stoker" if case.is_supervised else "stock"
        (self.caches / side).mkdir(parents=True, exist_ok=True)
        environment = (self.stokers_environment if case.is_supervised else dict(os.environ)) | {
            "TMPDIR": str(self.caches / side),
            "TORCHINDUCTOR_CACHE_DIR": str(self.caches / side / "inductor"),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        if case.launcher == "python":
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        elif not case.is_supervised:
            # In the shared store, a restarted rank can read a dead rank's address, and fail.
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        if case.launcher == "ft_launcher":
            environment["PYTHONPATH"] = str(FT_LAUNCHER)
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with running(case.command(side if saves else "none", folder), environment) as job:
            yield Trainer(case, job, folder)


def time_kills(bench: Bench, case: Case, kills: int) -> tuple[float, str]:
    """Returns the median seconds, and them as a cell of the table."""
    seconds, cold = [], 0
    with bench.start(case) as trainer:
        for _ in range(kills):
            standbys = trainer.pause_until_standbys_are_ready() if case.is_supervised else set()
            trainer.take_steps()
            killed_at = time.monotonic()
            trainer.signal_last_rank(signal.SIGKILL)
            seconds.append(trainer.await_restart() - killed_at)
            cold += case.is_supervised and not trainer.pids() <= standbys
            print(f"  {seconds[-1]:.2f} s", file=sys.stderr)
    median = statistics.median(seconds)
    cell = f"{median:.2f}" + (f" ({min(seconds):.2f} to {max(seconds):.2f})" if kills > 1 else "")
    return median, cell + (f", {cold} with no standby" if cold else "")


def compare_kills(bench: Bench, arguments: argparse.Namespace) -> str:
    rows = []
    for model, ranks in itertools.product(arguments.jobs, arguments.ranks):
        theirs, stock = time_kills(bench, Case(model, "torchrun", ranks, False), arguments.kills)
        nvidia = "not run"
        if not arguments.no_ft_launcher:
            _, nvidia = time_kills(bench, Case(model, "ft_launcher", ranks, False), arguments.kills)
        for launcher in arguments.launchers:
            mine, ours = time_kills(bench, Case(model, launcher, ranks, True), arguments.kills)
            what = f"{MODELS[model]} on {ranks} under {launcher}"
            sooner = report.judged(report.faster(what, [mine], "", [theirs], 4))
            rows.append([MODELS[model], str(ranks), f"`{launcher}`", ours, stock, nvidia, sooner])
    header = ["Seconds from SIGKILL to the next step", "Ranks", "Under", "Stoker"]
    header += ["`torchrun` alone", "`ft_launcher`", "Beside `torchrun`"]
    return report.table(header, rows)


def time_hangs(bench: Bench, model: str, kinds: list[str]) -> Iterator[report.Check]:
    with bench.start(Case(model, "torchrun", 2, True)) as trainer:
        for kind in kinds:
            trainer.take_steps()
            hung_at = time.monotonic()
            if kind == "stopped":
                trainer.signal_last_rank(signal.SIGSTOP)
            else:
                (trainer.folder / "deadlock").touch()
            seconds = trainer.await_restart() - hung_at
            print(f"  {seconds:.2f} s", file=sys.stderr)
            what = f"{MODELS[model]}: from a {kind} rank to the next step"
            check = report.under(what, seconds - DEFAULT_HANG_LIMIT, 15, "s beyond the limit")
            yield check._replace(figure=f"{seconds:.1f} s")


def take_turn(trainer: Trainer) -> float:
    """Lets a stopped job run for a turn, and returns the mean seconds of its steps."""
    began = time.monotonic()
    trainer.job.send_to_all(signal.SIGCONT)
    first = trainer.job.next_event(lambda each: each["at"] > began)
    last = trainer.job.next_event(lambda each: each["at"] > first["at"] + TURN_SECONDS)
    trainer.job.send_to_all(signal.SIGSTOP)
    return float((last["at"] - first["at"]) / (last["step"] - first["step"]))


def keep_to_one_core(job: RunningJob) -> None:
    core = max(os.sched_getaffinity(0))
    for process in job.processes():
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, [core])


def time_watched_steps(bench: Bench, model: str, turns: int) -> report.Check:
    with contextlib.ExitStack() as jobs:
        trainers = []
        for is_supervised in (True, False):
            case = Case(model, "python", 1, is_supervised)
            trainers.append(trainer := jobs.enter_context(bench.start(case, saves=False)))
            if is_supervised and not trainer.pause_until_standbys_are_ready():
                raise RuntimeError("no standby got ready")
            trainer.take_steps()
            trainer.job.send_to_all(signal.SIGSTOP)
            # The supervisor gets no core of its own, so all that it uses is taken from the steps.
            keep_to_one_core(trainer.job)
        seconds: dict[Trainer, list[float]] = {trainer: [] for trainer in trainers}
        for trainer in report.interleaved(trainers, turns):
            seconds[trainer].append(take_turn(trainer))
    watched, bare = seconds.values()
    ratios = [mine / other for mine, other in zip(watched, bare, strict=True)]
    what = f"{MODELS[model]}: a step under watch, with a standby waiting"
    middle = statistics.median(ratios)
    least, usual, most = (report.in_words(each, 1) for each in (min(ratios), middle, max(ratios)))
    return report.at_most(what, watched, "bare", bare, 1.01)._replace(
        ratio=f"{usual} (from {least} to {most})", holds=middle <= 1.01
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    launchers = ["python", "torchrun"]
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--jobs", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--caches", type=Path, help="keeps PyTorch's local caches for another run")
    kill = parser.add_argument_group("kill, for each job")
    kill.add_argument("--ranks", nargs="+", type=report.count, default=[1, 2])
    kill.add_argument("--launchers", nargs="+", choices=launchers, default=launchers)
    kill.add_argument("--kills", type=report.count, default=3, help="of each case")
    kill.add_argument("--no-ft-launcher", action="store_true")
    others = parser.add_argument_group("hang and watch, for the first job")
    others.add_argument("--hangs", nargs="+", choices=HANGS, default=HANGS, help="a minute each")
    others.add_argument("--turns", type=report.count, default=12, help="of the watched job")
    arguments = parser.parse_args()
    if "kill" in arguments.rows and not (arguments.no_ft_launcher or FT_LAUNCHER.exists()):
        parser.error("ft_launcher is missing; run scripts/setup --bench, or pass --no-ft-launcher")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=Path.cwd()) as scratch,
        tempfile.TemporaryDirectory() as caches,
        private_home() as home,
    ):
        home.stoker("up")
        bench = Bench(Path(scratch), Path(arguments.caches or caches).resolve(), home.environment)
        tables, checks = [], list[report.Check]()
        if "kill" in arguments.rows:
            tables.append(compare_kills(bench, arguments))
        if "hang" in arguments.rows:
            checks += time_hangs(bench, arguments.jobs[0], arguments.hangs)
        if "watch" in arguments.rows:
            checks.append(time_watched_steps(bench, arguments.jobs[0], arguments.turns))
        print("\n\n".join([*tables, report.summary(checks)] if checks else tables))


if __name__ == "__main__":
    main()
