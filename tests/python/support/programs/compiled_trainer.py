"""A compiled DDP trainer that, unless it resumed, stops after a step that is in memory only."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stoker

LOST_AT, STEPS = 4, 8


class Network(nn.Sequential):
    def forward(self, x):  # Inside DDP, torch's own `forward` would be left uncompiled.
        return super().forward(x)


def start(state, seed):
    torch.manual_seed(seed)
    for parameter in state["model"].parameters():
        nn.init.normal_(parameter, std=0.1)
    state["optim"] = torch.optim.AdamW(state["model"].parameters(), lr=0.01)
    state["losses"] = []
    torch.manual_seed(seed + 1 + dist.get_rank())


def train_one_step(state, compiled):
    batch = torch.randn(16, 32)
    loss = (compiled(batch) - batch).square().mean()
    state["optim"].zero_grad()
    loss.backward()
    state["optim"].step()
    state["losses"].append(loss.item())


def outcome(state):
    weights = nn.utils.parameters_to_vector(state["model"].parameters()).detach().numpy()
    return {"losses": state["losses"], "weights": hashlib.sha256(weights).hexdigest()}


def main(shared):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DistributedDataParallel(Network(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)))
    compiled = torch.compile(model)
    state = {"model": model, "rng": stoker.RngState()}
    with stoker.Checkpointer(shared / "run", storage_every=100) as checkpoints:
        # This seed is wrong on purpose, so that only a restore can give the right result.
        start(state, seed=100)
        last = checkpoints.restore(state)
        if last is None:
            start(state, seed=0)
            for _ in range(STEPS):
                train_one_step(state, compiled)
            (shared / f"uninterrupted-{rank}").write_text(json.dumps(outcome(state)))
            start(state, seed=0)
        for step in range(1 if last is None else last + 1, STEPS + 1):
            train_one_step(state, compiled)
            checkpoints.save(step, state)
            if last is None and step == LOST_AT:
                (shared / f"paused-{rank}").touch()
                signal.pause()
    report = {"step": last, "source": checkpoints.restored_from, "outcome": outcome(state)}
    (shared / f"resumed-{rank}").write_text(json.dumps(report))
    dist.destroy_process_group()
    os._exit(0)  # A gloo worker aborts if it asks for the GIL while Python finalizes.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
