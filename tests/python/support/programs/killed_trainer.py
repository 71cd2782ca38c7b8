"""Trains with a kernel on the agent, and kills itself half way unless it resumed."""

import json
import os
import signal
import sys

import torch
from torch import nn

import stoker

KILLED_AT, STEPS = 4, 8
SQUARE = 'extern "C" void square(float* x, long n) { while (n--) x[n] *= x[n]; }'

device = stoker.device("cpu")
square = device.kernel(SQUARE, "square")
activate = torch.compile(torch.tanh, disable="--compile" not in sys.argv)


def fresh_state(seed):
    torch.manual_seed(seed)
    model = nn.Linear(8, 8)
    return {
        "model": model,
        "optim": torch.optim.AdamW(model.parameters()),
        "rng": stoker.RngState(),
    }


def train_one_step(state):
    noise = torch.randn(4, 8)
    batch = device.tensor(noise)
    square(batch, noise.numel())
    device.synchronize()
    batch = torch.from_dlpack(batch)
    assert torch.equal(batch, noise * noise)
    loss = (state["model"](activate(batch)) - batch).square().mean()
    state["optim"].zero_grad()
    loss.backward()
    state["optim"].step()
    return loss.item()


state = fresh_state(seed=0)
report = {
    "package": stoker.__file__,
    "uninterrupted": [train_one_step(state) for _ in range(STEPS)],
}

with stoker.Checkpointer("run", storage_every=100) as checkpoints:
    # This seed is wrong on purpose, so that only a restore can give the right losses.
    state = fresh_state(seed=1)
    last = checkpoints.restore(state)
    if last is None:
        state = fresh_state(seed=0)
    report |= {"restored_from": checkpoints.restored_from, "losses": []}
    for step in range(1 if last is None else last + 1, STEPS + 1):
        report["losses"].append(train_one_step(state))
        checkpoints.save(step, state)
        if step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)
print(json.dumps(report))
