"""An ordinary torch.compile script, which knows nothing of Stoker.

Runs the parts that its arguments name, and prints their results as JSON.
"""

import json
import os
import sys
import threading

import torch
from torch._dynamo.utils import counters


def training():
    torch.manual_seed(0)
    x = torch.randn(33, 37, requires_grad=True)
    loss = torch.compile(lambda x: (x.sin() * x + x * x).sum())(x)
    loss.backward()
    torch.testing.assert_close(x.grad, (x.cos() * x + x.sin() + 2 * x).detach())
    return {"loss": loss.item(), "gradient": x.grad.flatten().tolist()}


def custom_gradient():
    slope = float(os.environ.get("SLOPE", "1"))

    @torch.library.custom_op("example::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(torch.empty_like)
    same.register_autograd(lambda context, gradient: gradient * slope)
    x = torch.ones(1, requires_grad=True)
    torch.compile(lambda x: same(x))(x).backward()  # noqa: PLW0108
    return x.grad.item()


def switch_before_backward():
    """Jobs that set a switch after the forward, or do not. With it, log1p(0) is 1."""

    def gradient(size, switch):
        torch._dynamo.reset()
        x = torch.ones(size, requires_grad=True)
        y = torch.compile(torch.special.xlog1py)(x, torch.zeros(size))
        with torch._inductor.config.patch({"cpp.inject_log1p_bug_TESTING_ONLY": switch}):
            y.backward(torch.ones(size))
        return x.grad[0].item()

    orders = {2: [None, "accuracy", None], 3: ["accuracy", None, "accuracy"]}
    return [[gradient(size, switch) for switch in order] for size, order in orders.items()]


def retained_graph():
    """Jobs that run a backward twice, after one whose backward may overwrite a saved tensor."""

    def job(function, *passes):
        """Each pass is a forward, and has the `retain_graph` of each of its backwards."""
        torch._dynamo.reset()
        x = torch.full((2, 2), 0.25, requires_grad=True)
        step = torch.compile(function)
        for backwards in passes:
            y = step(x)
            for retain in backwards:
                try:
                    y.backward(torch.ones(2, 2), retain_graph=retain)
                except RuntimeError as error:
                    return str(error)
        return x.grad[0, 0].item()

    def first(x):
        return torch.mm(x, x).sin()

    def spelled_differently(x):  # It misses the autograd cache, and is traced to the same graphs.
        return torch.sin(x.mm(x))

    return {
        "once": job(first, [False]),
        "twice": job(first, [True, False]),
        "twice, traced again": job(spelled_differently, [True, False]),
        "retained too late": job(first, [False], [True, False]),
    }


def two_sets_of_guards():
    """One graph under one key, built once for long inputs and once for short."""

    def double(x):
        return x * 2 if x.numel() > 16 else x * 2  # noqa: RUF034

    compiled = torch.compile(double, dynamic=True)
    return [compiled(torch.ones(size)).sum().item() for size in (32, 8)]


def changing_shapes():
    """Returns how often it was compiled: once, if a cached profile says that the size varies."""
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(0) or graph)
    for size in (2, 3):
        compiled(torch.ones(size))
    return len(graphs)


def many_kernels():
    """Returns how many kernels had been submitted when the last was written, and their total."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache
    from torch._inductor.graph import GraphLowering

    def layers(x):
        for step in (torch.sin, torch.cos, torch.tanh):
            x = x @ x
            for _ in range(12):
                x = step(x)
        return x

    def load(*arguments):
        submitted.append(len(CppPythonBindingsCodeCache.cache))
        return stock_load(*arguments)

    def generate(*arguments):
        # A graph this small may be traced before a cold pool has even heard of its header.
        for thread in threading.enumerate():
            if thread.name == "stoker-precompile":
                thread.join()
        return stock_generate(*arguments)

    stock_generate, GraphLowering.codegen = GraphLowering.codegen, generate
    submitted, stock_load = [], GraphLowering._compile_to_module_lines
    GraphLowering._compile_to_module_lines = load
    x = torch.rand(4, 4)
    torch.testing.assert_close(torch.compile(layers)(x), layers(x))
    return [*submitted, len(CppPythonBindingsCodeCache.cache)]


def tuned_matmul():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 64)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        result = torch.compile(layer, mode="max-autotune")(torch.randn(16, 64))
    return {"sum": result.sum().item(), "timed": counters["inductor"]["select_algorithm_autotune"]}


results = {name: globals()[name]() for name in sys.argv[1:]}
results["autograd_hits"] = counters["aot_autograd"]["autograd_cache_hit"]
results["graphs_compiled"] = counters["inductor"]["fxgraph_cache_miss"]
print(json.dumps(results))
