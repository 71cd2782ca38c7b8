"""Runs finetune.py through a kill and a hang, and compares it with a run left alone."""

import argparse
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).resolve().parent
STOKER = Path(sys.executable).with_name("stoker")
STEPS = 16
#: The trainer gets each signal the first time that it finishes that step.
FAULTS = {5: signal.SIGKILL, 11: signal.SIGSTOP}
HANG_SECONDS = 6


@dataclass
class Run:
    steps: list[dict[str, Any]]
    attempts: list[dict[str, Any]]  # As `stoker run --json` reports them.
    seconds_to_first_step: float
    compiler_runs: int

    def first_steps(self) -> list[dict[str, Any]]:
        """The first step of each attempt."""
        by_process = itertools.groupby(self.steps, lambda step: step["pid"])
        return [next(steps) for _, steps in by_process]


class Demo:
    """Keeps everything in one scratch folder, so that it starts cold and leaves nothing behind."""

    def __init__(self, scratch: Path, model: str, text: Path) -> None:
        self.scratch = scratch
        self.options = [f"--model={model}", f"--text={text}", f"--steps={STEPS}"]
        self.local_caches = scratch / "local-caches"
        self.environment = {
            **os.environ,
            "STOKER_HOME": str(scratch / "stoker"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.local_caches / "inductor"),
            "TRITON_CACHE_DIR": str(self.local_caches / "triton"),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "STOKER_AUTOSTART": "0",
        }

    def stoker(self, *arguments: str) -> str:
        return subprocess.check_output([STOKER, *arguments], env=self.environment, text=True)

    def pool_builds(self) -> int:
        url = json.loads(self.stoker("status", "--json"))["daemons"]["compile"]["metrics_url"]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            lines = page.read().decode().splitlines()
        prefix = "stoker_compile_builds_total"
        return round(sum(float(line.split()[-1]) for line in lines if line.startswith(prefix)))

    def train(self, name: str, faults: dict[int, signal.Signals]) -> Run:
        log = self.scratch / f"{name}.jsonl"
        command = [STOKER, "run", "--json", f"--name={name}"]
        if faults:
            command += ["--restarts=5", f"--hang-timeout={HANG_SECONDS}"]
        command += ["--", sys.executable, EXAMPLES / "finetune.py", *self.options]
        command += [f"--run-dir={self.scratch / name}", f"--log={log}"]
        faults_left = dict(faults)
        builds_before, launched = self.pool_builds(), time.time()
        with (
            subprocess.Popen(
                [str(part) for part in command],
                env=self.environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            ) as job,
            ExitStack() as cleanup,
        ):
            cleanup.callback(job.kill)
            assert job.stdout is not None
            for line in job.stdout:
                if line.startswith('{"goodput"'):
                    closing = json.loads(line)
                    continue
                print(f"    {line}", end="", flush=True)
                if line.startswith("step ") and (step := int(line.split()[1])) in faults_left:
                    announce(f"Sending the trainer {faults_left[step].name}")
                    os.kill(read_steps(log)[-1]["pid"], faults_left.pop(step))
            job.wait()
        if job.returncode != 0:
            raise SystemExit(f"The trainer ended with status {job.returncode}.")
        steps, kernels = read_steps(log), closing["kernels"]
        outside_pool = kernels["built_locally"] + kernels["not_cacheable"]
        compiler_runs = self.pool_builds() - builds_before + outside_pool
        return Run(steps, closing["attempts"], steps[0]["finished_at"] - launched, compiler_runs)


def read_steps(log: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def announce(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def fetch(model: str) -> None:
    """Downloads the model first, so that no download is timed."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(model)
    AutoModelForCausalLM.from_pretrained(model)


def print_table(title: str, rows: list[tuple[str, ...]]) -> None:
    announce(title)
    for label, *cells in rows:
        print(f"    {label:<28}" + "".join(f"{cell:>12}" for cell in cells))


def report_failures(run: Run) -> None:
    parts = ["noticing it", "starting again", "restoring", "compiling", "repeating steps"]
    costs = ["seconds lost", *(f"  in {part}" for part in parts)]
    columns = [("cause", *costs, "restarted from a standby", "state came from")]
    for failed, later, first in zip(
        run.attempts, run.attempts[1:], run.first_steps()[1:], strict=False
    ):
        seconds = [failed["seconds_lost"], failed["seconds"]["detecting"]]
        seconds += [later["seconds"][part] for part in ("starting", "restoring", "compiling")]
        seconds.append(failed["seconds"]["repeating"])
        source = "yes" if later["standby"] else "no", str(first["restored_from"])
        columns.append((failed["cause"], *(f"{each:.1f}" for each in seconds), *source))
    print_table("What each failure cost", list(zip(*columns, strict=True)))


def report_starts(cold: Run, new_node: Run) -> None:
    runs = (cold, new_node)
    rows = [
        ("", "cold", "new node"),
        ("launch to first step", *(f"{run.seconds_to_first_step:.1f} s" for run in runs)),
        ("  of which the step itself", *(f"{run.steps[0]['step_seconds']:.1f} s" for run in runs)),
        ("compiler runs", *(str(run.compiler_runs) for run in runs)),
    ]
    print_table("What the cache saved", rows)


def report_losses(interrupted: Run, reference: Run) -> bool:
    """Returns whether every loss equals the uninterrupted run's."""
    expected = {each["step"]: each["loss"] for each in reference.steps}
    found = {(each["step"], each["loss"]) for each in interrupted.steps}
    different = sorted({step for step, _ in found ^ set(expected.items())})
    if different:
        print(f"\n    The losses of steps {different} differ from the uninterrupted run's.")
    else:
        print(f"\n    All {len(expected)} losses equal the uninterrupted run's, bit for bit.")
    return not different


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on (default: the docs)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    arguments = parser.parse_args()
    pages = [EXAMPLES.parent / "README.md", *sorted(EXAMPLES.parent.glob("docs/*.md"))]
    try:
        text = "\n".join(
            p.read_text("utf-8-sig") for p in ([arguments.text] if arguments.text else pages)
        )
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")

    announce(f"Fetching {arguments.model}")
    fetch(arguments.model)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="stoker-demo-") as folder:
        scratch = Path(folder)
        (scratch / "text").write_text(text, "utf-8")
        demo = Demo(scratch, arguments.model, scratch / "text")
        try:
            announce("Starting the four daemons")
            print(demo.stoker("up"), end="")
            announce("Training from cold caches, which compiles first")
            interrupted = demo.train("interrupted", FAULTS)
            announce("Training once more, uninterrupted, with PyTorch's local caches wiped")
            shutil.rmtree(demo.local_caches)
            reference = demo.train("uninterrupted", {})
        finally:
            demo.stoker("down")
    report_failures(interrupted)
    report_starts(interrupted, reference)
    return 0 if report_losses(interrupted, reference) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
