"""The back end of PyTorch's remote caches."""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable

import torch

from stoker._compile._run_log import record
from stoker._errors import Error
from stoker._native import cache

_Fields = list[tuple[str, str]]


class GraphCache:
    """Bytes by key, for one kind of entry. Cache trouble is counted and never raised."""

    def __init__(self, kind: str, vector_isa: Callable[[], str | None]) -> None:
        self._kind = kind
        self._vector_isa = vector_isa

    def get(self, key: str) -> bytes | None:
        if (fields := self._fields(key)) is None:
            return None
        try:
            lookup = _client().get(self._name(fields), fields=fields)
        except Error:
            record(kind=self._kind, result="error")
            return None
        record(kind=self._kind, result=lookup.outcome.name.lower(), saved_seconds=lookup.cost)
        return lookup.value

    def put(self, key: str, data: bytes) -> None:
        if (fields := self._fields(key)) is None:
            return
        # The first autotune winner is everyone's. Other entries are put again only for a reason:
        # a profile grew, or a graph's guards no longer held.
        replace = self._kind != "autotune"
        # An autograd entry's time includes that of its FX graphs, which count for themselves.
        cost = json.loads(data).get("time_taken_ms", 0) / 1000 if self._kind == "fx-graph" else 0.0
        with contextlib.suppress(Error):
            _client().put(self._name(fields), data, fields=fields, replace=replace, cost=cost)

    def _fields(self, key: str) -> _Fields | None:
        if (isa := self._vector_isa()) is None:
            return None
        fields = [
            ("graph", key),
            ("torch", f"{torch.__version__} {torch.version.git_version}"),
            ("python", sys.implementation.cache_tag),
        ]
        if self._kind in ("fx-graph", "autograd"):
            fields += [
                ("machine", os.uname().machine),
                ("vector ISA", isa),
                ("threads", str(torch.get_num_threads())),
                ("toolchain", _toolchain()),
            ]
        return fields

    def _name(self, fields: _Fields) -> str:
        return f"torch/{self._kind}/{hashlib.sha256(json.dumps(fields).encode()).hexdigest()}"


@functools.cache
def _client() -> cache.Client:
    return cache.Client()


@functools.cache
def _toolchain() -> str:
    """Empty where there is no compiler, as on a node that runs only Triton kernels."""
    command = ["stoker-c++", "--stoker-toolchain-digest"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
