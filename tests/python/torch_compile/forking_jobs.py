"""Runs jobs on one cache, each in a forked child with empty local caches, as on a new node.

Importing Inductor and compiling a first graph take seconds, and this process pays for them once.
It reads a request from each line of its input, and prints the outcome as a line of JSON.
"""

import json
import logging
import os
import sys
import tempfile
import traceback

import torch
import torch._functorch.config
import torch._inductor.config
import torch_switches
from differing_facts import FACTS
from torch._dynamo.utils import counters


def reference_job():
    """The job that each switch is flipped under."""
    x = torch.arange(4.0, requires_grad=True)
    y = torch.compile(lambda x: -x)(x)
    y.backward(torch.ones_like(y))
    return [str(y.dtype), y.tolist(), x.grad.tolist()]


class StopAtMiss(logging.Handler):
    """From its first miss of generated code, a job is its own cold compile, and need not go on."""

    def emit(self, record):
        if record.getMessage().startswith(("fx graph cache miss", "Bypassing FX Graph Cache")):
            answer(result="missed")


def answer(**outcome):
    outcome["autograd_hits"] = counters["aot_autograd"]["autograd_cache_hit"]
    outcome["code_hits"] = counters["inductor"]["fxgraph_cache_hit"]
    os.write(ANSWERS, f"{json.dumps(outcome)}\n".encode())
    os._exit(0)


def run(fact=None, second=False, switch=None, choice=0, cold=False):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    counters.clear()
    if cold:
        torch._inductor.config.fx_graph_cache = False
        torch._inductor.config.fx_graph_remote_cache = False
    if fact:
        return FACTS[fact](second)
    if switch:
        SWITCHES[switch][choice]()
        logger = logging.getLogger("torch._inductor.codecache")
        logger.setLevel(logging.INFO)
        logger.addHandler(StopAtMiss())
    return reference_job()


ANSWERS = os.dup(1)
os.dup2(2, 1)  # Some switches make PyTorch print.
torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.
torch.compile(lambda x: -x)(torch.ones(4))  # With no backward pass, whose threads would not either.
torch._dynamo.reset()
torch._inductor.decomposition.fast_random_decomps.cache_clear()  # A copy of the table.
SWITCHES = torch_switches.find()
os.write(ANSWERS, f"{json.dumps({name: len(each) for name, each in SWITCHES.items()})}\n".encode())

for line in sys.stdin:
    if (child := os.fork()) == 0:
        try:
            answer(result=run(**json.loads(line)))
        except BaseException as error:
            answer(result=f"raised {type(error).__name__}", traceback=traceback.format_exc())
    if status := os.waitpid(child, 0)[1]:
        os.write(ANSWERS, f"{json.dumps({'result': f'died with status {status}'})}\n".encode())
