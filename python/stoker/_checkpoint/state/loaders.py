"""Saves and resumes a `StatefulDataLoader` without changing any order or random draw.

`_patches/stateful_dataloader.py` says why its own methods would, and has all that uses its private
attributes.
"""

import sys
from typing import Any

import torch

from stoker._patches import stateful_dataloader as patch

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
    if patch.is_unstarted(loader) and type(loader).state_dict is _loader_class().state_dict:
        if (loaded := patch.loaded_state(loader)) is not None:
            return loaded
        if not any(map(is_stateful, (loader.dataset, loader.sampler, loader.batch_sampler))):
            return {}
    return loader.state_dict()


def load_state_dict(loader: Any, state: Any, generators: dict[str, torch.Tensor]) -> None:
    """`generators` is what `generator_states` gave, or empty if that was not saved."""
    patch.forget_loaded_state(loader)
    loader.load_state_dict(state)
    saved = {
        own: generators[name] for name, own in _generators(loader).items() if name in generators
    }
    for generator, position in saved.items():
        generator.set_state(position)
    if patch.loaded_state(loader) is None:
        return
    # Workers run ahead of the state, so their sampler has to replay its draws from that state.
    replays = loader.num_workers > 0 and getattr(loader.sampler, "replacement", False)
    held = [torch.default_generator, *(() if replays else saved)]
    patch.undo_draws_of_next_iterator(loader, held)
