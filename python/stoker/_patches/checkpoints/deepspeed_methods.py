"""Wraps one DeepSpeed engine's `save_checkpoint` and `load_checkpoint`.

A `CheckpointEngine` alone has two choices. DeepSpeed writes `latest` as soon as it has saved, which
would name a checkpoint that is not durable, or else it waits for the writes at the next step.
"""

import functools
from collections.abc import Callable
from typing import Any

from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__,
    tested_with="DeepSpeed 0.20",
    without_it="leaves DeepSpeed to save by itself",
)


@PATCH.installer("deepspeed.runtime.engine")
def check(module: Any) -> None:
    engine = module.DeepSpeedEngine
    expect(engine.save_checkpoint, "self", "save_dir", "tag", "client_state", "save_latest")
    expect(engine.load_checkpoint, "self", "load_dir", "tag")
    expect(engine.use_node_local_storage, "self")
    expect(engine.load_universal_checkpoint, "self")


def wrap(engine: Any, save: Callable[..., Any], load: Callable[..., Any]) -> bool:
    """Each wrapper is given the stock method and the engine first. Returns whether it could."""
    if PATCH.is_on():
        for name, wrapper in (("save_checkpoint", save), ("load_checkpoint", load)):
            stock = getattr(type(engine), name).__get__(engine)
            method = functools.partial(wrapper, stock, engine)
            setattr(engine, name, functools.update_wrapper(method, stock))
    return PATCH.is_on()
