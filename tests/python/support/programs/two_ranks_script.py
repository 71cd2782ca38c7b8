"""A rank that compiles one graph twice. The second time, only rank 0 has it in any cache."""

import datetime
import faulthandler
import os
import sys

import torch
import torch._functorch.config
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives

# Gloo's timeout does not end a deadlock on the GIL. This does, and shows where it was.
faulthandler.dump_traceback_later(240, exit=True)
rank, rendezvous = int(sys.argv[1]), sys.argv[2]
# Compiling this graph takes collectives, which a rank that skipped it would never join.
torch._functorch.config._sync_decision_cross_ranks = True
dist.init_process_group(
    "gloo", f"file://{rendezvous}", datetime.timedelta(minutes=3), world_size=2, rank=rank
)
gather = dist.all_gather_object


def gather_often(*arguments):
    """A deadlock with gloo's workers, if it is possible, takes some dozens of collectives."""
    for _ in range(200):
        gather(*arguments)


dist.all_gather_object = gather_often


def loss(x, everyones):
    return (x.cos() * collectives.all_reduce(everyones, "sum", dist.group.WORLD)).sum()


for tag in ("", "cold" * rank):
    torch._dynamo.reset()
    torch.compiler.config.cache_key_tag = tag
    x = torch.ones(8, requires_grad=True)
    torch.compile(loss, fullgraph=True)(x, torch.ones(8)).backward()
    torch.testing.assert_close(x.grad, -2 * x.detach().sin())
dist.destroy_process_group()
os._exit(0)  # A gloo worker aborts if it asks for the GIL while Python finalizes.
