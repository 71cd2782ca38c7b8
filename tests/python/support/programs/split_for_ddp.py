"""Compiles a model that Dynamo splits for DDP several times, and prints what each compile gave."""

import hashlib
import json
import os

import torch
import torch.distributed as dist
from torch import nn


class Network(nn.Module):
    """Inductor gives its convolutions other strides than eager does, and a value skips a piece."""

    def __init__(self, middle):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(192, 192, 3, padding=1, bias=False) for _ in range(3))
        self.middle = middle

    def forward(self, x):
        first = self.layers[0](x).relu()
        second = self.middle(self.layers[1](first))[:, :, 1:]
        return self.layers[2](second) + first[:, :, 1:]


def train(middle):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Network(middle), bucket_cap_mb=1)
    compiled, digest = torch.compile(model), hashlib.sha256()
    for _ in range(2):
        output = compiled(torch.randn(2, 192, 8, 8))
        output.sum().backward()
        for each in (output, *(weight.grad for weight in model.parameters())):
            digest.update(each.detach().contiguous().numpy())
    counts = counters["aot_autograd"]
    return {
        "digest": digest.hexdigest(),
        "hits": counts["autograd_cache_hit"],
        "of": counts["total"],
    }


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
results = {"cold": train(torch.relu), "again": train(torch.relu), "edited": train(torch.tanh)}
with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
    results["edited, traced"] = train(torch.tanh)
print(json.dumps(results), flush=True)
os._exit(0)  # A gloo worker aborts if it asks for the GIL while Python finalizes.
