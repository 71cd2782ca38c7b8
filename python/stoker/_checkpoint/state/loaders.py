"""Keeps saving and resuming a `StatefulDataLoader` from changing any order or random draw.

The loader draws seeds whenever it builds an iterator, and it builds one both to give a state
before its first batch and to take a state. An unbroken run makes neither of those draws.
"""

import sys
from typing import Any

import torch

from .objects import is_stateful


def _loader_class() -> Any:
    return getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)


def is_loader(value: Any) -> bool:
    # `isinstance` would not do: Accelerate's wrapper claims the class of the loader inside it.
    return (cls := _loader_class()) is not None and issubclass(type(value), cls)


def _generators(loader: Any) -> dict[str, torch.Generator]:
    found = {"loader": loader.generator, "sampler": getattr(loader.sampler, "generator", None)}
    return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}


def generator_states(loader: Any) -> dict[str, torch.Tensor]:
    return {name: generator.get_state() for name, generator in _generators(loader).items()}


def state_dict(loader: Any) -> Any:
    """`state_dict()`, except that a loader that has not begun is not made to start an iterator."""
    if loader._iterator is None and type(loader).state_dict is _loader_class().state_dict:
        if loader.next_iter_state is not None:
            return loader.next_iter_state
        if not any(map(is_stateful, (loader.dataset, loader.sampler, loader.batch_sampler))):
            return {}
    return loader.state_dict()


def load_state_dict(loader: Any, state: Any, generators: dict[str, torch.Tensor]) -> None:
    """`generators` is what `generator_states` gave, or empty if that was not saved."""
    vars(loader).pop("_get_iterator", None)
    loader.next_iter_state = None
    loader.load_state_dict(state)
    saved = {
        own: generators[name] for name, own in _generators(loader).items() if name in generators
    }
    for generator, position in saved.items():
        generator.set_state(position)
    if loader.next_iter_state is None:
        return
    # Workers run ahead of the state, so their sampler has to replay its draws from that state.
    replays = loader.num_workers > 0 and getattr(loader.sampler, "replacement", False)
    held = [torch.default_generator, *(() if replays else saved)]

    # The iterator is built at first use, which must stay late so that `set_epoch` can come first.
    def get_iterator() -> Any:
        del loader._get_iterator
        before = [generator.get_state() for generator in held]
        try:
            return loader._get_iterator()
        finally:
            for generator, position in zip(held, before, strict=True):
                generator.set_state(position)

    loader._get_iterator = get_iterator
