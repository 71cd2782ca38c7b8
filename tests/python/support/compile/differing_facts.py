"""Pairs of jobs that differ in one fact, which a graph's key must therefore cover.

Each function runs the first job of its pair, or the second if its argument is true. Most jobs only
negate four floats or take their absolute values, so that they share kernels and build quickly.
"""

import torch
from torch import distributed
from torch._inductor import compile_fx, decomposition, lowering, pattern_matcher
from torch._inductor.fx_passes import post_grad
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

aten = torch.ops.aten
FACTS = {}


def fact(job):
    FACTS[job.__name__] = job
    return job


def compiled(function, *arguments):
    return torch.compile(function, fullgraph=True)(*arguments or [torch.arange(4.0)]).tolist()


# Inputs


@fact
def offset(second):
    start = 8 * second
    x = torch.arange(-start, 32.0 - start)[start:][:16]  # The same values, elsewhere in memory.
    return compiled(lambda x: -x.as_strided((4,), (1,), 8), x)


def negate_one_and_read_other(written, read):
    written.neg_()
    return read.abs() + read


@fact
def shared_memory(second):
    memory = torch.arange(8.0)
    other = memory if second else memory.clone()
    return compiled(negate_one_and_read_other, memory[:4], other[2:6])


@fact
def overlap(second):
    memory = torch.arange(8.0)
    return compiled(negate_one_and_read_other, memory[:4], memory[2 + second :][:4])


# Values that tracing specialises


def scaled_loss(x, scale):
    """Inductor can pass the first `scale` as a tensor, but must build the second into the code."""
    return torch.nn.functional.huber_loss(x * scale, x * 0, delta=scale + 0.5, reduction="none")


def scaled_floor(x, scale):
    """Like `scaled_loss`, but the need shows only once the graph has been looked up and traced."""
    return (x * scale).clamp(min=scale)


def scheduled(function, values):
    """The second value makes the float dynamic, and the third needs the guard of the second."""
    step = torch.compile(function)
    return [step(torch.arange(4.0), value).tolist() for value in values]


@fact
def scheduled_float(second):
    return scheduled(scaled_loss, [1.0, 4.0 if second else 2.0])


@fact
def later_value_of_a_scheduled_float(second):
    return scheduled(scaled_loss, [1.0, 2.0, 4.0] if second else [1.0, 2.0])


@fact
def float_that_is_specialised_late(second):
    return scheduled(scaled_floor, [1.0, 2.0, 4.0] if second else [1.0, 2.0])


@fact
def value_of_a_scalar_tensor(second):
    def loss(x, scale):
        return scaled_loss(x, scale.item())

    scale = torch.tensor(4.0 if second else 2.0, dtype=torch.float64)
    return compiled(loss, torch.arange(4.0), scale)


@fact
def tensor_that_is_assumed_constant(second):
    @torch.compiler.assume_constant_result
    def table():
        return torch.arange(16.0) + second

    return compiled(lambda x: table()[:4] + x)


@fact
def frozen_scalar(second):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(2.0 + second))

        def forward(self, x):
            return x * self.scale

    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        return compiled(Scaled().eval())


# Ranks


def add_whole_to_shard(rank, mesh):
    """No tensor passes between ranks, so the other one need not exist."""
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    mesh = DeviceMesh("cpu", mesh)
    whole = DTensor.from_local(torch.arange(4.0), mesh, [Replicate()])
    shard = DTensor.from_local(torch.zeros(2), mesh, [Shard(0)])
    return torch.compile(lambda a, b: a + b, fullgraph=True)(shard, whole).to_local().tolist()


@fact
def rank(second):
    return add_whole_to_shard(int(second), [0, 1])


@fact
def order_of_a_mesh(second):
    return add_whole_to_shard(0, [1, 0] if second else [0, 1])


# Switches


@fact
def precision_of_attention(second):
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(second)
    x = torch.arange(16.0).sin().view(4, 4).bfloat16() * 3
    return compiled(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x / 7, x), x)


# Patches, which the first job makes and the second does not


@fact
def patched_decomposition(second):
    if not second:
        decomposition.decompositions[aten.neg.default] = lambda x: x.abs()
    return compiled(lambda x: x.neg())


@fact
def value_that_a_patch_reads(second):
    settings = {"negate": second}
    table = decomposition.decompositions
    table[aten.sin.default] = lambda x: x.neg() if settings["negate"] else x.abs()
    return compiled(lambda x: x.sin())


@fact
def decomposition_swapped_for_another_of_torchs(second):
    decomposition.decompositions[aten.cos.default] = torch._refs.neg if second else torch._refs.abs
    return compiled(lambda x: x.cos())


@fact
def patched_lowering(second):
    if not second:

        @lowering.register_lowering(aten.neg.default)
        def absolute(x):
            return lowering.lowerings[aten.abs.default](x)

    return compiled(lambda x: torch.neg(x))  # noqa: PLW0108


@fact
def lowering_swapped_for_another_of_torchs(second):
    lowering.lowerings[aten.tan.default] = lowering.lowerings[aten.neg if second else aten.abs]
    return compiled(lambda x: x.tan())


@fact
def patched_code_generator(second):
    if not second:
        from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides

        for generator in (CppOverrides, CppVecOverrides):
            generator.neg = staticmethod(lambda x: x)
    return compiled(lambda x: x.negative())


@fact
def registered_pattern(second):
    if not second:
        pattern = pattern_matcher.CallFunction(aten.neg.default, pattern_matcher.Arg())

        @pattern_matcher.register_graph_pattern(pattern, pass_dict=post_grad.pass_patterns[1])
        def replace(match, _):
            match.nodes[0].target = aten.abs.default

    return compiled(lambda x: torch.negative(x))  # noqa: PLW0108


@fact
def function_that_torch_calls(second):
    torch.Tensor.softmax = (
        (lambda x, *_, **__: x.neg()) if second else (lambda x, *_, **__: x.abs())
    )
    return compiled(lambda x: torch.nn.functional.softmin(-x, 0))


@fact
def python_kernel(second):
    aten.sinh.default.py_impl(torch._C.DispatchKey.Autograd)(
        lambda x: x.neg() if second else x.abs()
    )
    return compiled(lambda x: x.sinh())


@fact
def overridden_operator(second):
    library = torch.library.Library("aten", "IMPL")
    library.impl("cosh", lambda x: x.neg() if second else x.abs(), "AutogradCPU")
    return compiled(lambda x: x.cosh())


@fact
def back_end_that_edits_the_traced_graph(second):
    def edit_and_compile(module, *arguments, **named):
        for node in module.graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.target = aten.neg.default if second else aten.abs.default
        module.recompile()
        return compile_fx.compile_fx_inner(module, *arguments, **named)

    def back_end(module, inputs):
        return compile_fx.compile_fx(module, inputs, inner_compile=edit_and_compile)

    return torch.compile(lambda x: x.tanh(), backend=back_end)(torch.arange(4.0)).tolist()


@fact
def patched_constant(second):
    if not second:
        torch.inf = 1.0  # The decomposition of `entr` reads it.
    return compiled(lambda x: torch.special.entr(-x))
