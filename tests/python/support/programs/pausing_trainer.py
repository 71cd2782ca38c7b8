"""A DDP trainer that, unless it resumed, waits for a signal at a step that is not in storage.

With `save` it has staged that step by then. With `steps` it has not, and the signal must save it.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

import stoker
from support.checkpoint.training import train
from support.programs.torchrun_trainer import ddp_run
from support.recipe_run import PAUSED_STEP, STEPS


def publish(file, value):
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.rename(file)


def pause(folder):
    publish(folder / f"paused-{dist.get_rank()}", os.getpid())
    signal.pause()


def train_with_save(folder, checkpoints, state):
    last = checkpoints.restore(state)
    for step in range(0 if last is None else last + 1, STEPS):
        train(state, 1)
        checkpoints.save(step, state)
        if last is None and step == PAUSED_STEP:
            pause(folder)
    return last


def train_with_steps(folder, checkpoints, state):
    taken = []
    for step in checkpoints.steps(state, STEPS, every=100):
        train(state, 1)
        taken.append(step)
        if checkpoints.restored_from is None and step == PAUSED_STEP:
            pause(folder)
            time.sleep(3)  # The rest of a slow step, which nothing may cut short.
    return taken[0] - 1


def main(folder, loop):
    # A later run's seed is wrong on purpose, so that only a restore can give the right result.
    seed = 100 if (folder / "paused-0").exists() else 0
    dist.init_process_group("gloo")
    rank, state = dist.get_rank(), ddp_run(seed)
    with stoker.Checkpointer(folder / "checkpoints", storage_every=100) as checkpoints:
        last = {"save": train_with_save, "steps": train_with_steps}[loop](
            folder, checkpoints, state
        )
    report = {
        "step": last,
        "source": checkpoints.restored_from,
        "losses": state["losses"],
        "uninterrupted": train(ddp_run(0), STEPS),
    }
    publish(folder / f"report-{rank}", report)
    dist.destroy_process_group()
    os._exit(0)  # A gloo worker aborts if it asks for the GIL while Python finalizes.


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
