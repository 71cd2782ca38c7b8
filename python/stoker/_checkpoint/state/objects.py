"""Tells the kinds of value in a state apart, and takes plain objects to pieces as pickle does."""

import contextlib
import copyreg
import dataclasses
import enum
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

from stoker import InvalidArgument

from .plain_data import held_containers, inner_containers

Path: TypeAlias = tuple[str | int, ...]

SCALARS = frozenset({int, float, str, bool, type(None)})
MAX_DEPTH = 100
# A container is walked once for each place where it stands, so even a small state can make a tree
# that would fill the memory.
MAX_NODES = 500_000

# Stands for a value that is not there, where None would be a value.
MISSING: Any = object()

_NEW_OBJECT = vars(copyreg)["__newobj__"]
_SLOT_NAMES = vars(copyreg)["_slotnames"]
_ATOMS = (type, types.ModuleType, types.FunctionType, enum.Enum, str, bytes, int, float)


def show(path: Path) -> str:
    """The path as messages and DCP keys spell it."""
    return ".".join(map(str, path)) or "the state"


def beside(path: Path, label: str) -> Path:
    """The path of something that is saved along with the value at `path`, but is not part of it."""
    return (*path[:-1], f"{path[-1] if path else ''}:{label}")


def class_name(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: a class that was never loaded has no instances."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_stateful(value: object) -> bool:
    if isinstance(value, torch.Generator):
        return True
    # A dict with attribute access may answer to any name, or raise KeyError.
    owner = type(value) if isinstance(value, dict) else value
    return (
        not isinstance(value, _ATOMS)
        and callable(getattr(owner, "state_dict", None))
        and callable(getattr(owner, "load_state_dict", None))
    )


def has_state_dict(value: object) -> bool:
    """As `is_stateful`, but by its class alone, so that no `__getattr__` of the object runs."""
    cls = type(value)
    return cls is torch.Generator or (
        hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    )


def is_module_state_dict(value: object) -> bool:
    return isinstance(value, OrderedDict) and "_metadata" in vars(value)


def is_array(value: object) -> bool:
    return is_instance(value, "numpy", "ndarray")


def get_state(stateful: Any) -> Any:
    if isinstance(stateful, torch.Generator):
        return stateful.get_state()
    return stateful.state_dict()


def set_state(stateful: Any, state: Any) -> None:
    if isinstance(stateful, torch.Generator):
        stateful.set_state(state)
    else:
        stateful.load_state_dict(state)


@contextlib.contextmanager
def asking_for_state(stateful: Any, path: Path) -> Iterator[None]:
    """Names the key in whatever the object's own saving code raises."""
    try:
        yield
    except Exception as error:
        raise InvalidArgument(
            f"{show(path)} ({type(stateful).__qualname__}) cannot be saved, since its state_dict "
            f"raised {error!r}; mend that, or leave it out of the state"
        ) from error


@contextlib.contextmanager
def loading_state(path: Path) -> Iterator[None]:
    """Names the key in whatever an object's own loading code raises."""
    try:
        yield
    except Exception as error:
        raise InvalidArgument(
            f"{show(path)} refused its saved state, so the state is only partly restored: "
            f"{type(error).__name__}: {error}"
        ) from error


def object_state(value: Any) -> Any:
    """What pickle would store for an object that it rebuilds from its class alone, or MISSING."""
    if isinstance(value, _ATOMS) or type(value).__module__.startswith(("numpy", "builtins")):
        return MISSING
    if type(value) is types.SimpleNamespace:
        return vars(value)
    try:
        reduced = value.__reduce_ex__(2)
    except Exception:  # The error comes again, and is reported, when it is pickled.
        return MISSING
    if isinstance(reduced, str) or reduced[:2] != (_NEW_OBJECT, (type(value),)):
        return MISSING
    if len(reduced) < 3 or reduced[2] is None or any(part is not None for part in reduced[3:]):
        return MISSING
    return reduced[2]


def set_object_state(value: Any, state: Any) -> None:
    """Undoes `object_state`, dropping attributes that were not saved."""
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    attributes = dict(attributes or {})
    # What a __getstate__ leaves out, such as an open file, is meant to stay.
    if getattr(type(value), "__getstate__", None) is getattr(object, "__getstate__", None):
        getattr(value, "__dict__", {}).clear()
        for name in _SLOT_NAMES(type(value)):
            if name not in slots and hasattr(value, name):
                object.__delattr__(value, name)
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        object.__setattr__(value, name, item)


def is_frozen(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and bool(
        getattr(value, "__dataclass_params__").frozen  # noqa: B009
    )


def contents(root: Any) -> Iterator[tuple[Path, Any]]:
    """Yields each value in `root` once, with its path.

    It leaves out scalars, and does not look inside tensors, stateful objects or long plain data.
    """
    seen: dict[int, Any] = {}
    stack: list[tuple[Path, Any]] = [((), root)]
    while stack:
        path, value = stack.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield path, value
        if isinstance(value, torch.Tensor) or is_stateful(value) or len(path) > MAX_DEPTH:
            continue
        if inner_containers(value) is not None:
            continue
        children: Iterable[tuple[Any, Any]]
        if isinstance(value, dict):
            children = value.items()
        elif isinstance(value, list | tuple | deque):
            if SCALARS.issuperset(map(type, value)):
                continue
            children = enumerate(value)
        else:
            if (state := object_state(value)) is not MISSING:
                stack.append((path, state))
            continue
        inner = [((*path, key), item) for key, item in children if type(item) not in SCALARS]
        stack.extend(reversed(inner))


def holds_live_state(root: Any) -> bool:
    """Whether there is a tensor or a stateful object anywhere in `root`."""
    return any(isinstance(value, torch.Tensor) or is_stateful(value) for _, value in contents(root))


def holds_stateful(root: Any) -> bool:
    return any(is_stateful(value) for _, value in contents(root))


def met_twice(root: Any) -> dict[int, Any]:
    """By identity, the objects that `root` refers to by more than one path."""
    seen: dict[int, Any] = {}
    twice = {}
    pending = [root]
    while pending:
        if id(value := pending.pop()) in seen:
            twice[id(value)] = value
            continue
        seen[id(value)] = value
        pending.extend(item for item in parts_of(value) or () if type(item) not in SCALARS)
    return twice


def parts_of(value: Any) -> list[Any] | None:
    """What a container or a plain object holds, or None for anything else.

    It leaves out the items of long plain data in which nothing is shared.
    """
    if held_containers(value) == set():
        return []
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | deque | set | frozenset):
        return list(value)
    return None if (state := object_state(value)) is MISSING else [state]


def is_atom(value: Any) -> bool:
    """Whether it has no parts, and nothing would change if each place that holds it had a copy."""
    return isinstance(value, _ATOMS)
