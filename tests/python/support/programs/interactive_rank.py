"""One rank of two, which answers each line of its input: restore, save STEP, wait or close."""

import sys
import warnings

import torch
import torch.distributed as dist

import stoker


def main(meeting, rank, url):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    checkpoints = stoker.Checkpointer(url)
    handle = None
    for line in sys.stdin:
        answer = "done"
        match line.split():
            case ["restore"]:
                state = {"x": torch.zeros(1000, dtype=torch.int64)}
                answer = f"{checkpoints.restore(state)} {state['x'].unique().tolist()}"
            case ["save", step]:
                state = {"x": torch.full([1000], 10 * int(step) + rank)}
                handle = checkpoints.save(int(step), state)
            case ["wait"]:
                handle.wait(60)
        print(answer, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
