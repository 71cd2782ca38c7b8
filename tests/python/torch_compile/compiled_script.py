"""An ordinary torch.compile script, which knows nothing of Stoker. Prints its results as JSON."""

import json
import os

import torch
from torch._dynamo.utils import counters

torch.manual_seed(0)
x = torch.randn(33, 37, requires_grad=True)
loss = torch.compile(lambda x: (x.sin() * x).sum())(x)
loss.backward()
results = {"loss": loss.item(), "gradient": x.grad.flatten().tolist()}
torch.testing.assert_close(x.grad, (x.cos() * x + x.sin()).detach())

if slope := os.environ.get("SLOPE"):

    @torch.library.custom_op("example::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(torch.empty_like)
    same.register_autograd(lambda context, gradient: gradient * float(slope))
    y = torch.ones(1, requires_grad=True)
    torch.compile(lambda y: same(y))(y).backward()  # noqa: PLW0108
    results["slope"] = y.grad.item()

results["autograd_hits"] = counters["aot_autograd"]["autograd_cache_hit"]
print(json.dumps(results))
