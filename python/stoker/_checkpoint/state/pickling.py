"""Pickling the values that are not tensors, and unpickling only what is known to be harmless."""

import _compat_pickle
import collections
import datetime
import decimal
import enum
import fractions
import functools
import importlib
import io
import pathlib
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import _weights_only_unpickler

from .objects import SCALARS, class_name, contents, is_stateful
from .plain_data import NUMPY_SCALARS

_STORAGE_LOADER = "torch.storage:_load_from_bytes"
_ARRAY_LOADER = "_frombuffer"
_FUNCTION_TYPES = ("function", "builtin_function_or_method", "cython_function_or_method")

# Standard types whose constructors only build a value.
_PLAIN_TYPES = (
    *(bool, bytes, dict, float, frozenset, int, list, object, range, slice, str, tuple),
    *(collections.defaultdict, collections.deque, types.SimpleNamespace),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, pathlib.PosixPath, pathlib.PurePosixPath, uuid.UUID),
)


class UntrustedError(pickle.UnpicklingError):
    """A stored value names a class or function that may not be loaded."""


def dumps(value: Any) -> tuple[bytes, dict[str, Any]]:
    """The pickle of `value`, and the classes and functions that it names."""
    if _is_plain(value, 3):
        return pickle.dumps(value, 2), {}
    stream = io.BytesIO()
    pickler = Pickler(stream)
    pickler.dump(value)
    return stream.getvalue(), pickler.named


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) in SCALARS:
        return True
    if depth == 0 or type(value) not in (list, tuple):
        return False
    return SCALARS.issuperset(map(type, value)) or all(_is_plain(v, depth - 1) for v in value)


def _is_global(value: Any) -> bool:
    return isinstance(value, type) or type(value).__name__ in _FUNCTION_TYPES


class Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, 4)
        self.named: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if _is_global(value):
            self.named[class_name(value)] = value
        elif isinstance(value, enum.Enum):  # Some releases of Python would name `getattr`.
            return type(value), (value.value,)
        elif type(value).__module__ == "numpy":
            return _reduce_numpy(value)
        return NotImplemented


def _reduce_numpy(value: Any) -> Any:
    """Spells numbers and numeric arrays without dtype objects, whose state a file could forge."""
    numpy = sys.modules["numpy"]
    if type(value).__name__ in NUMPY_SCALARS:
        return type(value), (value.item(),)
    if type(value) is numpy.ndarray and value.dtype.kind in "biufc":
        order = "F" if value.flags.f_contiguous and not value.flags.c_contiguous else "C"
        data = bytearray(value.tobytes(order))
        return _array_loader(), (data, value.dtype.str, value.shape, order)
    return NotImplemented


@functools.cache
def _array_loader() -> Any:
    """The function with which NumPy's own pickles wrap a buffer. It refuses object arrays."""
    return importlib.import_module("numpy").zeros(1).__reduce_ex__(5)[0]


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


def _enum_member(owner: Any, name: str) -> enum.Enum:
    """Stands in for `getattr`, through which some releases of Python pickle an enum's member."""
    if not (isinstance(owner, enum.EnumMeta) and name in owner.__members__):
        raise UntrustedError(
            "it needs builtins.getattr; pass weights_only=False if you trust the checkpoint"
        )
    member: enum.Enum = owner[name]
    return member


@functools.cache
def _always_safe() -> dict[str, Any]:
    return {class_name(cls): cls for cls in _PLAIN_TYPES} | {_STORAGE_LOADER: _load_storage}


def safe_global(name: str) -> Any:
    """The class or function called `name` if any checkpoint may use it, otherwise None."""
    if name in _always_safe():
        return _always_safe()[name]
    module, _, attribute = name.partition(":")
    if module == "numpy" and attribute in NUMPY_SCALARS:
        return getattr(importlib.import_module("numpy"), attribute, None)
    if module.startswith("numpy.") and attribute == _ARRAY_LOADER:
        return _array_loader()
    dotted = f"{module}.{attribute}"
    found = _weights_only_unpickler._get_allowed_globals().get(dotted)
    if found is None:
        found = _weights_only_unpickler._get_user_allowed_globals().get(dotted)
    return found


def vouches_for_itself(name: str, value: Any) -> bool:
    """Whether a class or function may be loaded just because it is found in the state."""
    if isinstance(value, type):
        return value.__module__ != "builtins" or issubclass(value, BaseException)
    # NumPy's classes are rebuilt through private functions.
    module, _, function = name.partition(":")
    if module.startswith("numpy."):
        return function.startswith("_") or function == "scalar"
    return name == "copyreg:_reconstructor"


def classes_in(roots: Iterable[Any]) -> dict[str, Any]:
    """The classes of everything in `roots`, and what pickle needs to rebuild their instances."""
    found: dict[str, Any] = {}
    for root in roots:
        for _, value in contents(root):
            found[class_name(type(value))] = type(value)
            if isinstance(value, dict):
                found.update(_named_by([key for key in value if type(key) not in SCALARS]))
                if isinstance(value, collections.defaultdict):
                    found.update(_named_by(value.default_factory))
            elif isinstance(value, torch.nn.Module):
                found.update((class_name(type(sub)), type(sub)) for sub in value.modules())
            elif isinstance(value, torch.Tensor):
                if vars(value):
                    found.update(classes_in(vars(value).values()))
            elif not isinstance(value, list | tuple) and not is_stateful(value):
                found.update(_named_by(value))
    return {name: value for name, value in found.items() if vouches_for_itself(name, value)}


class _Discard(io.BytesIO):
    def write(self, data: Any) -> int:
        return len(data)


class _ClassFinder(Pickler):
    """Finds the classes that any pickler would name for a value, stock DCP's included."""

    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__ != "numpy" or isinstance(value, type):
            return super().reducer_override(value)
        if type(value).__name__ == "ndarray" and not value.dtype.hasobject:
            return sys.modules["numpy"].empty(0, value.dtype).__reduce__()
        return NotImplemented

    def persistent_id(self, value: Any) -> int | None:
        return 0 if isinstance(value, torch.Tensor) or is_stateful(value) else None


def _named_by(value: Any) -> dict[str, Any]:
    finder = _ClassFinder(_Discard())
    try:
        finder.dump(value)
    except Exception:  # The classes that were met before the failure still count.
        return finder.named
    return finder.named


class Trust:
    """Decides which classes one restore may unpickle.

    To search the state for classes is slow, so that is put off until a pickle names one.
    """

    remedy = (
        "is neither one of PyTorch's safe types nor a class found in the state; put an instance in "
        "the state"
    )

    def __init__(self, weights_only: bool) -> None:
        self.weights_only = weights_only
        self._unsearched: list[Any] = []
        self._unasked: list[Callable[[], Any]] = []
        self._classes: dict[str, Any] = {}

    def vouch(self, template: Any) -> None:
        """Allows the classes that are found in `template`."""
        self._unsearched.append(template)

    def vouch_if_needed(self, get_template: Callable[[], Any]) -> None:
        """As `vouch`, but calls `get_template`, which runs the user's code, only if need be."""
        self._unasked.append(get_template)

    def classes(self) -> dict[str, Any]:
        self._classes.update(classes_in(self._unsearched))
        self._unsearched.clear()
        return self._classes

    def _in_state(self, name: str) -> Any:
        while name not in self.classes() and self._unasked:
            self.vouch(self._unasked.pop()())
        return self._classes.get(name)

    def find(self, name: str) -> Any:
        if self.weights_only:
            found = _enum_member if name == "builtins:getattr" else safe_global(name)
            if found is None:
                found = self._in_state(name)
            if found is None:
                raise UntrustedError(
                    f"it needs {name.replace(':', '.')}, which {self.remedy}, or pass "
                    "weights_only=False if you trust the checkpoint"
                )
            return found
        module, _, attribute = name.partition(":")
        if "<locals>" in attribute and (found := self._in_state(name)) is not None:
            return found
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))

    def loads(self, data: bytes) -> Any:
        if not self.weights_only:
            return pickle.loads(data)
        try:
            return _PlainUnpickler(io.BytesIO(data)).load()
        except UntrustedError:
            return restricted_loads(data, self.find)

    def load_archive(self, stream: io.BytesIO) -> Any:
        """Loads what `torch.save` wrote, under the same rule as `loads`."""
        module: Any = pickle
        if self.weights_only:
            _refuse_torchscript(stream)
            unpickler = type("Unpickler", (_GuardedUnpickler,), {"find": staticmethod(self.find)})
            module = types.SimpleNamespace(
                __name__="stoker",
                Unpickler=unpickler,
                load=lambda file, **options: unpickler(file, **options).load(),
            )
        return torch.load(stream, map_location="cpu", pickle_module=module, weights_only=False)


def _refuse_torchscript(stream: io.BytesIO) -> None:
    """`torch.load` hands such an archive to TorchScript, which runs the code in it."""
    if torch.serialization._is_zipfile(stream):
        records = torch._C.PyTorchFileReader(stream).get_all_records()
        stream.seek(0)
        if "constants.pkl" in records:
            raise UntrustedError(
                "it is a TorchScript program; pass weights_only=False if you trust the checkpoint"
            )


class _PlainUnpickler(pickle.Unpickler):
    """The fast way to load a pickle that names no class or function."""

    def find_class(self, module: str, name: str) -> Any:
        raise UntrustedError(name)


class _GuardedUnpickler(pickle._Unpickler):
    """Python's own unpickler, with the instructions that a hostile file could misuse replaced.

    The faster C unpickler cannot be guarded so. It would set attributes of an allowed class, and
    clear gigabytes of memory for one damaged index.
    """

    find: Callable[[str], Any]
    stack: list[Any]
    dispatch = pickle._Unpickler.dispatch.copy()

    def find_class(self, module: str, name: str) -> Any:
        # Protocol 2 spells some names as Python 2 did.
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        if module in ("__builtin__", "copy_reg"):
            module = _compat_pickle.IMPORT_MAPPING[module]
        return self.find(f"{module}:{name}")

    def _load_build(self: Any) -> None:
        if _is_global(self.stack[-2]):
            raise UntrustedError("it tries to change a class or function")
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)

    def _load_bytearray(self: Any) -> None:
        """Takes no more memory than the pickle has bytes, whatever length it states."""
        self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch[pickle.BUILD[0]] = _load_build
    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray


def restricted_loads(
    data: bytes, find: Callable[[str], Any], persistent: Callable[[Any], Any] | None = None
) -> Any:
    """Unpickles `data`, with `find` as the only source of classes and functions."""
    unpickler = _GuardedUnpickler(io.BytesIO(data))
    unpickler.find = find
    if persistent is not None:
        unpickler.persistent_load = persistent  # type: ignore[method-assign,assignment]
    return unpickler.load()
