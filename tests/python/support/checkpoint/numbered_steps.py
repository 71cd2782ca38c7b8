"""Runs whose every step holds its own number, so that a restore shows which one it took."""

import json
import sys
import textwrap

import torch

import stoker


def state_of(step):
    return {"w": torch.arange(4096.0) + 10_000 * step}


def save_steps(directory, steps, **options):
    with stoker.Checkpointer(directory, **options) as checkpoints:
        checkpoints.restore({})
        for step in steps:
            checkpoints.save(step, state_of(step))


def restored(directory, **options):
    """Restores, checks that the state is that of the step returned, and returns the step."""
    with stoker.Checkpointer(directory) as checkpoints:
        step = checkpoints.restore(state := state_of(-1), **options)
    assert torch.equal(state["w"], state_of(-1 if step is None else step)["w"])
    return step


def listed(stack, directory):
    """Returns each step's status as `stoker checkpoint ls` gives it, newest first."""
    steps = json.loads(stack.cli("checkpoint", "ls", directory, "--json").stdout)["steps"]
    return {step["step"]: step["status"] for step in steps}


def script(text):
    """The command that runs `text` with `os`, `sys`, `torch`, `stoker` and `state_of` at hand."""
    start = "import os, sys, torch, stoker\n"
    start += "state_of = lambda step: {'w': torch.arange(4096.0) + 10_000 * step}\n"
    return [sys.executable, "-c", start + textwrap.dedent(text)]
