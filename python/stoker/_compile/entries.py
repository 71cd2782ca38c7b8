"""Reads and writes PyTorch's cache entries in Stoker's cache.

Trouble with the cache is counted in the run's report and never raised: the job compiles instead.
"""

from __future__ import annotations

import functools
import hashlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from stoker._compile.run_log import record
from stoker._errors import Error

if TYPE_CHECKING:
    from stoker._native import cache

Fields = Sequence[tuple[str, str]]

_MOST_VARIANTS = 8


class Entries:
    """Holds one kind of entry, as JSON by key. A key keeps its first value, unless `mutable`.

    `fields` say what a key was made of, for `stoker cache explain`.
    """

    def __init__(self, kind: str, *, mutable: bool = False) -> None:
        self._kind = kind
        self._mutable = mutable
        self.winner: bytes | None = None
        """If the last `put` lost to a value that was there already, that value."""

    def get(self, key: str, fields: Fields | None = None) -> bytes | None:
        found = _fetch(self._kind, key, [("key", key)] if fields is None else fields)
        if found.value is not None and not _is_json(found.value):
            found = _Found("miss")
        record(kind=self._kind, result=found.result)
        return found.value

    def put(self, key: str, data: bytes, fields: Fields | None = None) -> None:
        fields = [("key", key)] if fields is None else fields
        kept = _store(self._kind, key, data, fields, replace=self._mutable)
        if not _is_json(kept):
            kept = _store(self._kind, key, data, fields, replace=True)
        self.winner = None if kept == data else kept


class Graphs:
    """Holds compiled graphs. A key has one variant for each set of shape guards.

    PyTorch's remote caches keep only the latest, so a run that needs two would never hit both.
    """

    def __init__(self, kind: str, *, counts_time: bool) -> None:
        self._kind = kind
        self._counts_time = counts_time
        self._places: dict[str, _Place] = {}

    def variants(self, key: str, fields: Fields) -> Iterator[bytes]:
        """Yields each variant. The caller stops at one that fits, and that counts as a hit."""
        for number in range(_MOST_VARIANTS):
            found = _fetch(self._kind, f"{key}/{number}", _with_variant(fields, number))
            self._places[key] = _Place(number, fields, taken=found.value is not None)
            if found.value is None:
                record(kind=self._kind, result=found.result)
                return
            try:
                yield found.value
            except GeneratorExit:
                record(kind=self._kind, result="hit", saved_seconds=found.cost)
                raise
        record(kind=self._kind, result="miss")

    def get(self, key: str) -> bytes | None:
        return next(self.variants(key, []), None)

    def put(self, key: str, data: bytes) -> None:
        """Stores a variant where the key's last lookup ended.

        That is the first free place, or else the place of a variant that proved to be of no use.
        """
        place = self._places.get(key, _Place(0, [], taken=False))
        # PyTorch's own figure includes the builds of kernels, which report their savings apart.
        cost = max(time.thread_time() - place.since, 0.0) if self._counts_time else 0.0
        fields = _with_variant(place.fields, place.number)
        _store(self._kind, f"{key}/{place.number}", data, fields, replace=place.taken, cost=cost)
        if not place.taken and place.number + 1 < _MOST_VARIANTS:
            place.number += 1


@dataclass
class _Place:
    """The variant at which a key's last lookup ended, and the CPU time at which it did."""

    number: int
    fields: Fields
    taken: bool
    since: float = field(default_factory=time.thread_time)


@dataclass
class _Found:
    result: str
    value: bytes | None = None
    cost: float = 0.0


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except ValueError:
        return False
    return True


def _with_variant(fields: Fields, number: int) -> Fields:
    return [*fields, ("shape guards", f"variant {number + 1}")]


def _fetch(kind: str, key: str, fields: Fields) -> _Found:
    try:
        lookup = _client().get(_name(kind, key), fields=[*_versions(), *fields])
    except Error:
        return _Found("error")
    return _Found(lookup.outcome.name.lower(), lookup.value, lookup.cost)


def _store(
    kind: str, key: str, data: bytes, fields: Fields, *, replace: bool, cost: float = 0.0
) -> bytes:
    try:
        return _client().put(
            _name(kind, key), data, fields=[*_versions(), *fields], replace=replace, cost=cost
        )
    except Error:
        return data


def _name(kind: str, key: str) -> str:
    return f"torch/{kind}/{hashlib.sha256(json.dumps([_versions(), key]).encode()).hexdigest()}"


def _versions() -> Fields:
    return [
        ("torch", f"{torch.__version__} {torch.version.git_version}"),
        ("python", sys.implementation.cache_tag),
    ]


@functools.cache
def _client() -> cache.Client:
    from stoker._native import cache

    return cache.Client()
