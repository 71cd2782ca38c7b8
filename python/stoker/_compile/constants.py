"""Finds the constants in torch's compiler that a process has changed.

PyTorch's key has its sources as they are on disk, so it misses a limit or a list of operators that
a job has changed at run time. Keying on every constant would not do, because a process that
compiles imports more of torch than one that hits, and their keys would then differ. So each module
is copied as it is imported, and only what differs from its copy goes in the key.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils._ordered_set import OrderedSet

from stoker._compile import code_identity
from stoker._patches.import_hook import after_future_imports

_SCALARS = frozenset([bool, int, float, str, type(None), torch.dtype])
_MUTABLE = frozenset([list, set, dict, OrderedSet])
_CHANGING_METHODS = "add|append|clear|discard|extend|insert|pop|remove|setdefault|update"


class _Copy:
    """The names of a module or class, and the contents of its collections, as they once were."""

    def __init__(self, place: str, owner: type | types.ModuleType) -> None:
        self._place = place
        self._owner = owner
        self._values = dict(vars(owner))
        self._contents: dict[str, list[object]] = {}
        self.classes: dict[str, type] = {}
        """The classes that the module defines."""
        for name, value in self._values.items():
            if type(value) in _MUTABLE:
                # One that starts out empty is a cache or a registry. One that has been seen before
                # was imported from another module, which answers for it.
                if id(value) not in _collections and not name.startswith("__"):
                    _collections[id(value)] = value
                    if value:
                        self._contents[name] = _members(value)
            elif issubclass(type(value), type) and vars(value).get("__module__") == place:
                self.classes[name] = value

    def constants(self) -> Iterator[tuple[str, str]]:
        """Every constant's full name and present value."""
        for name, value in self._values.items():
            if not name.startswith("__") and (words := _words(value)) is not None:
                yield f"{self._place}.{name}", words

    def changes(self) -> Iterator[tuple[str, str]]:
        """The full name and present value of each constant that differs from the copy."""
        present = vars(self._owner)
        names = [
            name
            for name, members in self._contents.items()
            if not _are_identical(members, _members(self._values[name]))
        ]
        if not _are_identical(self._values.values(), present.values()):
            names += [k for k, v in present.copy().items() if self._values.get(k, self) is not v]
        for name in names:
            words = _words(present.get(name))
            if words is None or name.startswith("__") or not self._existed(name):
                continue
            if words != self._copied_words(name) and not _is_variable(self._owner, name):
                yield f"{self._place}.{name}", words

    def _existed(self, name: str) -> bool:
        """A name that is new changes nothing, unless it hides one that a class inherits."""
        bases = self._owner.__mro__[1:] if isinstance(self._owner, type) else ()
        return name in self._values or any(name in vars(base) for base in bases)

    def _copied_words(self, name: str) -> str | None:
        value = self._values.get(name, self)
        if name in self._contents:
            members = self._contents[name]
            middle = len(members) // 2
            is_dict = type(value) is dict
            pairs = zip(members[:middle], members[middle:], strict=False)
            value = dict(pairs) if is_dict else type(value)(members)
        return _words(value)


_copies: list[_Copy] = []
# Every collection that has been seen, by id. Holding it keeps that id unique.
_collections: dict[int, object] = {}
_facts_at_start: dict[str, str] = {}


@functools.cache
def watch() -> None:
    """Copies the compiler's modules, now and as more are imported.

    One that is imported already may have been changed, so all of its constants go in the key.
    """
    is_compilers = code_identity.COMPILER_MODULE.fullmatch
    for name, module in sys.modules.copy().items():
        if is_compilers(name) and isinstance(module, types.ModuleType):
            _copy(module)
    found = sorted(constant for copy in _copies for constant in copy.constants())
    _facts_at_start["constants at the start"] = code_identity.digest(repr(found))
    after_future_imports(is_compilers, _copy)


def facts() -> dict[str, str]:
    """What the key of a graph says about constants."""
    changes = {f"constant {name}": words for each in _copies[:] for name, words in each.changes()}
    return _facts_at_start | dict(sorted(changes.items()))


def _copy(module: types.ModuleType) -> None:
    # A config module's settings are switches, which are keyed by themselves.
    if not isinstance(module, torch.utils._config_module.ConfigModule):
        copy = _Copy(module.__name__, module)
        classes = [_Copy(f"{module.__name__}.{name}", each) for name, each in copy.classes.items()]
        _copies.extend([copy, *classes])


def _members(collection: Any) -> list[object]:
    """For a dict, its keys and then its values."""
    return [*collection, *collection.values()] if type(collection) is dict else list(collection)


def _are_identical(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _words(value: Any, depth: int = 4) -> str | None:
    """Returns None unless the value is a constant. A collection gives only its constant members."""
    kind = type(value)
    if kind is str and value.startswith("/"):  # Paths differ from node to node.
        return None
    if kind in _SCALARS:
        return repr(value)
    if issubclass(kind, code_identity.OPERATORS):
        return str(value)
    if depth == 0 or kind not in (tuple, frozenset, *_MUTABLE):
        return None
    if kind is dict:
        if "__builtins__" in value:  # It holds the globals of some code.
            return None
        items = [(key, _words(item, depth - 1)) for key, item in value.copy().items()]
        pairs = [(_words(key, depth - 1), words) for key, words in items if words]
        members = [f"{key}: {words}" for key, words in pairs if key]
    else:
        members = list(filter(None, (_words(member, depth - 1) for member in list(value))))
    return f"[{', '.join(sorted(members) if kind in (set, frozenset) else members)}]"


@functools.cache
def _is_variable(owner: type | types.ModuleType, name: str) -> bool:
    """Whether torch's own code changes it, as it does a counter or a registry.

    Such a value depends on what the process has compiled so far, and would make later graphs miss.
    """
    word = re.escape(name)
    changes = [rf"\b{word}(\.({_CHANGING_METHODS})\(|\[.*\] = )"]
    if isinstance(owner, type):
        changes.append(rf"\b(cls|[A-Z]\w*)\.{word} [-+|]?= ")
        modules = {each.__module__ for each in owner.__mro__}
    else:
        changes.append(rf"^\s*global .*\b{word}\b")
        modules = {owner.__name__}
    lines = (line for module in modules for line in _source_lines(module) if name in line)
    return any(map(re.compile("|".join(changes)).search, lines))


def _source_lines(module: str) -> list[str]:
    try:
        with open(inspect.getfile(sys.modules[module]), encoding="utf-8") as source:
            return source.readlines()
    except (KeyError, OSError, TypeError, ValueError):  # It is built in, or has no source here.
        return []
