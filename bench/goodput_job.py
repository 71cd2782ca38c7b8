"""Fine-tunes distilgpt2 under torch.compile, resuming if it can. Prints timed events as JSON."""

import argparse
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from compile_step import build


def emit(event: str, **details: object) -> None:
    line = json.dumps({"event": event, "at": time.monotonic(), "pid": os.getpid(), **details})
    os.write(1, line.encode() + b"\n")


def steps_under_stoker(folder: Path, state: dict[str, Any], stop: int) -> Iterator[int]:
    import stoker

    checkpoints = stoker.Checkpointer(folder, keep=2)
    emit("started")
    return checkpoints.steps(state, stop)


class DcpCheckpoints:
    """Stock DCP at its best.

    It reuses its staging memory and plans, stores tied weights once, and restores in place.
    """

    def __init__(self, folder: Path, model: torch.nn.Module, optimizer: Any, mode: str) -> None:
        import torch.distributed.checkpoint as dcp
        from torch._C._distributed_c10d import HashStore

        self._dcp: Any = dcp
        self._folder, self._model, self._optimizer = folder, model, optimizer
        self._mode = dcp.state_dict_saver.AsyncCheckpointerType(mode)
        self._pending: Any = None
        self._stager = dcp.staging.DefaultStager(
            dcp.staging.StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=mode == "process",
                use_async_staging=False,
                use_non_blocking_copy=False,
            )
        )
        if mode == "process":
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
            torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)

    def _state(self) -> dict[str, Any]:
        parameters = self._model.named_parameters()
        return {name: {"value": p.detach(), **self._optimizer.state[p]} for name, p in parameters}

    def _complete_steps(self) -> list[int]:
        return sorted(int(found.parent.name) for found in self._folder.glob("*/.metadata"))

    def steps(self, stop: int, interval: int) -> Iterator[int]:
        """Restores at once. Checkpoints are named for the number of steps that they have had."""
        emit("started")
        return self._saving_between(range(self._restore(), stop), interval)

    def _saving_between(self, steps: range, interval: int) -> Iterator[int]:
        for index in steps:
            yield index
            if (done := index + 1) % interval == 0 and done < steps.stop:
                self._save(done)
                emit("unblocked", step=done)
        self._wait()

    def _restore(self) -> int:
        if not (steps := self._complete_steps()):
            return 0
        for parameter in self._model.parameters():
            moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
        self._dcp.load(self._state(), checkpoint_id=self._folder / str(steps[-1]))
        return steps[-1]

    def _save(self, step: int) -> None:
        self._wait()
        self._pending = self._dcp.async_save(
            self._state(),
            checkpoint_id=self._folder / str(step),
            planner=self._dcp.DefaultSavePlanner(enable_plan_caching=True),
            async_stager=self._stager,
            async_checkpointer_type=self._mode,
        )
        self._pending.add_done_callback(lambda _: self._on_committed(step))

    def _on_committed(self, step: int) -> None:
        emit("safe", step=step)
        for old in self._complete_steps()[:-2]:
            shutil.rmtree(self._folder / str(old))

    def _wait(self) -> None:
        if self._pending:
            self._pending.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saver", choices=["none", "stoker", "thread", "process"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("interval", type=int, help="steps between stock's saves")
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    model, batch = build("distilgpt2", edited=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    compiled = torch.compile(model.train())
    steps: Iterable[int] = range(arguments.steps)
    if arguments.saver == "stoker":
        state = {"model": model, "optim": optimizer}
        steps = steps_under_stoker(arguments.folder, state, arguments.steps)
    elif arguments.saver == "none":
        emit("started")
    else:
        checkpoints = DcpCheckpoints(arguments.folder, model, optimizer, arguments.saver)
        steps = checkpoints.steps(arguments.steps, arguments.interval)
    emit("restored")

    for index in steps:
        torch.manual_seed(index)
        batch["input_ids"].random_(model.config.vocab_size)
        compiled(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        emit("step", step=index + 1)

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy())
    misses = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
    emit("result", digest=digest.hexdigest(), graphs_compiled=misses)


if __name__ == "__main__":
    main()
