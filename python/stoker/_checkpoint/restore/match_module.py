"""Matches a module: in place where loading would only copy, and elsewhere by its own code."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from stoker import InvalidArgument
from stoker._checkpoint.state import modules
from stoker._checkpoint.state.module_code import OwnCode, own_code, registered
from stoker._checkpoint.state.objects import MISSING, Path, loading_state, show
from stoker._checkpoint.state.tensors import dtype_name, dtype_named

from .match_containers import NOTHING_FILLED, check_keys, saved_items
from .scope import PRIVATE, Build, Scope, constant
from .tree import Branch, Node, SavedTensor

if TYPE_CHECKING:
    from .matcher import Matcher

_ON_META = "on the meta device; call to_empty() before restoring"
_IN_PLACE = Scope(in_place=False, strict=True, detached=True)
_COPY = PRIVATE._replace(detached=True)


def module(matcher: Matcher, node: Branch, target: nn.Module, path: Path) -> Build:
    """Reads plain layers straight into their tensors. Others load a copy by their own code."""
    code = own_code(target)
    if (live := _live_state(matcher, target)) is None:
        code = OwnCode(saving=("",), loading=("",), hooked=True)
    knows_its_keys, live = live is not None, live or {}
    matcher.trust.vouch(live)
    raw_names = dict(zip(modules.unwrapped_names(target, list(live)), live, strict=True))
    own = {name: live[raw] for name, raw in raw_names.items()}
    saved, prefix = _saved_entries(matcher, node, target, own, path)

    # The entries that the module's own code will judge; the rest must fit as they are.
    for_own_code: dict[str, Node] = {}
    plain_saved, plain_own = saved, own
    if code.saving or code.loading:
        for_own_code = {name: child for name, child in saved.items() if code.covers(name)}
        plain_saved = {name: child for name, child in saved.items() if name not in for_own_code}
        plain_own = {name: value for name, value in own.items() if not code.covers(name)}
    if plain_saved.keys() != plain_own.keys():
        check_keys(matcher, plain_saved, _required(plain_own, saved, node), path)
    if for_own_code or not plain_own.keys().isdisjoint(plain_saved):
        matcher.filled_modules += 1
    elif matcher.partial and own:
        matcher.problem(path, NOTHING_FILLED)

    builds: dict[str, Build] = {}
    for name, value in plain_own.items():
        if (child := saved.get(name)) is None:
            continue
        if not isinstance(value, torch.Tensor):
            builds[raw_names[name]] = matcher.match(child, value, (*path, name), PRIVATE)
        elif value.device.type == "meta" and getattr(child, "kind", None) != "composite":
            matcher.problem((*path, name), _ON_META)
        else:
            builds[raw_names[name]] = matcher.match(child, value, (*path, name), _IN_PLACE)
    if unknown := [name for name in for_own_code if name not in own]:
        raw_names |= zip(unknown, modules.wrapped_names(target, unknown), strict=True)
    for name, child in for_own_code.items():
        value = own.get(name, MISSING)
        _check_dtype(matcher, child, value, (*path, name))
        scope = _COPY if isinstance(child, SavedTensor) and "_extra_state" not in name else PRIVATE
        builds[raw_names[name]] = matcher.match(child, value, (*path, name), scope)
    versions = _versions(matcher, node, target, live, prefix, path)

    def build() -> Any:
        built = {raw: value for raw, make in builds.items() if (value := make()) is not MISSING}
        if not code.hooked and all(value is live[raw] for raw, value in built.items()):
            # `load_state_dict` would copy each tensor onto itself, in a time that grows with the
            # square of the number of layers.
            return target
        order = (raw_names[name] for name in saved if name in raw_names)
        state = collections.OrderedDict((raw, built[raw]) for raw in order if raw in built)
        state.update((raw_names[name], own[name]) for name in plain_own if name not in saved)
        if (metadata := versions()) is not None:
            vars(state)["_metadata"] = metadata
        lacking = [name for name in own if name not in saved and name not in plain_own]
        with matcher.guard.around(node, target, path), loading_state(path):
            report = _load(
                target, state, lenient=matcher.partial, whole=knows_its_keys and not lacking
            )
        if matcher.partial:
            _note_unfilled(matcher, target, own, saved, lacking, report, path)
        _check_left_meta(target, own, for_own_code, path)
        return target

    return build


def _live_state(matcher: Matcher, target: nn.Module) -> Any:
    """The module's own state dict, or None if it has none to give before it is loaded."""
    try:
        live = matcher.state_dicts.take(target)
    except Exception:
        return None
    return live if isinstance(live, dict) else None


def _saved_entries(
    matcher: Matcher, node: Branch, target: nn.Module, own: Mapping[str, Any], path: Path
) -> tuple[dict[str, Node], str]:
    """The saved entries by unwrapped name, and the prefix that all of them had beyond that."""
    saved = saved_items(matcher, node, {}, path)
    if not own.keys().isdisjoint(saved) and set(map(type, saved)) == {str}:
        return saved, ""
    # No name fits, so the script probably saved `state_dict()` itself, with the wrappers' prefixes.
    unwrapped = modules.unwrapped_names(target, [str(name) for name in saved])
    saved = dict(zip(unwrapped, saved.values(), strict=True))
    bare = {name.removeprefix("module."): child for name, child in saved.items()}
    if own.keys().isdisjoint(saved) and not own.keys().isdisjoint(bare):
        return bare, "module."
    return saved, ""


def _required(own: dict[str, Any], saved: Mapping[str, Node], node: Branch) -> dict[str, Any]:
    """`own` without the counters that BatchNorm does not expect of an early or unknown version."""
    versions = node.about or {}
    return {
        name: value
        for name, value in own.items()
        if name in saved
        or name.rpartition(".")[2] != "num_batches_tracked"
        or versions.get(name.rpartition(".")[0], 1) >= 2
    }


def _check_dtype(matcher: Matcher, saved: Node, own: Any, path: Path) -> None:
    """Asks for `cast=True` as a plain layer does, where loading code would round in silence."""
    if matcher.cast or not (isinstance(saved, SavedTensor) and type(own) is nn.Parameter):
        return
    dtype = dtype_named(saved.dtype)
    both_float = dtype.is_floating_point and own.dtype.is_floating_point
    if both_float and dtype is not own.dtype and own.shape == saved.shape:
        matcher.problem(
            path,
            f"{saved.dtype} in the checkpoint, but {dtype_name(own.dtype)} in the state; "
            "cast=True converts it",
        )


def _versions(
    matcher: Matcher, node: Branch, target: nn.Module, live: Any, prefix: str, path: Path
) -> Build:
    """The saved `_metadata`, under the names that the layers have now."""
    if not matcher.source.exact:  # Stock DCP saves none, and loads with the module's own.
        return constant(getattr(live, "_metadata", None))
    attributes = constant({})
    if node.extras is not None:
        attributes = matcher.match(node.extras, MISSING, (*path, "__dict__"), PRIVATE)

    def build() -> Any:
        saved = attributes().get("_metadata")
        if node.about is not None:
            saved = {layer: {"version": version} for layer, version in node.about.items()}
        if not isinstance(saved, dict):
            return None
        names = (f"{name}.".removeprefix(prefix)[:-1] for name in saved)
        by_name = dict(zip(names, saved.values(), strict=True))
        layers = modules.unwrapped_layers(target)
        # A state dict that was saved as it is has its layers under their wrapped names.
        if not by_name.keys() <= layers.keys() or by_name.keys() <= set(layers.values()):
            by_name |= {layer: by_name[name] for layer, name in layers.items() if name in by_name}
        return collections.OrderedDict(by_name)

    return build


def _load(target: nn.Module, state: Any, *, lenient: bool, whole: bool) -> tuple[Any, Any] | None:
    """Calls `load_state_dict`, and returns the missing and unexpected keys if PyTorch listed them.

    `whole` says that `state` has every key that the module itself saves. Any other that is missing
    is then one that the module leaves out on purpose, such as a frozen weight.
    """
    report = None

    # This is a hook because a module's own `load_state_dict` need not take `strict`
    # or return the keys.
    def excuse_keys(_: nn.Module, keys: Any) -> None:
        nonlocal report
        report = list(keys.missing_keys), list(keys.unexpected_keys)
        if lenient or whole:
            keys.missing_keys.clear()
        if lenient:
            keys.unexpected_keys.clear()

    options = {}
    if lenient and "strict" in inspect.signature(target.load_state_dict).parameters:
        options["strict"] = False
    with nn.Module.register_load_state_dict_post_hook(target, excuse_keys):
        target.load_state_dict(state, **options)
    return report


def _note_unfilled(
    matcher: Matcher,
    target: nn.Module,
    own: Mapping[str, Any],
    saved: Mapping[str, Node],
    lacking: list[str],
    report: tuple[Any, Any] | None,
    path: Path,
) -> None:
    """Adds to `matcher.missing` what a partial restore has left unfilled in this module.

    `lacking` are the entries that were not saved under their names, but that the module's own code
    may have filled from others. `report` is what `_load` returned.
    """
    if report is not None:
        missing, unexpected = (set(modules.unwrapped_names(target, keys)) for keys in report)
        if saved.keys() - own.keys() - unexpected:
            lacking = [name for name in lacking if name in missing]
    matcher.missing += [show((*path, name)) for name in lacking]
    if (
        own
        and own.keys().isdisjoint(saved)
        and {show((*path, n)) for n in own} <= set(matcher.missing)
    ):
        raise InvalidArgument(
            f"{show(path)}: {NOTHING_FILLED}, so the state is only partly restored"
        )


def _check_left_meta(
    target: nn.Module, before: Mapping[str, Any], saved: Mapping[str, Node], path: Path
) -> None:
    """Raises if a saved weight is still on the meta device, where copying into it does nothing."""
    names = [
        name
        for name, child in saved.items()
        if isinstance(child, SavedTensor) and getattr(before.get(name), "is_meta", False)
    ]
    after = registered(target) if names else {}
    for name in names:
        if name in after and after[name].is_meta:
            raise InvalidArgument(
                f"{show((*path, name))}: {_ON_META}; the state is only partly restored"
            )
