"""Runs jobs on one cache, each in a forked child with empty local caches, as on a new node.

Importing Inductor and compiling a first graph take seconds, and this process pays for them once.
It reads a request from each line of its input, and prints the outcome as a line of JSON.
"""

import contextlib
import gc
import json
import logging
import os
import signal
import sys
import tempfile
import traceback

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.utils import counters

from support.compile import operator_package, torch_switches
from support.compile.differing_facts import FACTS

SWITCHES = {}


def reference_job():
    """The job that each switch is flipped under."""
    y = torch.compile(lambda x: -x)(torch.arange(4.0))
    return [str(y.dtype), y.tolist()]


class StopAtMiss(logging.Handler):
    """Ends a job at its first miss of generated code, since it would then compile for itself."""

    def emit(self, record):
        if record.getMessage().startswith(("fx graph cache miss", "Bypassing FX Graph Cache")):
            answer(result="missed")


def send(message):
    os.write(ANSWERS, f"{json.dumps(message)}\n".encode())


def answer(**outcome):
    outcome["autograd_hits"] = counters["aot_autograd"]["autograd_cache_hit"]
    outcome["code_hits"] = counters["inductor"]["fxgraph_cache_hit"]
    send(outcome)
    os._exit(0)


def run(fact=None, second=False, switch=None, choice=0, cold=False, package=None):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    counters.clear()
    if cold:
        torch._inductor.config.fx_graph_cache = False
        torch._inductor.config.fx_graph_remote_cache = False
    if fact:
        # This cache holds a copy of the decomposition table, which some facts change.
        torch._inductor.decomposition.fast_random_decomps.cache_clear()
        return FACTS[fact](second)
    if package:
        # This remakes the pool that the fork lost. Autograd's threads would race to, and crash.
        torch.set_num_threads(1)
        return operator_package.train(**package)
    if switch:
        SWITCHES[switch][choice]()
        logger = logging.getLogger("torch._inductor.codecache")
        logger.setLevel(logging.INFO)
        logger.addHandler(StopAtMiss())
    return reference_job()


def serve():
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.
    run()
    torch._dynamo.reset()
    SWITCHES.update(torch_switches.find())
    # Without this, each child would copy the whole heap when it collects garbage.
    gc.freeze()
    send({name: len(choices) for name, choices in SWITCHES.items()})
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os.setpgid(0, 0)
            try:
                answer(result=run(**json.loads(line)))
            except BaseException as error:
                answer(result=f"raised {type(error).__name__}", traceback=traceback.format_exc())
        if status := os.waitpid(child, 0)[1]:
            send({"result": f"died with status {status}"})
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # Some switches start workers.


# Inductor's compile workers import this file, and must not serve.
if __name__ == "__main__":
    ANSWERS = os.dup(1)
    os.dup2(2, 1)  # Some switches make PyTorch print.
    serve()
