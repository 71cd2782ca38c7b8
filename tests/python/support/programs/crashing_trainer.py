"""On its first run, kills its stager and itself after a step that is in memory only."""

import json
import os
import signal
import sys

import torch

import stoker

CRASH_AT, STEPS = 2, 5


def start(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(16, 16)
    return {
        "model": model,
        "optim": torch.optim.AdamW(model.parameters()),
        "rng": stoker.RngState(),
    }


def train_one_step(state):
    state["optim"].zero_grad()
    state["model"](torch.randn(4, 16)).square().mean().backward()
    state["optim"].step()


def main(stager):
    with stoker.Checkpointer("run", storage_every=100) as checkpoints:
        # This seed is wrong on purpose, so that only a restore can give the right result.
        last = checkpoints.restore(state := start(100))
        if last is None:
            state = start(0)
        for step in range(0 if last is None else last + 1, STEPS):
            train_one_step(state)
            checkpoints.save(step, state)
            if last is None and step == CRASH_AT:
                os.kill(stager, signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
    uninterrupted = start(0)
    for _ in range(STEPS):
        train_one_step(uninterrupted)
    same = torch.equal(state["model"].weight, uninterrupted["model"].weight)
    print(json.dumps({"step": last, "source": checkpoints.restored_from, "same": same}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
