"""Matches what is neither a tensor nor taken apart: pickles, large arrays and byte strings."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from stoker import OutOfMemory
from stoker._checkpoint.state import buffers
from stoker._checkpoint.state.objects import (
    MISSING,
    SCALARS,
    Path,
    class_name,
    holds_live_state,
    holds_stateful,
    show,
)
from stoker._checkpoint.state.plain_data import dicts_and_lists, items_of

from .scope import Build, Scope, constant
from .tree import Branch, LoadedValue, Node, Place, SavedTensor, SavedValue

if TYPE_CHECKING:
    from .matcher import Matcher


def describe(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else f"a {type(value).__qualname__}"


def pickled(matcher: Matcher, node: SavedValue, template: Any, path: Path, scope: Scope) -> Build:
    value = node.value if isinstance(node, LoadedValue) else matcher.load(node, path)
    is_bulk = node.links is not None and value is not MISSING
    if is_bulk and scope.in_place and _lays_out_live_state(template, value):
        build = matcher.plain(_taken_apart(node, value), template, path, scope)
    else:
        build = _put(matcher, value, template, path, scope, is_bulk)
    if node.links is None or value is MISSING or isinstance(node, LoadedValue):
        return build
    own = matcher.bulk_values[path] = Places(value)
    links = []
    try:
        for place, other_path, other_place in node.links:
            if other_place is None:
                links.append((own.find(place), other_path, MISSING))
            elif other_path in matcher.bulk_values and other_path != path:
                container, key = matcher.bulk_values[other_path].find(other_place)
                links.append((own.find(place), other_path, container[key]))
    except (LookupError, TypeError):
        return matcher.problem(path, "its saved links do not fit its saved value")

    def build_with_links() -> Any:
        for (container, key), other_path, part in links:
            whole = matcher.build_at(other_path)
            shared = whole if part is MISSING else matcher.refiller.stand_in(part)
            if shared is not MISSING:
                container[key] = shared
                matcher.refiller.keep_as_it_is(shared)
        return build()

    return build_with_links


def _lays_out_live_state(template: Any, value: Any) -> bool:
    is_alike = any(isinstance(value, kind) and isinstance(template, kind) for kind in (dict, list))
    return is_alike and holds_live_state(template)


def _taken_apart(node: SavedValue, value: Any) -> Branch:
    """The node that a shorter dict or list would have had, so that its keys are checked alike."""
    items: list[Node] = [
        LoadedValue(node.key, node.rank, links=(), value=item) for item in items_of(value)
    ]
    cls = None if type(value) in (dict, list) else class_name(type(value))
    if isinstance(value, list):
        return Branch("list", items, cls)
    return Branch("dict", items, cls, list(value))


class Places:
    """Finds the places in an unpickled bulk value that links refer to."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._keys: dict[int, Any] = {}

    @functools.cached_property
    def _containers(self) -> list[Any]:
        return dicts_and_lists(self._value)

    def find(self, place: Place) -> tuple[Any, Any]:
        """The container at `place`, and the key in it."""
        number, position = place
        container = self._containers[number]
        if number not in self._keys:
            is_dict = isinstance(container, dict)
            self._keys[number] = list(container) if is_dict else range(len(container))
        return container, self._keys[number][position]


def buffer(matcher: Matcher, node: Branch, template: Any, path: Path, scope: Scope) -> Build:
    """Matches a large array or byte string. It is read into the template if that fits."""
    (saved,), (type_name, order) = node.children, node.about
    assert isinstance(saved, SavedTensor)
    fits = buffers.can_take(template, type_name, saved.shape)
    if fits and matcher.may_refill(template, path, scope):
        return matcher.destinations.fill_buffer(saved, template, path)
    try:
        value = buffers.empty(type_name, saved.shape, order)
    except MemoryError as error:
        raise OutOfMemory(f"{show(path)} cannot be given memory: {error}") from error
    matcher.destinations.add_buffer(saved, value)
    return _put(matcher, value, template, path, scope)


def _put(
    matcher: Matcher, value: Any, template: Any, path: Path, scope: Scope, is_bulk: bool = False
) -> Build:
    """Gives the template the contents of a private copy, or puts that in its place."""
    if value is MISSING or type(template) in SCALARS or template is MISSING:
        return constant(value)
    is_weight = isinstance(template, torch.Tensor) and scope.strict and template.ndim > 0
    if (is_weight and value is not None) or (scope.in_place and holds_stateful(template)):
        return matcher.problem(
            path, f"{describe(value)} in the checkpoint, but {describe(template)} in the state"
        )
    if scope.in_place:
        return lambda: matcher.refiller.refill(template, value, path, is_bulk)
    return constant(value)
