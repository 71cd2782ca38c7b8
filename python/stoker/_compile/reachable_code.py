"""Describes foreign code by all that it can reach, and by the installed packages that own it.

A package's files stand for its code. They do not show a function that the job has replaced, a
setting that it has changed, or an upgrade made after the import. So the functions and values that
the code names are described too, as they are in memory.
"""

from __future__ import annotations

import dis
import functools
import importlib.util
import logging
import re
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from stoker._compile import code_identity, installed_packages
from stoker._compile.description import Describer

# Code that has one of these names reads something that no key holds.
_UNSEEN_INPUTS = {"environ", "getenv", "open", "input", "globals", "eval", "exec", "__import__"}
# Any other module of the standard library may read a file, a variable, a clock or the like.
_PURE_MODULES = re.compile(
    r"_?(abc|bisect|builtins|cmath|collections|contextlib|contextvars|copy|dataclasses|enum"
    r"|fractions|functools|heapq|itertools|logging|math|numbers|operator|re|string|thread"
    r"|threading|types|typing|warnings|weakref)"
)
# The objects in which `torch.library` keeps what has been registered are from these modules.
_REGISTRY_MODULES = "torch._library."
# These of their attributes hold kernels for devices, which tracing runs only to fold a constant.
_DEVICE_KERNELS = {"_init_fn", "_backend_fns"}
# These attributes say only where an object came from, or are filled in by Python as it runs.
_BOOKKEEPING = {
    "source",
    "_abc_impl",
    "__slotnames__",
    "__annotations__",
    "__dict__",
    "__weakref__",
}
# Nothing in these can change what is traced.
_STATELESS = (logging.Logger, types.GetSetDescriptorType, types.MemberDescriptorType)
_PLAIN_DATA = (int, float, str, tuple, list, dict, set, type(None))
_WRAPPERS = (staticmethod, classmethod, property, functools._lru_cache_wrapper)


class ReachableCode(Describer):
    """`foreign_code` lists only the code that no installed package owns."""

    def __init__(self) -> None:
        super().__init__()
        self.packages: set[str] = set()
        """The name, version and digest of each package that owns some of the code."""
        self.operators: set[str] = set()
        """The custom operators that the code holds."""
        self.names: set[str] = set()
        """Every name of a global or an attribute in the code, and strings that could be one."""
        self._lines: list[str] = []
        self._pending: deque[tuple[Any, bool]] = deque()
        self._numbers: dict[tuple[int, bool], tuple[int, object]] = {}
        self._is_traced = True
        # The foreign modules that traced code can reach, each with the attributes described so far.
        self._modules: dict[types.ModuleType, set[str]] = {}

    def add(self, label: str, value: object, *, is_traced: bool = True) -> None:
        """Describes a value and all that it reaches. Of code that is not traced, only its owner."""
        self._is_traced = is_traced
        self._lines.append(f"{label}: {self._held_by_torch(value)}")
        while self._pending or self._add_attributes():
            while self._pending:
                part, self._is_traced = self._pending.popleft()
                self._lines.append(self._contents_of(part))

    def _add_attributes(self) -> bool:
        """Describes more of the modules that have been reached, and returns whether there was any.

        A module may be passed around, so any function might read it. It is therefore described by
        every attribute that any code names, and by all its plain data, whose name may be computed.
        """
        self._is_traced, count = True, len(self._lines)
        for module, described in list(self._modules.items()):
            for name, value in sorted(vars(module).items()):
                is_read = name in self.names or isinstance(value, _PLAIN_DATA)
                is_special = name.startswith("__") and name not in self.names
                if name not in described and (
                    name == "__getattr__" or (is_read and not is_special)
                ):
                    described.add(name)
                    self._lines.append(f"{module.__name__}.{name}: {self(value)}")
        return len(self._lines) > count

    def add_file(self, file: str) -> None:
        if package := installed_packages.identity(file):
            self.packages.add(package)
        else:
            self.foreign_code.append(f"{file}, which is in no installed package")

    def add_native(self, what: str) -> None:
        """Notes native code that tracing runs, which could read any variable, file or switch."""
        self.foreign_code.append(f"{what}, which is native code that tracing runs")

    @property
    def may_ask_for_rank(self) -> bool:
        return any("rank" in name or "world_size" in name for name in self.names)

    def digest(self) -> str:
        return code_identity.digest(repr(self._lines))

    def _tensor(self, tensor: Any) -> str:
        return super()._tensor(tensor) + self.contents(tensor)

    def _object(self, value: Any) -> str:
        if isinstance(value, code_identity.OPERATORS):
            if name := code_identity.foreign_operator_name(value):
                self.operators.add(name)
            return str(value)
        if isinstance(value, torch._ops._OpNamespace):
            self.names.add(value.name)
        if isinstance(value, types.ModuleType):
            self._add_module(value.__name__)
            if self._is_traced and _is_foreign_module(value):
                self._modules.setdefault(value, set())
                if type(value) is not types.ModuleType:  # Its values may be anywhere.
                    self._give_up(value)
            return value.__name__
        if isinstance(value, _STATELESS):
            return str(type(value))
        return self._later(value) if _holds_code(value) else super()._object(value)

    def _later(self, part: object) -> str:
        """Gives code a number, and describes it afterwards, since functions call each other."""
        key = id(part), self._is_traced
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers), part
            self._pending.append((part, self._is_traced))
        return f"code {self._numbers[key][0]}"

    def _held_by_torch(self, value: Any) -> str:
        """Follows torch's own wrappers to the code inside. Their other state does not matter."""
        if isinstance(value, dict):
            return self._held_by_torch(list(value.items()))
        if isinstance(value, list | tuple):
            return repr([self._held_by_torch(item) for item in value])
        is_known = isinstance(value, str | int | set | torch.dtype | torch._C.DispatchKey)
        if is_known or isinstance(value, code_identity.OPERATORS) or _holds_code(value):
            return self(value)
        return self(value) if code_identity.is_foreign(value) else type(value).__qualname__

    def _contents_of(self, part: Any) -> str:
        name = code_identity.name_of(part)
        if isinstance(part, types.FunctionType):
            return name + self._function(part)
        if isinstance(part, type):
            return name + self._class(part)
        if isinstance(part, types.BuiltinFunctionType):
            module = part.__module__ or "builtins"
            self._add_module(module)
            if self._is_traced and code_identity.is_foreign_module(module):
                self.add_native(name)
            # A method of an object, such as `settings.get`, reads that object.
            is_method = part.__module__ is None and not isinstance(part.__self__, type)
            return name + (self(part.__self__) if is_method else "")
        if isinstance(part, types.MethodType):
            return self([part.__func__, part.__self__])
        if isinstance(part, functools.partial):
            return self([part.func, part.args, part.keywords])
        if self._is_traced and _has_cached_results(part):
            self.foreign_code.append(f"{name}, which has cached results")
        if isinstance(part, _WRAPPERS):
            return self(part.fget if isinstance(part, property) else part.__wrapped__)
        if type(part).__module__.startswith(_REGISTRY_MODULES):
            return name + self._registry(part)
        return self(type(part)) + (self._state(part) if self._is_traced else "")

    def _registry(self, holder: object) -> str:
        is_traced, words = self._is_traced, []
        for name, value in vars(holder).items():
            if name not in _BOOKKEEPING:
                self._is_traced = is_traced and name not in _DEVICE_KERNELS
                words.append(f"{name}={self._held_by_torch(value)}")
        return repr(words)

    def _function(self, function: types.FunctionType) -> str:
        if not code_identity.is_foreign(function):
            self._add_module(function.__globals__.get("__name__", "builtins"))
            return self._held_by_torch(code_identity.closure_of(function))
        self._add_module(function.__globals__["__name__"])
        if not self._is_traced:
            return ""
        bodies = list(_bodies(function.__code__))
        names = sorted({name for body in bodies for name in body.co_names})
        texts = (each for body in bodies for each in body.co_consts if isinstance(each, str))
        self.names.update(names, filter(str.isidentifier, texts))
        if unseen := sorted(_UNSEEN_INPUTS.intersection(names)):
            self.foreign_code.append(f"{function.__qualname__}, which uses `{unseen[0]}`")
        values = [*code_identity.closure_of(function), *(function.__defaults__ or ())]
        values += (function.__kwdefaults__ or {}).values()
        for module in (name for body in bodies for name in _imports(body, function.__globals__)):
            self._add_module(module)
            if code_identity.is_foreign_module(module):
                values += [sys.modules.get(module), sys.modules.get(module.partition(".")[0])]
        values += [function.__globals__[name] for name in names if name in function.__globals__]
        return self([values, vars(function)])

    def _class(self, kind: type) -> str:
        members = {name: each for name, each in vars(kind).items() if name not in _BOOKKEEPING}
        self._add_module(kind.__module__)
        if not code_identity.is_foreign(kind):
            # `torch.library` makes a class for each gradient, which its module does not have.
            is_generated = kind.__module__.startswith(("torch._library", "torch.autograd.function"))
            return self._held_by_torch(members) if is_generated else ""
        return self([kind.__bases__, members]) if self._is_traced else ""

    def _add_module(self, name: str) -> None:
        if not code_identity.is_foreign_module(name):
            top = name.partition(".")[0]
            if (
                self._is_traced
                and top in sys.stdlib_module_names
                and not _PURE_MODULES.fullmatch(top)
            ):
                self.foreign_code.append(f"{name}, which may read what no key holds")
            return
        if file := getattr(sys.modules.get(name), "__file__", None):
            self.add_file(file)
            if self._is_traced and file.endswith(".so"):
                self.add_native(name)
        else:
            self.foreign_code.append(f"{name}, whose file is not known")


def _holds_code(value: object) -> bool:
    is_registry = type(value).__module__.startswith(_REGISTRY_MODULES)
    return callable(value) or isinstance(value, _WRAPPERS) or is_registry


def _has_cached_results(value: Any) -> bool:
    """The job may have changed an object that such a function of a package hands out."""
    if not isinstance(value, functools._lru_cache_wrapper):
        return False
    return bool(value.cache_info().currsize and code_identity.foreign_parts(value.__wrapped__))


def _is_foreign_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and code_identity.is_foreign_module(value.__name__)


def _bodies(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _bodies(constant)


def _imports(code: types.CodeType, scope: dict[str, Any]) -> Iterator[str]:
    """Yields the full name of each module that the code imports as it runs."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield importlib.util.resolve_name(
                "." * level.argval + step.argval, scope["__package__"]
            )
