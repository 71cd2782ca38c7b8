"""The job that the GPU suite kills. It saves one step, trains on, and then waits to be killed.

Run again, it resumes from that step and repeats the rest. It prints each step as JSON.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from on_gpu.workload import Job

SAVED_STEP, LAST_STEP = 1, 4


class Stock:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._file = job, folder / "latest.pt"

    def restore(self) -> str | None:
        """Returns where the saved step came from, or None if there is none."""
        if not self._file.exists():
            return None
        saved = torch.load(self._file, map_location=self._job.device, mmap=True)
        for name, part in self._job.state.items():
            part.load_state_dict(saved[name])
        return "storage"

    def save(self) -> None:
        torch.save(self._job.state_dict(), self._file)


class Stoker:
    def __init__(self, job: Job, folder: Path) -> None:
        import stoker

        self._state = job.state | {"rng": stoker.RngState()}
        self._checkpoints = stoker.Checkpointer(folder / "checkpoints")

    def restore(self) -> str | None:
        is_new = self._checkpoints.restore(self._state) is None
        return None if is_new else self._checkpoints.restored_from

    def save(self) -> None:
        self._checkpoints.save(SAVED_STEP, self._state).wait()


def emit(event: str, **facts: Any) -> None:
    print(json.dumps({"event": event, "pid": os.getpid(), **facts}), flush=True)


def take_step(job: Job, step: int) -> None:
    start = time.monotonic()
    job.step()
    end = time.monotonic()
    compiled = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
    times = {"at": end, "seconds": end - start}
    emit("step", step=step, **times, graphs_compiled=compiled, fingerprint=job.fingerprint())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saver", choices=["none", "stock", "stoker"], help="none: take one step")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", required=True)
    parser.add_argument("--gigabytes", type=float, required=True)
    arguments = parser.parse_args()

    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    job = Job(arguments.device, arguments.gigabytes)
    job.compile()
    if arguments.saver == "none":
        job.synchronize()
        take_step(job, 0)
        return
    saver = (Stoker if arguments.saver == "stoker" else Stock)(job, arguments.folder)
    source = saver.restore()
    for step in range(SAVED_STEP + 1 if source else 0, LAST_STEP + 1):
        take_step(job, step)
        if step == SAVED_STEP:
            saver.save()
    emit("end", restored_from=source, state_bytes=job.state_bytes())
    while True:  # A sleep is a sign of life, so `stoker run` does not take this for a hang.
        time.sleep(1)


if __name__ == "__main__":
    main()
