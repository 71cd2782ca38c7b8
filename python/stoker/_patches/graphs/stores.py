"""Drops an entry if compiling it assumed something that neither its key nor its guards say.

`Assumptions`, in `_compile/graph_key.py`, says how that comes about.
"""

import functools
from typing import Any

from stoker._compile.graph_key import Assumptions
from stoker._patches.patch import Patch, expect

PATCH = Patch(__name__, tested_with="torch 2.14", without_it="does not cache graphs")

# These are kept by key, because an entry with a backward graph is stored long after its lookup.
_assumptions: dict[str, Assumptions] = {}


def require(key: str, assumptions: Assumptions) -> None:
    """Lets an entry be stored under this key only if no more than this has been assumed by then."""
    if assumptions:
        _assumptions[key] = assumptions


@PATCH.installer("torch._inductor.codecache")
def install_for_generated_code(codecache: Any) -> None:
    _check_before(codecache.FxGraphCache, "_save_graph")


@PATCH.installer("torch._functorch._aot_autograd.autograd_cache")
def install_for_traced_graphs(autograd_cache: Any) -> None:
    _check_before(autograd_cache.AOTAutogradCache, "save")


def _check_before(cache: Any, method: str) -> None:
    save = expect(getattr(cache, method), "key")

    @functools.wraps(save)
    def save_if_sound(key: str, *arguments: Any, **named: Any) -> None:
        is_sound = False
        with PATCH.guard():
            is_sound = key not in _assumptions or _assumptions[key].still_hold()
        if is_sound:
            save(key, *arguments, **named)

    setattr(cache, method, staticmethod(save_if_sound))
