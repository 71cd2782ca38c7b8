"""A DDP trainer that, unless it resumed, stops after a step that is in memory only."""

import json
import os
import signal
import sys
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


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with stoker.Checkpointer(folder / "checkpoints", storage_every=100) as checkpoints:
        # This seed is wrong on purpose, so that only a restore can give the right result.
        last = checkpoints.restore(state := ddp_run(100))
        if last is None:
            state = ddp_run(0)
        for step in range(0 if last is None else last + 1, STEPS):
            train(state, 1)
            checkpoints.save(step, state)
            if last is None and step == PAUSED_STEP:
                publish(folder / f"paused-{rank}", os.getpid())
                signal.pause()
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
    main(Path(sys.argv[1]))
