"""A job that runs each line of its input as Python, and answers with the value or the error."""

import json
import sys

import torch

import stoker


def state_of(step):
    return {"w": torch.arange(4096.0) + 10_000 * step}


def restore(checkpoints):
    step = checkpoints.restore(state := state_of(-1))
    assert torch.equal(state["w"], state_of(-1 if step is None else step)["w"])
    return step


print(json.dumps("started"), flush=True)
for line in sys.stdin:
    try:
        answer = eval(line)
    except stoker.Error as error:
        answer = f"{type(error).__name__}: {error}"
    print(json.dumps(answer, default=lambda _: None), flush=True)
