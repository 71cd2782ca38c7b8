"""Matches objects with `state_dict` and `load_state_dict`, other than modules and optimizers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from stoker._checkpoint.rng import RngState
from stoker._checkpoint.state import blank_modules, loaders
from stoker._checkpoint.state.objects import (
    MISSING,
    Path,
    beside,
    get_state,
    loading_state,
    set_state,
)

from .match_tensors import device_for
from .scope import PRIVATE, Build, Scope, constant
from .tree import Branch, Node, NotSaved, SavedTensor, SavedValue, holds_object, leaves

if TYPE_CHECKING:
    from .matcher import Matcher


def other(matcher: Matcher, node: Node, generators: Node | None, target: Any, path: Path) -> Build:
    """Hands the object a copy of what was saved, whatever form its own state dict has now.

    `generators` is what was saved beside a data loader.
    """
    own = functools.cache(lambda: _own_state(target))
    matcher.trust.vouch_if_needed(own)
    is_loader = loaders.is_loader(target)
    state = matcher.match(
        node, own() if _needs_own_state(matcher, node, is_loader) else MISSING, path, PRIVATE
    )
    positions = constant({})
    if generators is not None:
        positions = matcher.match(generators, MISSING, beside(path, "generators"), PRIVATE)

    def load() -> Any:
        saved = state()
        with matcher.guard.around(node, target, path), loading_state(path):
            if is_loader:
                loaders.load_state_dict(target, saved, positions())
            else:
                set_state(target, saved)
        return target

    def build() -> Any:
        if not isinstance(target, RngState):
            return load()
        matcher.last.append(load)
        return target

    return build


def _own_state(target: Any) -> Any:
    """The object's state dict, or MISSING. To ask for it must not move the random generator."""
    before = torch.get_rng_state()
    try:
        return get_state(target)
    except Exception:  # A new object may have no state to give yet.
        return MISSING
    finally:
        torch.set_rng_state(before)


def _needs_own_state(matcher: Matcher, node: Node, is_loader: bool) -> bool:
    """Whether to ask the object for its own state dict, which stock PyTorch would not do.

    Nothing else says which shards, device and dtype its tensors have now, or what objects it holds.
    """
    if not matcher.source.exact or holds_object(node):
        return True
    if is_loader:
        return False
    kinds = set(map(type, leaves(node)))
    if NotSaved in kinds:
        return True
    distributed = dist.is_available() and dist.is_initialized()
    return SavedTensor in kinds and (
        matcher.partial or matcher.cast or distributed or torch.accelerator.is_available()
    )


def was_added(node: Node, scope: Scope) -> bool:
    """Whether the run put this object in a plain container, and saved what it takes to make one."""
    return scope.in_place and isinstance(node, Branch) and node.about == "added"


def new_object(matcher: Matcher, node: Node, path: Path) -> Build:
    """Makes a module or a generator, where the state has none to load what was saved into."""
    if isinstance(node, Branch) and node.cls == "Generator":
        return other(matcher, node.children[0], None, torch.Generator(), path)
    if isinstance(node, Branch) and isinstance(node.extras, SavedValue):
        if (blank := matcher.load(node.extras, path)) is MISSING:
            return constant(MISSING)
        if isinstance(blank, torch.nn.Module):
            devices = (leaf.device for leaf in leaves(node) if isinstance(leaf, SavedTensor))
            blank_modules.allocate(blank, device_for(next(devices, "cpu"), MISSING, PRIVATE))
            return matcher.match(node, blank, path, PRIVATE)
    return matcher.problem(
        path,
        "an object with a state dict in the checkpoint, but none in the state; make one before "
        "restoring, or have its owner save its state_dict()",
    )
