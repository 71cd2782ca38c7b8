"""Matches modules, and other objects with `state_dict` and `load_state_dict`."""

import collections
from typing import Any

import torch
from torch import nn

from stoker import InvalidArgument

from . import modules
from .match_containers import check_keys, saved_items
from .matcher import Build, Matcher, Scope
from .objects import MISSING, Path, get_state, is_instance, set_state, show
from .rng import RngState
from .tree import Branch, Node

_INSIDE = Scope(in_place=False, strict=False)
_WEIGHTS = Scope(in_place=False, strict=True, detached=True)


def module(m: Matcher, node: Branch, target: nn.Module, path: Path) -> Build:
    live = modules.live_state(target)
    m.trust.vouch(live)
    names = modules.unwrapped_names(target, list(live))
    saved = saved_items(m, node, {}, path)
    if not saved.keys() & set(names):
        # Saved through `state_dict()`, wrappers and all.
        unwrapped = modules.unwrapped_names(target, [str(name) for name in saved])
        saved = dict(zip(unwrapped, saved.values(), strict=True))
        if not saved.keys() & set(names) and all(name.startswith("module.") for name in saved):
            saved = {name.removeprefix("module."): child for name, child in saved.items()}
    check_keys(m, saved, dict(zip(names, live.values(), strict=True)), path)

    builds: dict[str, Build] = {}
    for name, (raw, value) in zip(names, live.items(), strict=True):
        if (child := saved.get(name)) is None:
            continue
        scope = _WEIGHTS
        if not isinstance(value, torch.Tensor) or name.endswith("_extra_state"):
            scope = _INSIDE
        elif value.device.type == "meta" and getattr(child, "kind", None) != "composite":
            m.problem((*path, name), "on the meta device; call to_empty() before restoring")
            continue
        elif type(value) is torch.Tensor and value.shape != getattr(child, "shape", value.shape):
            scope = _INSIDE if modules.resizes_on_load(target, raw) else scope
        builds[raw] = m.match(child, value, (*path, name), scope)

    def build() -> Any:
        state = collections.OrderedDict(live)
        if hasattr(live, "_metadata"):
            vars(state)["_metadata"] = live._metadata
        replaced = False
        for raw, make in builds.items():
            if (value := make()) is not live[raw] and value is not MISSING:
                state[raw], replaced = value, True
        if replaced or not modules.loads_by_copying(target):
            target.load_state_dict(state)
        return target

    return build


def other(m: Matcher, node: Node, target: Any, path: Path) -> Build:
    """The object's state dict is only a guide: what was saved replaces it, whatever its form."""
    try:
        own = get_state(target)
    except Exception:  # A new object may have no state to give yet.
        own = MISSING
    m.trust.vouch(own)
    state = m.match(node, own, path, _INSIDE)

    def load() -> Any:
        try:
            set_state(target, state())
        except Exception as error:
            raise InvalidArgument(
                f"{show(path)} refused its saved state, so the state is only partly restored: "
                f"{error!r}"
            ) from error
        if is_instance(target, "torchdata.stateful_dataloader", "StatefulDataLoader"):
            _resume_without_drawing(target)
        return target

    def build() -> Any:
        if not isinstance(target, RngState):
            return load()
        m.last.append(load)
        return target

    return build


def _resume_without_drawing(loader: Any) -> None:
    """Keeps a loader that resumes from drawing seeds, which the run that was saved had not done.

    It rebuilds its iterator at first use, which must stay late so that `set_epoch` can come first.
    """
    if not hasattr(loader, "_get_iterator"):
        return

    def get_iterator() -> Any:
        del loader._get_iterator
        before = torch.get_rng_state()
        try:
            return loader._get_iterator()
        finally:
            torch.set_rng_state(before)

    loader._get_iterator = get_iterator
