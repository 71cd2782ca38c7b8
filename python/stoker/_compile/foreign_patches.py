"""Finds what a process has changed in the code that turns a graph into kernels.

PyTorch's key has its sources as they are on disk. That misses a decomposition, a lowering or a
function that was replaced at run time, which would then reach every job that shares the cache.
"""

from __future__ import annotations

import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from stoker._compile import code_identity

Found = TypeVar("Found")

# Libraries often wrap these functions, which are never called while a graph is compiled.
_HARMLESS = re.compile(r"torch\.(load|save|compile|manual_seed|Tensor\.(backward|__repr__))")
# A kernel under one of these dispatch keys is traced into the graph.
_TRACED_KERNEL = re.compile(r"aten/.*/(Autograd|Autocast|Composite|Functionalize|ADInplace)\w*")

# Most functions are met many times, so those that hold nothing foreign are remembered here by id.
_torchs_own: dict[int, object] = {}


@dataclass(frozen=True)
class ForeignPatch:
    """Code from outside torch, in a place where the compiler would run it."""

    place: str
    code: object
    operator: str | None = None
    """If it is a table's entry for a custom operator, that operator. No other graph runs it."""

    @property
    def is_in_inductor(self) -> bool:
        return self.place.startswith("torch._inductor") and "decomposition" not in self.place


class _Remembered(Generic[Found]):
    """Remembers what `search` found in a table, and searches it again only once it has changed."""

    def __init__(self, search: Callable[[str, Mapping[Any, object]], Found]) -> None:
        self._search = search
        self._known: dict[str, tuple[list[object], Found]] = {}

    def __call__(self, place: str, table: Mapping[Any, object]) -> Found:
        values = list(table.values())
        known = self._known.get(place)
        if not known or len(known[0]) != len(values) or any(map(operator.is_not, known[0], values)):
            known = self._known[place] = values, self._search(place, dict(table))
        return known[1]


def foreign(decompositions: Mapping[Any, object] | None) -> list[ForeignPatch]:
    """Lists the foreign code that compiling a graph could run.

    `decompositions` is the table that autograd has been given, or None for Inductor's own.
    """
    patches = []
    places = [*_modules(len(sys.modules)), *_registries(), ("decompositions", decompositions or {})]
    seen: set[int] = set()  # Modules import each other's tables.
    for place, table in places:
        if id(table) not in seen:
            seen.add(id(table))
            found, classes, tables = _search(place, table)
            patches += found
            places += classes
            places += [(name, each) for name, each in tables if _is_by_operator(each)]
    for name in sorted(filter(_TRACED_KERNEL.fullmatch, torch.library._impls)):
        patches.append(ForeignPatch(f"torch.library {name}", None))
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    modes += torch.overrides._get_current_function_mode_stack()
    return patches + [
        ForeignPatch("mode", type(m)) for m in modes if code_identity.foreign_parts(type(m))
    ]


def among(compilers: Iterable[Any]) -> list[ForeignPatch]:
    """Lists the compilers that hold foreign code, as when a back end passes `inner_compile`."""
    functions = (getattr(each, "compiler_fn", each) for each in compilers if callable(each))
    return [ForeignPatch("a back end", f) for f in functions if code_identity.foreign_parts(f)]


def arrangement(decompositions: Mapping[Any, object] | None) -> dict[str, str]:
    """Digests the tables that a job can change with no foreign code, as by deleting an entry."""
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.lowering import lowerings

    tables: dict[str, Mapping[Any, object]] = {
        "decompositions": select_decomp_table() if decompositions is None else decompositions,
        "torch._decomp.decomposition_table": torch._decomp.decomposition_table,
        "lowerings": lowerings,
        "torch.nn.functional": vars(torch.nn.functional),
    }
    return {name: _digest(name, table) for name, table in tables.items()}


@_Remembered
def _digest(_place: str, table: Mapping[Any, object]) -> str:
    """Inductor adds a fallback when it first meets an operator, so those count as absent."""
    # An operator's overloads share one function, which need be named only once.
    signature = functools.cache(code_identity.signature)
    entries = [
        f"{key} {signature(value)}"
        for key, value in table.items()
        if callable(value) and not getattr(value, "_is_fallback_handler", False)
        if isinstance(key, str) or str(key).startswith(("aten.", "prims."))
    ]
    return code_identity.digest("\n".join(sorted(entries)))


Places = list[tuple[str, Mapping[Any, object]]]


@_Remembered
def _search(place: str, table: Mapping[Any, object]) -> tuple[list[ForeignPatch], Places, Places]:
    """Returns the patches in a module, class or table, and the classes and dicts to search next."""
    patches: list[ForeignPatch] = []
    classes: Places = []
    tables: Places = []
    for key, value in table.items():
        if id(value) in _torchs_own:
            continue
        if type(value) is dict:
            tables.append((f"{place}.{key}", value))
        elif isinstance(value, type) and value.__module__.startswith("torch"):
            if value.__module__ == place:
                classes.append((f"{place}.{key}", vars(value)))
        elif callable(value) or type(value) in (classmethod, property, tuple):
            if code_identity.foreign_parts(value):
                if not _HARMLESS.fullmatch(f"{place}.{key}"):
                    patches.append(ForeignPatch(f"{place}.{key}", value, _custom_operator(key)))
            elif type(value) is types.FunctionType:
                _torchs_own[id(value)] = value
    return patches, classes, tables


def _custom_operator(key: object) -> str | None:
    is_operator = isinstance(key, code_identity.OPERATORS)
    return code_identity.foreign_operator_name(key) if is_operator else None


def _is_by_operator(table: Mapping[Any, object]) -> bool:
    return isinstance(next(iter(table), None), code_identity.OPERATORS)


@functools.lru_cache(maxsize=1)
def _modules(_count: int) -> Places:
    """Lists the compiler's modules. `_count` is the number imported, and renews the cached list."""
    return [
        (name, vars(module))
        for name, module in sorted(sys.modules.copy().items())
        if code_identity.COMPILER_MODULE.fullmatch(name) and isinstance(module, types.ModuleType)
    ]


def _registries() -> Iterator[tuple[str, Mapping[Any, object]]]:
    """Yields the places where code can be registered, besides modules' tables of operators."""
    from torch._inductor.codegen.common import device_codegens
    from torch._inductor.virtualized import V

    yield "py_impl", dict(enumerate(_python_kernels()))
    yield "torch._inductor patterns", dict(enumerate(_pattern_functions()))
    yield "torch._inductor choices", {"class": type(V.choices)}
    for device, generator in device_codegens.items():
        yield f"torch._inductor code for {device}", vars(generator)
    if api := sys.modules.get("torch.distributed.tensor._api"):
        dispatcher = api.DTensor._op_dispatcher
        for name, table in (vars(dispatcher) | vars(dispatcher.sharding_propagator)).items():
            if isinstance(table, dict):
                yield f"DTensor {name}", table


def _python_kernels() -> list[object]:
    kernels: list[object] = []
    for packet in list(vars(torch.ops.aten).values()):
        if isinstance(packet, torch._ops.OpOverloadPacket):
            for overload in packet._dir:
                kernels += getattr(packet, overload).py_kernels.values()
    return kernels


def _pattern_functions() -> Iterator[object]:
    for graph_pass in _pattern_passes(len(sys.modules)):
        for entries in graph_pass.patterns.values():
            for entry in entries:
                yield from filter(callable, vars(entry).values())


@functools.lru_cache(maxsize=1)
def _pattern_passes(count: int) -> list[Any]:
    from torch._inductor.pattern_matcher import PatternMatcherPass

    def members(value: object) -> Iterable[object]:
        return value.values() if type(value) is dict else value if type(value) is list else [value]

    passes = {
        id(member): member
        for name, namespace in _modules(count)
        if name.startswith("torch._inductor.fx_passes")
        for value in list(namespace.values())
        for member in members(value)
        if type(member) is PatternMatcherPass
    }
    return list(passes.values())
