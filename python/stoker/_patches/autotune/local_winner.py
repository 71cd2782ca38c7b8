"""Writes the winner to Inductor's local cache, in the place of a configuration that lost to it.

A later run on this node reads the local cache first, and would otherwise differ from other nodes.
"""

import functools
import json
from typing import Any

from stoker._patches.autotune.remote_winners import rival_winner
from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="lets a node keep its own autotune result for later runs",
)


@PATCH.installer("torch._inductor.runtime.autotune_cache")
def install(autotune_cache: Any) -> None:
    save = expect(autotune_cache.AutotuneCache.save, "self", "config")

    @functools.wraps(save)
    def save_winner(self: Any, *arguments: Any, **named: Any) -> None:
        save(self, *arguments, **named)
        with PATCH.guard():
            if (winner := rival_winner(self)) and self.local_cache:
                cache, key = self.local_cache
                cache.put(key, json.loads(winner))

    autotune_cache.AutotuneCache.save = save_winner
