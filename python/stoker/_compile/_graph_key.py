"""What a compiled graph depends on beyond PyTorch's own key, and when no key can cover it."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

import torch

# Operators whose definitions ship with PyTorch, and so are covered by its version.
_OWN_NAMESPACES = frozenset(
    [
        "_c10d_functional",
        "_c10d_functional_autograd",
        "_dtensor",
        "_quantized",
        "aten",
        "c10d",
        "c10d_functional",
        "fsdp",
        "inductor",
        "mkl",
        "mkldnn",
        "onednn",
        "prim",
        "prims",
        "profiler",
        "quantized",
        "rngprims",
        "streams",
        "symm_mem",
    ]
)

# Triton reads these. Inductor sets the excepted ones itself, and checks libdevice on a hit.
_TRITON_VARIABLE = re.compile(
    r"TRITON_(?!.*CACHE|HOME$|LIBDEVICE_PATH$).*|DISABLE_.*_OPT|PTXAS_OPTIONS"
)


def additions(
    graph: torch.nn.Module, inputs: Sequence[object], vector_isa: Callable[[], str]
) -> dict[str, str]:
    attention = torch.backends.cuda
    facts = {
        "machine": f"{os.uname().machine} {torch.backends.cpu.get_cpu_capability()}",
        "default dtype": str(torch.get_default_dtype()),
        "autocast": " ".join(
            f"{device}={torch.get_autocast_dtype(device)}"
            for device in ("cpu", "cuda", "xpu")
            if torch.is_autocast_enabled(device)
        ),
        "float32 precision": " ".join(
            f"{name}={attrgetter(name)(torch.backends).fp32_precision}"
            for name in ("mkldnn", "mkldnn.matmul", "mkldnn.conv", "cudnn", "cudnn.conv")
        ),
        # These choose the operators that a call is traced into.
        "back ends": " ".join(
            name
            for name, enabled in [
                ("mkldnn", torch.backends.mkldnn.enabled),
                ("cudnn", torch.backends.cudnn.enabled),
                ("flash_sdp", attention.flash_sdp_enabled()),
                ("efficient_sdp", attention.mem_efficient_sdp_enabled()),
                ("cudnn_sdp", attention.cudnn_sdp_enabled()),
                ("math_sdp", attention.math_sdp_enabled()),
            ]
            if enabled
        ),
    }
    # Finding the vector ISA builds probes, which a graph that is all on a GPU should not wait for.
    kinds = devices(graph, inputs)
    if "cpu" in kinds:
        facts |= processor(vector_isa)
    if kinds - {"cpu"}:  # Such an entry carries built kernels.
        facts |= _triton_variables()
    # The generated code is laid out for what such an operator says that it returns.
    for number, (name, node) in enumerate(foreign_operators(graph)):
        results = ", ".join(map(_describe, _tensors([_value(node)])))
        facts[f"call {number} of {name}"] = f"{getattr(node.target, '_schema', '')}: {results}"
    return facts


def devices(graph: torch.nn.Module, inputs: Sequence[object]) -> set[str]:
    values = [*inputs, *(_value(node) for node in nodes(graph))]
    return {tensor.device.type for tensor in _tensors(values)}


def processor(vector_isa: Callable[[], str]) -> dict[str, str]:
    """What C++ kernels are generated for."""
    return {
        "vector ISA": vector_isa(),
        "threads": str(torch.get_num_threads()),
        "toolchain": _toolchain(),
    }


def _triton_variables() -> dict[str, str]:
    # Inductor points Triton at the tools that ship with torch, but only once it has compiled.
    own = os.path.dirname(torch.__file__)
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if _TRITON_VARIABLE.fullmatch(name) and not value.startswith(own)
    }


def unseen_python(graph: torch.nn.Module, inputs: Sequence[object]) -> str | None:
    """Something whose code runs while autograd traces this graph, and which a key only names."""
    for name, _ in foreign_operators(graph):
        return name
    for tensor in _tensors(inputs):
        if type(tensor).__module__.partition(".")[0] != "torch":
            return type(tensor).__qualname__
    return None


def foreign_operators(graph: torch.nn.Module) -> Iterator[tuple[str, torch.fx.Node]]:
    for node in nodes(graph):
        # An operator that writes to its arguments is itself an argument by the time Inductor runs.
        for candidate in (node.target, *node.args[:1]):
            operator = getattr(candidate, "overloadpacket", candidate)
            name = getattr(operator, "_qualified_op_name", None)
            if name is not None and name.partition("::")[0] not in _OWN_NAMESPACES:
                yield name, node


def nodes(graph: torch.nn.Module) -> Iterator[torch.fx.Node]:
    """Those of nested graphs too."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def fields(parts: Mapping[str, object]) -> list[tuple[str, str]]:
    """Those parts of a key that can be put into words."""
    described = []
    inputs: dict[str, None] = {}  # Each kind once, since a model has hundreds of parameters.
    for name, part in parts.items():
        if isinstance(part, torch.fx.GraphModule):
            code = [m.code for m in part.modules() if isinstance(m, torch.fx.GraphModule)]
            size = len(part.graph.nodes)
            described.append(("graph", f"{size} nodes #{_digest(''.join(code).encode())}"))
        elif name == "example_inputs" and isinstance(part, Sequence):
            inputs = dict.fromkeys(map(_describe, part))
        elif isinstance(part, Mapping):
            prefix = "" if name == "stoker" else f"{name}."
            described += [(f"{prefix}{key}", _describe(value)) for key, value in part.items()]
        else:
            described.append((name, _describe(part)))
    described += [("input", text) for text in inputs]
    return [(name, text.encode(errors="backslashreplace").decode()) for name, text in described]


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        plain = value.layout == torch.strided and not value.is_nested
        shape = f"{list(value.shape)} strides {list(value.stride())}" if plain else value.layout
        return f"{value.dtype} {shape} on {value.device}{' with grad' * value.requires_grad}"
    if isinstance(value, bytes):
        return f"#{_digest(value)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, str | int | float | torch.dtype | torch.SymInt | None):
        return str(value)
    return type(value).__name__


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _value(node: torch.fx.Node) -> object:
    return node.meta.get("val", node.meta.get("example_value"))


def _tensors(values: Sequence[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


@functools.cache
def _toolchain() -> str:
    """Empty where there is no compiler, as on a node that runs only Triton kernels."""
    command = ["stoker-c++", "--stoker-toolchain-digest"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
