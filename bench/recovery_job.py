"""Trains a small model under torch.compile for ever, resuming if it can. Prints each step as JSON.

It waits between steps while its folder holds a file `pause`. Its last rank deadlocks on finding a
file `deadlock` there.
"""

import argparse
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

STOCK_INTERVAL = 20

#: A job's state, and a function that takes one step.
Training = tuple[dict[str, Any], Callable[[], None]]


def prepared(model: nn.Module) -> Any:
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def llama() -> Training:
    """A Llama of 4 layers and 5 million parameters from transformers, with AdamW."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 4096}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4, "use_cache": False}
    model = prepared(LlamaForCausalLM(LlamaConfig(**sizes)))
    optimizer = torch.optim.AdamW(model.parameters())
    compiled = torch.compile(model)

    def step() -> None:
        tokens = torch.randint(sizes["vocab_size"], (2, 64))
        compiled(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"model": model, "optim": optimizer}, step


def convnet() -> Training:
    """An image classifier in plain PyTorch, with SGD, a schedule and a loader's worker."""
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise([3, 32, 64, 128]):
        layers += [nn.Conv2d(narrow, wide, 3, 2, 1), nn.BatchNorm2d(wide), nn.ReLU()]
    model = prepared(nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 8 * 8, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
    compiled = torch.compile(model)
    data = torch.utils.data.TensorDataset(torch.randn(512, 3, 64, 64), torch.arange(512) % 10)
    loader = torch.utils.data.DataLoader(data, batch_size=32, shuffle=True, num_workers=1)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        images, labels = next(batches)
        nn.functional.cross_entropy(compiled(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    return {"model": model, "optim": optimizer, "schedule": schedule}, step


def stock_steps(state: dict[str, Any], file: Path, rank: int) -> Iterator[int]:
    first = 0
    if file.exists():
        saved = torch.load(file)
        for name, each in state.items():
            each.load_state_dict(saved[name])
        first = saved["step"] + 1
    for step in itertools.count(first):
        yield step
        if rank == 0 and step % STOCK_INTERVAL == 0:
            saved = {name: each.state_dict() for name, each in state.items()}
            torch.save(saved | {"step": step}, file.with_suffix(".draft"))
            file.with_suffix(".draft").rename(file)


def steps_of(saver: str, state: dict[str, Any], folder: Path, rank: int) -> Iterator[int]:
    if saver == "stoker":
        import stoker

        return stoker.Checkpointer(folder / "checkpoints", keep=2).steps(state, sys.maxsize)
    return stock_steps(state, folder / "latest.pt", rank) if saver == "stock" else itertools.count()


def train(rank: int, ranks: int, arguments: argparse.Namespace) -> None:
    if ranks > 1:
        dist.init_process_group("gloo", rank=rank, world_size=ranks)
    state, take_step = {"llama": llama, "convnet": convnet}[arguments.model]()
    pause, deadlock = arguments.folder / "pause", arguments.folder / "deadlock"
    for step in steps_of(arguments.saver, state, arguments.folder, rank):
        take_step()
        event = {"event": "step", "at": time.monotonic(), "step": step, "pid": os.getpid()}
        misses = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
        os.write(1, json.dumps(event | {"rank": rank, "graphs_compiled": misses}).encode() + b"\n")
        while pause.exists():
            time.sleep(0.05)
        if rank == ranks - 1 and deadlock.exists():
            deadlock.unlink()
            threading.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["llama", "convnet"])
    parser.add_argument("saver", choices=["none", "stock", "stoker"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--spawn", type=int, default=1, help="start this many ranks itself")
    arguments = parser.parse_args()
    if arguments.spawn > 1:
        spawn: Any = torch.multiprocessing.spawn  # type: ignore[attr-defined]
        spawn(train, (arguments.spawn, arguments), arguments.spawn)
    else:
        train(int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1")), arguments)


if __name__ == "__main__":
    main()
