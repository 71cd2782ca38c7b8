"""Tells torch's own code from foreign code, and names code in a way that every process agrees on.

A graph's key has torch's version, which stands for all of torch's code. Foreign code is anyone
else's. A key can name it, but cannot see everything that it reads.
"""

from __future__ import annotations

import functools
import hashlib
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)

# The modules that run between Dynamo's graph and the generated code. A change to Dynamo itself, or
# to what it traces through (layers, optimizers), needs no key of its own, since the graph shows it.
COMPILER_MODULE = re.compile(
    r"""torch(\.(
        _decomp | _functorch | _higher_order_ops | _inductor | _meta_registrations | _prims
        | _prims_common | _refs | _subclasses | _tensor | amp | fft | functional | fx | linalg
        | nested | special | nn\.functional | nn\.attention | distributed\.tensor
        | distributed\._functional_collectives
    )(?!\.runtime\.compile_tasks\.)(\..*)?)?""",
    re.VERBOSE,
)

# Code is not foreign if it is from torch, a package that torch's compiler uses, or Stoker.
_OWN_PACKAGES = sys.stdlib_module_names | {
    *("torch", "torchgen", "functorch", "pybind11_builtins", "stoker"),
    *("filelock", "jinja2", "mpmath", "networkx", "numpy", "optree", "sympy", "tabulate", "tqdm"),
    *("ck4inductor", "cutlass", "cutlass_cppgen", "cutlass_library", "triton", "typing_extensions"),
}
# Torch and the standard library generate some methods from text, such as a dataclass's `__init__`.
# Those belong to no module, and are counted under this name.
_GENERATED = "builtins"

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
_CONSTANTS = (bool, int, float, str, torch.dtype, *OPERATORS)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def foreign_parts(value: object) -> list[str]:
    """Names the foreign functions and classes that the value is, wraps or holds."""
    # This is asked of tens of thousands of torch's functions, so the common case skips the search.
    holds_nothing = type(value) not in _HOLDERS or getattr(value, "__closure__", True) is None
    if holds_nothing and not is_foreign(value):
        return []
    return [name_of(part) for part in _parts(value) if is_foreign(part)]


def foreign_operator_name(candidate: object) -> str | None:
    """Returns the name of a custom operator, and None for torch's own or for any other value."""
    packet = getattr(candidate, "overloadpacket", candidate)
    name: str | None = getattr(packet, "_qualified_op_name", None)
    return None if name is None or is_own_namespace(name.partition("::")[0]) else name


def is_own_namespace(namespace: str) -> bool:
    return namespace in _OWN_NAMESPACES


def signature(value: object) -> str:
    """Names a callable and all that it holds, with a digest of each foreign function's bytecode."""
    return " ".join(map(name_of, _parts(value)))


def is_foreign(code: Any) -> bool:
    if type(code) is types.FunctionType:
        return is_foreign_module(code.__globals__.get("__name__", _GENERATED))
    # A mock's class is in the standard library, but the user decides what it does.
    return is_foreign_module(_module_of(code)) or type(code).__module__ == "unittest.mock"


@functools.cache
def is_foreign_module(name: str) -> bool:
    return name.partition(".")[0] not in _OWN_PACKAGES and not name.startswith("namedtuple_")


def _module_of(code: Any) -> str:
    if isinstance(code, types.FunctionType):
        # `functools.wraps` copies `__module__`, but a function's globals are its author's.
        return str(code.__globals__.get("__name__", _GENERATED))
    if isinstance(code, (type, types.BuiltinFunctionType)):
        return str(code.__module__ or "builtins")
    return type(code).__module__


def name_of(part: Any) -> str:
    """Names one callable or constant, with a digest of its bytecode if it is foreign."""
    if isinstance(part, _CONSTANTS):
        return str(part)
    if isinstance(part, types.FunctionType):
        name = f"{_module_of(part)}.{part.__code__.co_name}"
        if is_foreign(part) or _module_of(part) == _GENERATED:
            return f"{name}#{digest(_instructions(part.__code__))}"
        return f"{name}:{part.__code__.co_firstlineno}"
    named = part if isinstance(part, type | types.BuiltinFunctionType) else type(part)
    return f"{_module_of(part)}.{named.__qualname__}"


def _instructions(code: types.CodeType) -> str:
    constants = [
        _instructions(each)
        if isinstance(each, types.CodeType)
        else sorted(map(repr, each))  # A set's order differs from process to process.
        if isinstance(each, frozenset)
        else repr(each)
        for each in code.co_consts
    ]
    return repr([code.co_code, code.co_names, constants])


def _parts(value: object) -> list[Any]:
    """Lists the value itself, and then every callable and constant that it holds at any depth."""
    parts: list[Any] = []
    seen = set()
    pending = [value]
    for each in pending:
        if isinstance(each, _CONSTANTS):
            parts.append(each)
        elif id(each) not in seen:
            seen.add(id(each))
            if callable(each):
                parts.append(each)
            if held_by := _HOLDERS.get(type(each)):
                pending += held_by(each)
    return parts


def closure_of(function: types.FunctionType) -> list[object]:
    held = []
    for cell in function.__closure__ or ():
        try:  # noqa: SIM105 (`contextlib.suppress` is too slow for this loop.)
            held.append(cell.cell_contents)
        except ValueError:  # The cell is empty.
            pass
    return held


def _held_by_function(function: types.FunctionType) -> list[object]:
    held = closure_of(function)
    if is_foreign(function):
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        held += [function.__globals__.get(name) for name in function.__code__.co_names]
    return held


# For each type that can wrap other code, how to get at what it wraps.
_HOLDERS: dict[type, Callable[[Any], Iterable[object]]] = {
    types.FunctionType: _held_by_function,
    types.MethodType: lambda method: [method.__func__],
    staticmethod: lambda method: [method.__func__],
    classmethod: lambda method: [method.__func__],
    property: lambda attribute: [attribute.fget],
    functools.partial: lambda call: [call.func, *call.args, *call.keywords.values()],
    functools._lru_cache_wrapper: lambda cached: [cached.__wrapped__],
    tuple: lambda items: items,
}
