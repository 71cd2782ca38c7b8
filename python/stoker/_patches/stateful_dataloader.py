"""Keeps torchdata's `StatefulDataLoader` from making random draws that an unbroken run would not.

The loader draws seeds whenever it builds an iterator, and it builds one both to give a state
before its first batch and to take a state. Avoiding the first and undoing the second needs the
loader's private attributes, and replaces its `_get_iterator` for one call.
"""

from typing import Any

import torch

from stoker._patches.patch import Mismatch, Patch, expect

PATCH = Patch(
    __name__,
    tested_with="torchdata 0.11",
    without_it="may resume a StatefulDataLoader in another order than an unbroken run's",
)


@PATCH.installer("torchdata.stateful_dataloader")
def check(module: Any) -> None:
    loader = module.StatefulDataLoader
    expect(loader._get_iterator, "self")
    if not {"_iterator", "next_iter_state"}.issubset(loader.load_state_dict.__code__.co_names):
        raise Mismatch("StatefulDataLoader keeps its iterator or its loaded state elsewhere")


def is_unstarted(loader: Any) -> bool:
    """Whether its `state_dict()` is known to have to build an iterator."""
    return PATCH.is_on() and loader._iterator is None


def loaded_state(loader: Any) -> Any:
    """The state that the loader was given and has yet to resume from, or None."""
    return loader.next_iter_state if PATCH.is_on() else None


def forget_loaded_state(loader: Any) -> None:
    """Undoes an earlier load that was never used, which loading an empty state would leave."""
    if PATCH.is_on():
        vars(loader).pop("_get_iterator", None)
        loader.next_iter_state = None


def undo_draws_of_next_iterator(loader: Any, generators: list[torch.Generator]) -> None:
    """Puts the generators back as they were once the loader has built its next iterator.

    The iterator is built at first use, which must stay late so that `set_epoch` can come first.
    """

    def get_iterator() -> Any:
        del loader._get_iterator
        before = [generator.get_state() for generator in generators]
        try:
            return loader._get_iterator()
        finally:
            for generator, position in zip(generators, before, strict=True):
                generator.set_state(position)

    loader._get_iterator = get_iterator
