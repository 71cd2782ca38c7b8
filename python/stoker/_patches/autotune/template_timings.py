"""Shares the timings by which `max-autotune` chooses among an operator's templates.

PyTorch keeps them only locally. With the first timings shared, a new node times nothing, and every
node makes the same choice.
"""

import json
from typing import Any

import torch

from stoker._compile import graph_key, kernel_source, toolchain
from stoker._compile.entries import Entries
from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__, tested_with="torch 2.14", without_it="does not share the timings of max-autotune"
)


@PATCH.installer("torch._inductor.codecache")
def install(codecache: Any) -> None:
    cache = codecache.PersistentCache
    lookup = expect(cache.lookup, "self", "choices", "op", "inputs", "benchmark")

    def shared_lookup(
        self: Any, choices: Any, op: str, inputs: str, benchmark: Any, *rest: Any, **named: Any
    ) -> Any:
        fields = None
        with PATCH.guard():
            fields = _key_fields(self, choices, op, inputs, [*rest, *named.values()])
        if fields is None:
            return lookup(self, choices, op, inputs, benchmark, *rest, **named)
        entries, key = Entries("timings"), json.dumps(fields)
        if (first := entries.get(key, fields)) is None:
            timings = lookup(self, choices, op, inputs, benchmark, *rest, **named)
            if len(timings) < len(choices) or min(timings.values()) == float("inf"):
                return timings  # Some choice was not timed, or every one failed.
            entries.put(key, json.dumps([timings[choice] for choice in choices]).encode(), fields)
            if (first := entries.winner) is None:
                return timings
        return dict(zip(choices, json.loads(first), strict=True))

    cache.lookup = shared_lookup


def _key_fields(
    cache: Any, choices: Any, op: str, inputs: str, hints: list[object]
) -> list[tuple[str, str]] | None:
    """Returns None if these timings are not to be shared."""
    config = torch._inductor.config
    if not PATCH.is_on() or not choices or config.force_disable_caches:
        return None
    # Ranks time a collective together, so one that hit would leave the others waiting.
    has_collective = any("c10d" in getattr(getattr(c, "gm", None), "code", "") for c in choices)
    if has_collective or not config.autotune_remote_cache:
        return None
    return [
        ("operator", op),
        ("inputs", f"{inputs} {[hint for hint in hints if hint is not None]}"),
        ("precision", torch.get_float32_matmul_precision()),
        ("device", json.dumps(cache.system)),
        ("tag", torch.compiler.config.cache_key_tag),
        *(graph_key.processor(toolchain.vector_isa).items() if "cpu" in inputs else ()),
        *(("choice", _name(choice)) for choice in choices),
    ]


def _name(choice: Any) -> str:
    """PyTorch names a Triton template by a hash of its text, which holds the GPU's index."""
    name: str = choice.hash_key()
    request: Any = getattr(choice, "bmreq", None)
    if hasattr(request, "module_path") and (digest := kernel_source.digest(request.module_path)):
        return name.replace(request.module_cache_key, f"{digest} {choice.description}")
    return name
