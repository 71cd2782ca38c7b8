"""Reads the state tree that one rank stored, and checks the type of every field in it."""

import json
from collections.abc import Callable
from typing import Any

import torch

from stoker import Corrupt, Unsupported
from stoker._checkpoint.restore.tree import (
    Branch,
    Group,
    Node,
    SavedOptimizer,
    SavedTensor,
    SavedValue,
    entries_of,
)
from stoker._checkpoint.save.layout import TREE_VERSION
from stoker._checkpoint.state import buffers
from stoker._checkpoint.state.changes import Changes

_Check = Callable[[Any], bool]
_LARGEST_COUNT = 1 << 50


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= _LARGEST_COUNT


def _is_text(value: Any) -> bool:
    return type(value) is str


def _is_flag(value: Any) -> bool:
    return type(value) is bool


def _is_name(value: Any) -> bool:
    return type(value) in (str, int)


def _is_device(value: Any) -> bool:
    try:
        return _is_text(value) and torch.device(value) is not None
    except (RuntimeError, ValueError):
        return False


def _list_of(check: _Check) -> _Check:
    return lambda value: type(value) is list and all(map(check, value))


def _optional(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _row(*checks: _Check) -> _Check:
    return lambda value: (
        type(value) is list
        and len(value) == len(checks)
        and all(check(item) for check, item in zip(checks, value, strict=True))
    )


_is_shape = _list_of(_is_count)
_is_place = _row(_is_count, _is_count)
_is_link = _row(_is_place, _list_of(_is_name), _optional(_is_place))
_TENSOR_FIELDS: dict[str, _Check] = {
    "holder": _is_count,
    "storage": _is_text,
    "offset": _is_count,
    "strides": _is_shape,
    "parameter": _is_flag,
    "requires_grad": _is_flag,
    "whole": _is_shape,
    "own": _list_of(_row(_is_text, _is_shape)),
}
_SPECIAL_TENSOR_FIELDS: dict[str, _Check] = {
    "kind": _is_text,
    "dtype": _is_text,
    "shape": _optional(_is_shape),
    "device": _is_device,
    "requires_grad": _is_flag,
    "parameter": _is_flag,
}


def parse(
    structure: bytes, rank: int, describe: Callable[[str, int], SavedTensor], where: str
) -> tuple[Node, Changes | None]:
    """`describe` looks a tensor up by its key and rank. `where` names the checkpoint."""
    try:
        stored = json.loads(structure)
        _require(_is_count(stored["version"]), "version", stored["version"])
        if stored["version"] > TREE_VERSION:
            raise Unsupported(
                f"{where} has a state tree of version {stored['version']}, and this Stoker reads "
                f"up to {TREE_VERSION}; upgrade Stoker"
            )
        changes = _changes(stored["changes"]) if "changes" in stored else None
        return _Parser(stored, rank, describe).node(stored["tree"]), changes
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Corrupt(f"the state tree of rank {rank} in {where} is damaged: {error!r}") from error


def _require(holds: object, what: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"bad {what}: {str(value)[:80]}")


def _changes(stored: Any) -> Changes:
    is_path = _list_of(_is_name)
    lists = [stored[field] for field in ("replaced", "copied", "doubtful", "optional")]
    _require(_list_of(_list_of(is_path))(lists), "changes", stored)
    _require(_is_flag(stored["from_restore"]), "changes", stored)
    _require(_list_of(_row(is_path, _is_count))(stored["views"]), "views", stored)
    replaced, copied, doubtful, optional = (list(map(tuple, paths)) for paths in lists)
    views = [(tuple(path), offset) for path, offset in stored["views"]]
    return Changes(stored["from_restore"], replaced, copied, doubtful, optional, views)


class _Parser:
    def __init__(self, stored: Any, rank: int, describe: Callable[[str, int], SavedTensor]) -> None:
        self._tensors, self._values = stored["tensors"], stored["values"]
        _require(type(self._tensors) is list, "list of tensors", self._tensors)
        _require(_list_of(_is_text)(self._values), "list of values", self._values)
        self._rank = rank
        self._describe = describe

    def _tensor(self, index: Any) -> SavedTensor:
        _require(_is_count(index), "tensor number", index)
        described = self._tensors[index]
        if type(described) is str:
            return self._describe(described, self._rank)
        key, about = described
        _require(_is_text(key) and type(about) is dict, "tensor", described)
        for field, value in about.items():
            _require(_TENSOR_FIELDS[field](value), field, value)
        if "own" in about:
            saved = self._own_pieces(key, about)
        else:
            saved = self._describe(key, about.get("holder", self._rank))
        saved.about = about
        strides = about.get("strides")
        _require(strides is None or len(strides) == len(saved.shape), "strides", strides)
        _require("offset" not in about or {"storage", "strides"} <= about.keys(), "view", about)
        return saved

    def _own_pieces(self, key: str, about: dict[str, Any]) -> SavedTensor:
        """A sharded tensor of which this rank stored pieces that differed from their replicas."""
        shape = tuple(about["whole"])
        pieces = [(self._describe(name, self._rank), tuple(at)) for name, at in about["own"]]
        first = pieces[0][0]
        for piece, offsets in pieces:
            sides = zip(offsets, piece.shape, shape, strict=True)
            inside = all(at + size <= whole for at, size, whole in sides)
            _require(inside and piece.dtype == first.dtype, "piece", piece.key)
        rank = about.get("holder", self._rank)
        return SavedTensor(key, rank, first.dtype, shape, first.device, own_pieces=pieces)

    def _value(self, index: Any) -> SavedValue:
        _require(_is_count(index), "value number", index)
        return SavedValue(self._values[index], self._rank)

    def _dict_node(self, stored: Any) -> Branch:
        node = self.node(stored)
        _require(isinstance(node, Branch) and node.kind == "dict", "dict", stored)
        assert isinstance(node, Branch)
        return node

    def node(self, stored: Any) -> Node:
        if type(stored) is int:
            return self._tensor(stored)
        match stored:
            case ["value", index]:
                return self._value(index)
            case ["bulk", index, bool(is_dict), links] if _list_of(_is_link)(links):
                value = self._value(index)
                value.links = [(own, tuple(path), other) for own, path, other in links]
                value.is_bulk_dict = is_dict
                return value
            case ["buffer", index, str(type_name), "C" | "F" as order]:
                saved = self._tensor(index)
                _require(buffers.describes(type_name, saved.dtype, saved.shape), "buffer", stored)
                return Branch("buffer", [saved], about=(type_name, order))
            case ["dict", str() | None as cls, keys, list(children), list() | None as more]:
                return self._dict(cls, keys, children, more)
            case [
                "list" | "tuple" | "deque" as kind,
                str() | None as cls,
                list(children),
                maxlen,
                *attributes,
            ] if maxlen is None or _is_count(maxlen):
                extras = self._dict_node(attributes[0]) if attributes else None
                return Branch(kind, list(map(self.node, children)), cls, None, maxlen, extras)
            case ["module" | "stateful" as kind, inner]:
                return Branch(kind, [self.node(inner)])
            case ["module", inner, blank]:
                return Branch("module", [self.node(inner)], extras=self._value(blank))
            case ["stateful", inner, str(cls), *generators]:
                extras = self._dict_node(generators[0]) if generators else None
                return Branch("stateful", [self.node(inner)], cls, extras=extras)
            case ["added", ["module" | "stateful", *_] as inner]:
                added = self.node(inner)
                assert isinstance(added, Branch)
                added.about = "added"
                return added
            case ["object", str(cls), inner]:
                return Branch("object", [self.node(inner)], cls)
            case ["same", path, inner] if _list_of(_is_name)(path):
                return Branch("same", [self.node(inner)], about=tuple(path))
            case ["sharded", index, dimensions]:
                saved = self._tensor(index)
                ndim = len(saved.shape)
                is_axis = _optional(lambda axis: type(axis) is int and -ndim <= axis < ndim)
                _require(_optional(_list_of(is_axis))(dimensions), "sharding", dimensions)
                saved.about = {**saved.about, "sharded": dimensions}
                return saved
            case ["attributed", tensor, attributes]:
                return Branch("attributed", [self.node(tensor), self._dict_node(attributes)])
            case ["composite", dict(about), parts]:
                _check_special_tensor(about)
                return Branch("composite", [self._dict_node(parts)], about=about)
            case ["subclass", {"class": str(cls), "shape": list()} as about, data, attributes]:
                _check_special_tensor(about)
                inner = [self.node(attributes), *([] if data is None else [self.node(data)])]
                return Branch("subclass", inner, cls, about=about)
            case ["optimizer", body, str(prefix), groups, params]:
                return _optimizer(self._dict_node(body), prefix, groups, params)
            case ["optimizer", body, str(prefix), groups, params, str(cls), bool(sharded)]:
                optimizer = _optimizer(self._dict_node(body), prefix, groups, params)
                optimizer.cls, optimizer.sharded = cls, sharded
                return optimizer
        raise ValueError(f"unknown node: {str(stored)[:80]}")

    def _dict(self, cls: str | None, keys: Any, children: list[Any], extras: Any) -> Branch:
        versions, attributes = extras or (None, None)
        if versions is not None:
            are_numbers = type(versions) is dict and set(map(type, versions.values())) <= {int}
            _require(are_numbers, "layer versions", versions)
        if type(keys) is list:
            are_keys = set(map(type, keys)) <= {str, int, type(None)}
            _require(are_keys and len(keys) == len(children), "keys", keys)
        else:
            keys = self._value(keys["value"])
        extras = None if attributes is None else self._dict_node(attributes)
        return Branch("dict", list(map(self.node, children)), cls, keys, versions, extras)


def _check_special_tensor(about: dict[str, Any]) -> None:
    for field, check in _SPECIAL_TENSOR_FIELDS.items():
        _require(check(about[field]), field, about[field])


def _optimizer(body: Branch, prefix: str, groups: Any, params: Any) -> SavedOptimizer:
    _require(_list_of(_list_of(_is_name))(groups), "parameter names", groups)
    for shape, dtype, device in params:
        _require(type(shape) is list and type(dtype) is type(device) is str, "parameter", shape)
    parts = entries_of(body)
    settings = parts["param_groups"]
    children = settings.children if isinstance(settings, Branch) else []
    _require(len(children) == len(groups), "parameter groups", groups)
    full = {name: prefix + name for group in groups for name in group if isinstance(name, str)}
    names = [[full.get(name, name) for name in group] for group in groups]
    return SavedOptimizer(
        body,
        {full.get(name, name): node for name, node in entries_of(parts["state"]).items()},
        list(map(Group, names, children, range(len(names)))),
        dict(zip((name for group in names for name in group), map(tuple, params), strict=True)),
    )
