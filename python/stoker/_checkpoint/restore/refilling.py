"""Copies unpickled values into the state's own objects, so that references to those stay valid."""

import copy
import pickle
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container
from typing import Any

from stoker._checkpoint.state.objects import (
    MISSING,
    SCALARS,
    Path,
    is_array,
    is_frozen,
    is_instance,
    met_twice,
    object_state,
    set_object_state,
)
from stoker._checkpoint.state.plain_data import DICTS, dicts_and_lists, held_containers

from .array_memory import ArrayMemory
from .fill_policy import FillPolicy

# Objects of these packages look mutable to pickle, but are hashed and shared as values.
_IMMUTABLE_MODULES = frozenset({"uuid", "torch"})


class Refiller:
    """The refills of one restore. `taken` has the identities of objects that others will fill."""

    def __init__(self, taken: Container[int], policy: FillPolicy, arrays: ArrayMemory) -> None:
        self._taken = taken
        self._policy = policy
        self._arrays = arrays
        self._filled: dict[int, Any] = {}
        self._shared: dict[int, Any] = {}
        self._linked: dict[int, Any] = {}
        # By identity, each part of a bulk value that has filled an object, and that object.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._is_bulk = False

    def keep_as_it_is(self, value: Any) -> None:
        """Has `value` put in the state itself, since several parts of the state share it."""
        self._linked[id(value)] = value

    def stand_in(self, value: Any) -> Any:
        """What the state has for a part of a bulk value: the object that it filled, or itself."""
        return self._stand_ins.get(id(value), (None, value))[1]

    def refill(self, target: Any, value: Any, path: Path, is_bulk: bool = False) -> Any:
        """Makes `target` equal to `value` and returns it, or returns `value` if it cannot.

        A bulk value's parts are filled as if each had been saved by itself, even if it holds them
        twice.
        """
        self._shared = met_twice(value) if type(target) is type(value) else {}
        self._is_bulk = is_bulk
        result = self._refill(target, value, path)
        if is_bulk and not self._shared.keys().isdisjoint(self._stand_ins):
            self._put_stand_ins(result)
        return result

    def _put_stand_ins(self, root: Any) -> None:
        """Reaches the places for which the state had nothing to fill."""
        for container in dicts_and_lists(root) if isinstance(root, dict | list) else ():
            items = container.items() if isinstance(container, dict) else enumerate(container)
            for key, item in [each for each in items if id(each[1]) in self._stand_ins]:
                container[key] = self.stand_in(item)

    def _refill(self, target: Any, value: Any, path: Path) -> Any:
        if type(target) is not type(value) or type(value) in SCALARS or target is value:
            return value
        # What the copy refers to twice must stay one object.
        if id(value) in self._stand_ins:
            return self.stand_in(value)
        is_shared = id(value) in self._shared and not self._is_bulk
        if is_shared or id(value) in self._linked:
            return value
        if id(target) in self._taken:
            self._arrays.check_replaceable(target, value, path)
            return value
        if type(value) is tuple:
            return tuple(self._items(target, value, path))
        if self._is_bulk:
            self._stand_ins[id(value)] = value, value  # This ends a cycle.
        result = self._fill_or_replace(target, value, path)
        if self._is_bulk:
            self._stand_ins[id(value)] = value, result
        return result

    def _fill_or_replace(self, target: Any, value: Any, path: Path) -> Any:
        if self._policy.replaces(path):
            # What the run carried over from the old value into the new one is still filled.
            if type(value) in (list, deque) or _is_bare_dict(value) or _has_only_attributes(value):
                self._change(value, target, value, path)
            return value
        if id(target) in self._filled:
            if _pickles_alike(target, value):
                return target
            self._arrays.check_replaceable(target, value, path)
            return value
        if not self._change(target, target, value, path):
            return value
        self._filled[id(target)] = target
        return copy.deepcopy(target) if self._policy.copies(path) else target

    def _items(self, own: Any, values: Any, path: Path) -> list[Any]:
        if SCALARS.issuperset(map(type, own)) or held_containers(own) == set():
            return list(values)
        pairs = enumerate(zip(own, values, strict=False))
        items = [self._refill(old, new, (*path, at)) for at, (old, new) in pairs]
        return items + list(values)[len(items) :]

    def _entries(self, own: Any, values: dict[Any, Any], path: Path) -> dict[Any, Any]:
        if not own or held_containers(own) == set():
            return dict(values)
        return {
            key: self._refill(own.get(key), item, (*path, str(key))) for key, item in values.items()
        }

    def _change(self, target: Any, own: Any, value: Any, path: Path) -> bool:
        """Gives `target` the contents of `value`, in the objects that `own` holds where it can."""
        if type(target) is list or (self._is_bulk and isinstance(target, list)):
            list.__init__(target, self._items(own, value, path))
            getattr(target, "__dict__", {}).update(getattr(value, "__dict__", {}))
        elif type(target) is deque and target.maxlen == value.maxlen:
            items = self._items(own, value, path)
            target.clear()
            target.extend(items)
        elif type(target) is set or _is_bare_dict(value):
            entries = value if type(target) is set else self._entries(own, value, path)
            if type(target) is defaultdict:
                target.default_factory = value.default_factory or own.default_factory
            target.clear()
            target.update(entries)
        elif self._is_bulk and isinstance(target, dict):
            self._change_subclass(target, own, value, path)
        elif type(target) is bytearray:
            return self._arrays.fill(target, value, path)
        elif type(target) is random.Random:
            target.setstate(value.getstate())
        elif type(target).__module__.startswith("numpy"):
            if is_array(target):
                fits = (target.shape, target.dtype) == (value.shape, value.dtype)
                return fits and target.flags.writeable and self._arrays.fill(target, value, path)
            return _change_generator(target, value)
        elif is_frozen(target) or type(target).__module__.partition(".")[0] in _IMMUTABLE_MODULES:
            return False
        elif (state := object_state(value)) is not MISSING:
            if type(state) is dict and type(attributes := object_state(own)) is dict:
                state = self._entries(attributes, state, path)
            set_object_state(target, state)
        else:
            return False
        return True

    def _change_subclass(self, target: Any, own: Any, value: Any, path: Path) -> None:
        """Fills a dict of any class, without calling that class's own methods."""
        entries = self._entries(own, value, path)
        attributes = self._entries(
            getattr(own, "__dict__", {}), getattr(value, "__dict__", {}), (*path, "__dict__")
        )
        base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        base.clear(target)
        for key, item in entries.items():
            base.__setitem__(target, key, item)
        for name, item in attributes.items():
            object.__setattr__(target, name, item)


def _is_bare_dict(value: Any) -> bool:
    return type(value) in DICTS and not getattr(value, "__dict__", None)


def _has_only_attributes(value: Any) -> bool:
    return not hasattr(type(value), "__setstate__") and type(object_state(value)) is dict


def _change_generator(target: Any, value: Any) -> bool:
    if is_instance(target, "numpy.random", "Generator"):
        if type(target.bit_generator) is not type(value.bit_generator):
            return False
        target.bit_generator.__setstate__(value.bit_generator.__getstate__())
    elif is_instance(target, "numpy.random", "RandomState"):
        target.set_state(value.get_state(legacy=False))
    else:
        return False
    return True


def _pickles_alike(a: Any, b: Any) -> bool:
    try:
        return pickle.dumps(a) == pickle.dumps(b)
    except Exception:  # It has kept something that was never saved.
        return False
