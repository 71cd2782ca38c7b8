"""Runs finetune.py, kills it, restarts it as on a new node, and compares with a run left alone."""

import argparse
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
STEPS = 24
KILL_AFTER = 14


@dataclass
class Run:
    steps: list[dict[str, Any]]
    seconds_to_first_step: float
    compiler_runs: int

    def losses(self) -> dict[int, float]:
        return {report["step"]: report["loss"] for report in self.steps}


class Demo:
    """Keeps everything in one scratch folder, so that it starts cold and leaves nothing behind."""

    def __init__(self, scratch: Path, model: str, text: Path) -> None:
        self.scratch = scratch
        self.options = [f"--model={model}", f"--text={text}", f"--steps={STEPS}", "--save-every=4"]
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

    def train(self, run_dir: str, kill_after: int | None = None) -> Run:
        log = self.scratch / "steps.jsonl"
        log.write_text("")
        command = [STOKER, "run", "--json", "--", sys.executable, EXAMPLES / "finetune.py"]
        command += [*self.options, f"--run-dir={self.scratch / run_dir}", f"--log={log}"]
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
            kernels = {}
            for line in job.stdout:
                if line.startswith('{"goodput"'):
                    kernels = json.loads(line)["kernels"]
                    continue
                print(f"    {line}", end="", flush=True)
                if line.split()[:2] == ["step", str(kill_after)]:
                    os.kill(read_steps(log)[0]["pid"], signal.SIGKILL)
            job.wait()
        if job.returncode != (0 if kill_after is None else 128 + signal.SIGKILL):
            raise SystemExit(f"The trainer ended with status {job.returncode}.")
        steps = read_steps(log)
        outside_pool = kernels["built_locally"] + kernels["not_cacheable"]
        compiler_runs = self.pool_builds() - builds_before + outside_pool
        return Run(steps, steps[0]["finished_at"] - launched, compiler_runs)


def read_steps(log: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def announce(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def fetch(model: str) -> None:
    """Downloads the model first, so that no download is timed."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(model)
    AutoModelForCausalLM.from_pretrained(model)


def report(cold: Run, restarted: Run, reference: Run) -> bool:
    """Prints the table, and returns whether every loss equals the uninterrupted run's."""
    runs = (cold, restarted)
    rows = [
        ("", "cold", "restarted"),
        ("launch to first step", *(f"{run.seconds_to_first_step:.1f} s" for run in runs)),
        ("  of which the step itself", *(f"{run.steps[0]['step_seconds']:.1f} s" for run in runs)),
        ("compiler runs", *(str(run.compiler_runs) for run in runs)),
        ("steps lost", "", str(cold.steps[-1]["step"] - restarted.steps[0]["step"] + 1)),
        ("state came from", "", str(restarted.steps[0]["restored_from"])),
    ]
    announce("Measured")
    for row in rows:
        print("    {:<28}{:>10}{:>12}".format(*row))
    expected = reference.losses()
    different = sorted(
        {n for run in runs for n, loss in run.losses().items() if loss != expected[n]}
    )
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
            announce(
                f"Training from cold caches, which compiles first; SIGKILL after step {KILL_AFTER}"
            )
            cold = demo.train("killed", kill_after=KILL_AFTER)
            announce("Restarting with PyTorch's local caches wiped")
            shutil.rmtree(demo.local_caches)
            restarted = demo.train("killed")
            announce("Training once more, uninterrupted, to compare")
            reference = demo.train("uninterrupted")
        finally:
            demo.stoker("down")
    return 0 if report(cold, restarted, reference) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
