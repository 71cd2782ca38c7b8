"""How a model's arguments and results nest, read from PyTorch's JSON without PyTorch."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker._errors import InvalidArgument


@dataclass(frozen=True)
class TreeSpec:
    """One node of PyTorch's `TreeSpec`: a container of `children`, or a leaf if `kind` is None.

    `keys` is set for a dict, and for a class with named fields, which is passed as a dict too.
    """

    kind: str | None
    children: tuple[TreeSpec, ...] = ()
    keys: tuple[object, ...] | None = None

    @staticmethod
    def parse(text: bytes | str) -> TreeSpec:
        _, root = json.loads(text)
        return TreeSpec._of(root)

    @staticmethod
    def _of(node: dict[str, Any]) -> TreeSpec:
        children = tuple(map(TreeSpec._of, node["children_spec"]))
        return TreeSpec(node["type"], children, _keys_in(node["context"], len(children)))

    def walk(self) -> Iterator[TreeSpec]:
        yield self
        for child in self.children:
            yield from child.walk()

    def flatten(self, value: object, place: str) -> Iterator[object]:
        """Yields the leaves of `value`, which must nest like this. `place` names it in errors."""
        if self.kind is None:
            yield value
            return
        parts: list[tuple[object, object]]
        if self.keys is not None:
            if not isinstance(value, Mapping) or set(value) != set(self.keys):
                given = list(value) if isinstance(value, Mapping) else f"a {type(value).__name__}"
                raise InvalidArgument(f"{place} must have the keys {list(self.keys)}, not {given}")
            parts = [(key, value[key]) for key in self.keys]
        elif isinstance(value, Sequence) and len(value) == len(self.children):
            parts = list(enumerate(value))
        else:
            given = str(len(value)) if isinstance(value, Sequence) else f"a {type(value).__name__}"
            raise InvalidArgument(f"{place} must hold {len(self.children)} values, not {given}")
        for child, (key, part) in zip(self.children, parts, strict=True):
            yield from child.flatten(part, f"{place}[{key!r}]")

    def fill(self, leaves: Iterator[object]) -> object:
        """Builds a nested value from its leaves, as the inverse of `flatten`."""
        if self.kind is None:
            return next(leaves)
        parts = [child.fill(leaves) for child in self.children]
        if self.keys is not None:
            return dict(zip(self.keys, parts, strict=True))
        return parts if self.kind == "builtins.list" else tuple(parts)


def _keys_in(context: object, count: int) -> tuple[object, ...] | None:
    if not isinstance(context, str) or not context.startswith("["):
        return None
    keys = json.loads(context)
    if keys and isinstance(keys[0], list):  # A dataclass lists its set fields first.
        keys = keys[0]
    plain = len(keys) == count and all(isinstance(key, str | int) for key in keys)
    return tuple(keys) if plain else None
