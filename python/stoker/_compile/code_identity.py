"""Tells torch's code, which its version covers, from anyone else's, and gives code a name."""

from __future__ import annotations

import functools
import hashlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)

# Torch, what its compiler imports, and this package.
_OWN_PACKAGES = sys.stdlib_module_names | {
    *("torch", "torchgen", "functorch", "pybind11_builtins", "stoker"),
    *("filelock", "jinja2", "mpmath", "networkx", "numpy", "optree", "sympy", "tabulate", "tqdm"),
    *("ck4inductor", "cutlass", "cutlass_cppgen", "cutlass_library", "triton", "typing_extensions"),
}
# Torch and the standard library write some methods as text, and run that outside any module.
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
    """The names of the functions and classes from outside torch that it is, wraps or holds."""
    # Tens of thousands of torch's own come this way, so those that hold nothing go quickly.
    holds_nothing = type(value) not in _HOLDERS or getattr(value, "__closure__", True) is None
    if holds_nothing and not _is_foreign(value):
        return []
    return [_name(part) for part in _parts(value) if _is_foreign(part)]


def foreign_operator_name(candidate: object) -> str | None:
    """None unless it is an operator that torch does not define."""
    packet = getattr(candidate, "overloadpacket", candidate)
    name: str | None = getattr(packet, "_qualified_op_name", None)
    return None if name is None or name.partition("::")[0] in _OWN_NAMESPACES else name


def signature(value: object) -> str:
    """Names it and all that it holds. Foreign functions add their instructions."""
    return " ".join(map(_name, _parts(value)))


def _is_foreign(code: Any) -> bool:
    if type(code) is types.FunctionType:
        return _is_foreign_module(code.__globals__.get("__name__", _GENERATED))
    # A mock is of the standard library, but does what its user says.
    return _is_foreign_module(_module_of(code)) or type(code).__module__ == "unittest.mock"


@functools.cache
def _is_foreign_module(name: str) -> bool:
    return name.partition(".")[0] not in _OWN_PACKAGES and not name.startswith("namedtuple_")


def _module_of(code: Any) -> str:
    if isinstance(code, types.FunctionType):
        # `functools.wraps` copies `__module__`, but a function's globals are its author's.
        return str(code.__globals__.get("__name__", _GENERATED))
    if isinstance(code, (type, types.BuiltinFunctionType)):
        return str(code.__module__ or "builtins")
    return type(code).__module__


def _name(part: Any) -> str:
    if isinstance(part, _CONSTANTS):
        return str(part)
    if isinstance(part, types.FunctionType):
        name = f"{_module_of(part)}.{part.__code__.co_name}"
        if _is_foreign(part) or _module_of(part) == _GENERATED:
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
    """It, then the code and the constants that it holds, however deeply."""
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


def _held_by_function(function: types.FunctionType) -> list[object]:
    held = []
    for cell in function.__closure__ or ():
        try:  # noqa: SIM105 (`suppress` would take most of the time.)
            held.append(cell.cell_contents)
        except ValueError:  # The cell is empty.
            pass
    if _is_foreign(function):
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        held += [function.__globals__.get(name) for name in function.__code__.co_names]
    return held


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
