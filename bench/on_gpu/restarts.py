"""The job from a start to its first step, and from a kill to the next."""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import report
from private_home import STOKER
from running_job import Event, RunningJob, running

from .setting import Setting, verify

JOB = Path(__file__).parents[1] / "gpu_job.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# The launcher and its rank have a standby each.
STANDBYS = 2
# The first step's compiling does not depend on the number of layers, so it is timed on few.
COMPILED_GIGABYTES = 2


class Attempt(NamedTuple):
    steps: list[Event]
    end: Event

    @classmethod
    def of(cls, job: RunningJob) -> "Attempt":
        steps: list[Event] = []
        while (event := job.next_event())["event"] == "step":
            if steps and event["pid"] != steps[0]["pid"]:
                raise RuntimeError("the job failed by itself, and was restarted")
            steps.append(event)
        return cls(steps, event)


class Recovery(NamedTuple):
    killed: Attempt
    resumed: Attempt
    seconds: float
    had_standby: bool


def _on_node(node: Path) -> dict[str, str]:
    """The environment of a node whose local caches are all in that folder."""
    node.mkdir(exist_ok=True)
    return os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": str(node / "inductor"),
        "TRITON_CACHE_DIR": str(node / "triton"),
        "TMPDIR": str(node),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # Deterministic products need it.
    }


def _recover(setting: Setting, saver: str) -> Recovery:
    is_supervised = saver == "stoker"
    launcher: list[object] = [*TORCHRUN, "--max-restarts=1", "--monitor-interval=0.1"]
    if is_supervised:
        launcher = [STOKER, "run", "--restarts=1", "--", *TORCHRUN]
    folder = Path(tempfile.mkdtemp())
    command = [*launcher, JOB, saver, folder, *setting.job_options()]
    with running(command, _on_node(folder / "node")) as job:
        killed = Attempt.of(job)
        standbys = (
            job.await_standbys(STANDBYS, setting.seconds_left / 2) if is_supervised else set()
        )
        killed_at = time.monotonic()
        os.kill(killed.end["pid"], signal.SIGKILL)
        resumed = Attempt.of(job)
    seconds = resumed.steps[0]["at"] - killed_at
    return Recovery(killed, resumed, seconds, resumed.end["pid"] in standbys)


def resume(setting: Setting) -> None:
    """The killed attempt trained on past its save, and so is the unbroken run to compare with."""
    killed, resumed, seconds, had_standby = _recover(setting, "stoker")
    unbroken, repeated = ({s["step"]: s["fingerprint"] for s in a.steps} for a in (killed, resumed))
    size = f"{killed.end['state_bytes'] / 1e9:.3g} GB on {setting.device}"
    verify(
        f"After SIGKILL, {len(repeated)} steps of {size} equal the unbroken run's, bit for bit",
        repeated.items() < unbroken.items() and len(set(unbroken.values())) == len(unbroken),
    )
    verify("It resumed from the stager's memory", resumed.end["restored_from"] == "memory")
    verify("It compiled no graph again", resumed.steps[-1]["graphs_compiled"] == 0)
    verify("It started on a standby", had_standby)
    setting.report(report.Check("From SIGKILL to the next step", report.duration(seconds), "", ""))
    (setting.notes / "recovery.json").write_text(json.dumps(seconds))


def restart(setting: Setting) -> None:
    if not (note := setting.notes / "recovery.json").exists():
        resume(setting)
    stock = _recover(setting, "stock")
    if not stock.resumed.end["restored_from"] or stock.resumed.steps[0]["graphs_compiled"]:
        raise RuntimeError(f"torchrun's job did not resume with warm caches: {stock}")
    what, ours = "From SIGKILL to the next step", json.loads(note.read_text())
    setting.report(report.faster(what, [ours], "torchrun's restart", [stock.seconds], 3))


def compiling(setting: Setting) -> None:
    folder = Path(tempfile.mkdtemp())

    def first_step(node: str, *launcher: object) -> Event:
        size = f"--gigabytes={min(setting.gigabytes, COMPILED_GIGABYTES)}"
        job = [sys.executable, JOB, "none", folder, f"--device={setting.device}", size]
        with running([*launcher, *job], _on_node(folder / node)) as started:
            step = started.next_event()
            started.await_end()  # PyTorch writes some of its caches as it exits.
        return step

    def compare(what: str, ours: Event, peer: str, theirs: Event, limit: float) -> None:
        setting.report(report.at_most(what, [ours["seconds"]], peer, [theirs["seconds"]], limit))

    under_stoker = STOKER, "run", "--"
    cold = first_step("first", *under_stoker)
    compare("First compiled step, cold", cold, "stock, cold", first_step("stock"), 1)
    new = first_step("second", *under_stoker)
    compare("First compiled step on a new node", new, "stock, warm", first_step("stock"), 1.25)
    verify("The new node compiled no graph", new["graphs_compiled"] == 0 < cold["graphs_compiled"])
    verify(
        "Its step equals the first node's, bit for bit", new["fingerprint"] == cold["fingerprint"]
    )
