"""Wraps accelerate's `save_state` and `load_state`, and `prepare` to foresee the files' sizes.

Its hooks see only the models, and run before the files are written. `stage_saves` wraps the methods
of one accelerator, and `stoker run --checkpoints` those of the class.
"""

import functools
from typing import Any

from stoker._patches.checkpoints import wrapping
from stoker._patches.patch import Mismatch, Patch, expect

PATCH = Patch(
    __name__,
    tested_with="accelerate 1.16",
    without_it="leaves accelerate to save by itself",
)

_METHODS = {"prepare": (), "save_state": ("output_dir",), "load_state": ("input_dir",)}


@PATCH.installer("accelerate.accelerator")
def install(module: Any) -> None:
    for name, parameters in _METHODS.items():
        expect(getattr(module.Accelerator, name), "self", *parameters)
    needed = {"_models", "_optimizers", "automatic_checkpoint_naming", "save_iteration"}
    if not needed.issubset(module.Accelerator.save_state.__code__.co_names):
        raise Mismatch("save_state finds its models or names its folders in another way")
    if wrapping.is_for_whole_job():
        for name in _METHODS:
            wrapping.wrap(module.Accelerator, name, "accelerator", unless=lambda _: False)


def extend_instance(accelerator: Any) -> bool:
    """Returns whether its saves are now staged."""
    if PATCH.is_on() and not wrapping.is_for_whole_job():
        for name in _METHODS:
            call = functools.partial(getattr(type(accelerator), name), accelerator)
            method = functools.partial(
                wrapping.call_adapter, "accelerator", name, call, accelerator
            )
            setattr(accelerator, name, method)
    return PATCH.is_on()


def prepared_by(accelerator: Any) -> tuple[list[Any], list[Any]]:
    """Returns the models and the optimizers that `save_state` would save."""
    optimizers = [getattr(each, "optimizer", each) for each in accelerator._optimizers]
    return accelerator._models, optimizers
