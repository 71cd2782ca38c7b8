"""Fine-tunes distilgpt2 under torch.compile, resuming if it can. Prints timed events as JSON."""

import argparse
import hashlib
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from compile_step import build


def emit(event: str, **details: object) -> None:
    os.write(1, json.dumps({"event": event, "at": time.monotonic(), **details}).encode() + b"\n")


class NoCheckpoints:
    def restore(self) -> int | None:
        return None

    def save(self, step: int) -> None:
        pass

    def close(self) -> None:
        pass


class StokerCheckpoints:
    def __init__(self, folder: Path, model: torch.nn.Module, optimizer: Any) -> None:
        import stoker

        self._checkpoints = stoker.Checkpointer(folder, keep=2)
        self._state = {"model": model, "optim": optimizer}

    def restore(self) -> int | None:
        return self._checkpoints.restore(self._state)

    def save(self, step: int) -> None:
        self._checkpoints.save(step, self._state)
        emit("safe", step=step)

    def close(self) -> None:
        self._checkpoints.close()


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

    def restore(self) -> int | None:
        if not (steps := self._complete_steps()):
            return None
        for parameter in self._model.parameters():
            moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
        self._dcp.load(self._state(), checkpoint_id=self._folder / str(steps[-1]))
        return steps[-1]

    def save(self, step: int) -> None:
        self.close()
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

    def close(self) -> None:
        if self._pending:
            self._pending.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saver", choices=["none", "stoker", "thread", "process"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("interval", type=int)
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    model, batch = build("distilgpt2", edited=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    compiled = torch.compile(model.train())
    checkpoints: NoCheckpoints | StokerCheckpoints | DcpCheckpoints = NoCheckpoints()
    if arguments.saver == "stoker":
        checkpoints = StokerCheckpoints(arguments.folder, model, optimizer)
    elif arguments.saver != "none":
        checkpoints = DcpCheckpoints(arguments.folder, model, optimizer, arguments.saver)
    emit("started")
    last = checkpoints.restore() or 0
    emit("restored")

    for step in range(last + 1, arguments.steps + 1):
        torch.manual_seed(step)
        batch["input_ids"].random_(model.config.vocab_size)
        compiled(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        emit("step", step=step)
        if step % arguments.interval == 0 and step < arguments.steps:
            checkpoints.save(step)
            emit("unblocked", step=step)
    checkpoints.close()
    emit("finished")

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy())
    misses = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
    emit("result", digest=digest.hexdigest(), graphs_compiled=misses)


if __name__ == "__main__":
    main()
