"""Wraps the methods in which the Hugging Face `Trainer` saves, prunes and resumes.

Its callbacks run only after a checkpoint has been written, so they cannot stage one. Stoker's
subclass overrides these methods, and `stoker run --checkpoints` wraps the stock class's own.
"""

import contextlib
import functools
import sys
from typing import Any, TypeVar

from stoker._patches.checkpoints import wrapping
from stoker._patches.patch import Patch, expect, replaced

PATCH = Patch(
    __name__,
    tested_with="transformers 5.27",
    without_it="leaves the Trainer to save and resume by itself",
)

_Class = TypeVar("_Class", bound=type)

_MODULE = "transformers.trainer"
# Each method that is wrapped, with its first parameters.
_METHODS = {
    "train": ("resume_from_checkpoint", "trial"),
    "_run_epoch": (),
    "_save_checkpoint": ("model", "trial"),
    "_push_from_checkpoint": (),
    "_load_best_model": (),
    "_finalize_training": (),
}
_subclasses: list[type] = []


@PATCH.installer(_MODULE)
def install(module: Any) -> None:
    for name, parameters in _METHODS.items():
        expect(getattr(module.Trainer, name), "self", *parameters)
    expect(module.Trainer._get_output_dir, "self", "trial")
    expect(module.rotate_checkpoints, "output_dir")
    if wrapping.is_for_whole_job():
        for name in _METHODS:
            wrapping.wrap(module.Trainer, name, "trainer", unless=_is_of_subclass)


def _is_of_subclass(trainer: Any) -> bool:
    return isinstance(trainer, tuple(_subclasses))


def extend(subclass: _Class) -> _Class:
    """Gives Stoker's subclass its methods. If the library differs, it is left as the stock one."""

    def override(name: str) -> None:
        @functools.wraps(getattr(subclass, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            call = getattr(super(subclass, self), name)
            return wrapping.call_adapter("trainer", name, call, self, *args, **kwargs)

        setattr(subclass, name, method)

    if PATCH.is_on():
        _subclasses.append(subclass)
        for name in _METHODS:
            override(name)
    return subclass


def without_pruning() -> contextlib.AbstractContextManager[None]:
    """Keeps the stock method from removing old folders while the new one is still pending."""
    return replaced(sys.modules[_MODULE], "rotate_checkpoints", lambda *args, **kwargs: None)
