"""A DDP trainer whose first attempt is killed, for torchrun to restart."""

import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import stoker
from support.checkpoint.jobs import die
from support.checkpoint.training import new_run, train


def ddp_run(seed):
    state = new_run(seed + dist.get_rank())
    return state | {"model": DistributedDataParallel(state["model"])}


def main(directory):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    dist.init_process_group(
        "gloo",
        init_method=f"file://{directory}/rendezvous-{attempt}",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    state = ddp_run(10 * int(attempt))
    with stoker.Checkpointer(directory / "run", keep=2) as checkpoints:
        last = checkpoints.restore(state)
        for step in range(0 if last is None else last + 1, 6):
            train(state, 1)
            checkpoints.save(step, state)
            if attempt == "0" and step == 2:
                dist.barrier()
                die()
    verdict = "same" if state["losses"] == train(ddp_run(0), 6) else "other"
    report = f"resumed {last} from {checkpoints.restored_from}: {verdict} losses"
    (directory / f"report-{dist.get_rank()}").write_text(report)
    dist.destroy_process_group()
    os._exit(0)  # A gloo worker aborts if it asks for the GIL while Python finalizes.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
