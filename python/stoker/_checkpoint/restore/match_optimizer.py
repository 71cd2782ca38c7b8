"""Matches an optimizer, whether or not it has taken a step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from stoker._checkpoint.rng import RngState
from stoker._checkpoint.state import optimizers
from stoker._checkpoint.state.objects import (
    MISSING,
    Path,
    contents,
    is_stateful,
    loading_state,
    show,
)
from stoker._checkpoint.state.shards import is_sharded
from stoker._checkpoint.state.tensors import dtype_name

from .scope import PRIVATE, Build, Owner, Scope, constant
from .tree import (
    Branch,
    Group,
    Node,
    SavedOptimizer,
    SavedTensor,
    SavedValue,
    entries_of,
    holds_object,
)

if TYPE_CHECKING:
    from .matcher import Matcher

_INSIDE = Scope(in_place=False, strict=False)
# Schedulers and `named_parameters()` add these keys to a group, whatever the optimizer's class.
_ADDED = {
    "initial_lr",
    "max_lr",
    "min_lr",
    "max_momentum",
    "base_momentum",
    "swa_lr",
    "param_names",
}
_NEEDS_ORDER = (
    "has its parameters in another order than when it was saved, and may keep state by position; "
    "give them in the order that they were saved in"
)
# State under these keys has the parameter's shape, which a bare state dict does not record.
_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def optimizer(
    matcher: Matcher, node: Node, wrapper: Optimizer, path: Path, verbatim: bool
) -> Build | None:
    """Matches an optimizer, or returns None if it must be loaded as any other stateful object.

    `verbatim` says that `node` is a state dict that was saved just as its object gave it, and not
    keyed by parameter name.
    """
    target = optimizers.innermost(wrapper)
    plain = optimizers.is_plain(target)
    if verbatim and not plain:
        return None
    saved = node if isinstance(node, SavedOptimizer) else _from_state_dict(matcher, node, path)
    if saved is None:
        text = "an optimizer in the state, but not in the checkpoint"
        return matcher.problem(path, text) if plain else None
    prefix, groups = matcher.index.name(target)
    prefix = prefix if saved is node else ""
    labels = [name for group in groups for name in group]
    own_names = [prefix + name if isinstance(name, str) else name for name in labels]
    if plain:
        load = _by_name(matcher, saved, target, labels, own_names, path)
    else:
        load = _as_saved(matcher, saved, target, own_names, path)

    def build() -> Any:
        with loading_state(path):
            load()
        return wrapper

    return build


def _as_saved(
    matcher: Matcher, saved: SavedOptimizer, target: Optimizer, own_names: list[Any], path: Path
) -> Build:
    """Hands an optimizer with code of its own a copy of its state dict, numbered as it was."""
    matcher.trust.vouch_if_needed(lambda: _own_state(target))
    saved_names = [name for group in saved.groups for name in group.names]
    params: dict[Any, torch.Tensor] = {}
    if len(saved_names) == len(
        own_names
    ):  # Otherwise it is for its own code to adapt, or to refuse.
        names = _saved_names(matcher, saved, own_names, path)
        if names != saved_names and not matcher.problems:
            matcher.problem(path, _NEEDS_ORDER)
        params = dict(zip(saved_names, optimizers.parameters(target), strict=True))
    numbers: list[Any] = list(range(len(saved_names)))
    own: dict[str, Any] = {}
    if saved.cls is None or any(map(holds_object, saved.body.children)):
        own = _own_state(target)
        if params and optimizers.has_usual_form(target, own):
            numbers = optimizers.numbers(own)
    number_of = dict(zip(saved_names, numbers, strict=True))

    state: dict[Any, Build] = {}
    settings = []
    for at, group in enumerate(saved.groups):
        here = (*path, "param_groups", at)
        settings.append(matcher.match(group.settings, MISSING, here, PRIVATE))
        on_device = _keeps_step_on_device(matcher, [group.settings], {}, here)
        for name in group.names:
            where, scope = (*path, "state", str(name)), PRIVATE
            if name in params:
                scope = scope._replace(owner=_placement(saved, name, params[name], on_device))
            if name in saved.state:
                state[number_of[name]] = matcher.match(saved.state[name], MISSING, where, scope)
    for name, child in saved.state.items():
        if name not in number_of:
            state[name] = matcher.match(child, MISSING, (*path, "state", str(name)), PRIVATE)
    rest = {
        key: matcher.match(child, own.get(key, MISSING), (*path, key), PRIVATE)
        for key, child in entries_of(saved.body).items()
        if key not in ("state", "param_groups")
    }

    def load() -> None:
        groups = [
            make() | {"params": [number_of[name] for name in group.names]}
            for make, group in zip(settings, saved.groups, strict=True)
        ]
        restored = {"state": _built(state), "param_groups": groups} | _built(rest)
        optimizers.load_by_its_own_code(target, restored)

    return load


def _own_state(target: Optimizer) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # A new optimizer may have no state to give yet.
        return dict(optimizers.state_dict(target))
    return {}


def _by_name(
    matcher: Matcher,
    saved: SavedOptimizer,
    target: Optimizer,
    labels: list[Any],
    own_names: list[Any],
    path: Path,
) -> Build:
    """Gives each parameter of a plain optimizer its state, in the tensors that it already has."""
    own = target.state_dict()
    matcher.trust.vouch(own)
    names = _saved_names(matcher, saved, own_names, path)
    if names is None:
        return constant(MISSING)

    group_of = {name: at for at, group in enumerate(saved.groups) for name in group.names}
    params, numbers = optimizers.parameters(target), optimizers.numbers(own)
    # Each group's place in the checkpoint, and what matches its settings.
    to_match: list[tuple[int, Callable[[], Build]]] = []
    state: dict[Any, Build] = {}
    # L-BFGS keeps one flat vector for all its parameters, which depends on their order. So may any
    # state that belongs to no single parameter.
    is_flat = isinstance(target, torch.optim.LBFGS) or saved.state.keys() - group_of.keys()
    if is_flat and names != list(group_of) and set(names) == group_of.keys():
        matcher.problem(path, _NEEDS_ORDER)
    start = 0
    for at, group in enumerate(own["param_groups"]):
        members = range(start, start := start + len(group["params"]))
        sources = sorted({group_of[names[i]] for i in members if names[i] in group_of})
        if not members and at < len(saved.groups):
            sources = [at]
        candidates = [saved.groups[source].settings for source in sources]
        here = (*path, "param_groups", at)
        moved = [saved.groups[s].position for s in sources if saved.groups[s].position != at]
        if moved and _may_be_scheduled(matcher, candidates):
            matcher.problem(
                here,
                f"its parameters were in group {moved[0]}, and a scheduler keeps its rates by "
                "position; build the groups in the order that they were saved in",
            )
        position = saved.groups[sources[0]].position if sources else at
        arguments = candidates, group, target.defaults, (*path, "param_groups", position)
        to_match.append((position, functools.partial(_settings, matcher, *arguments)))
        on_device = _keeps_step_on_device(matcher, candidates, group, here)
        for i in members:
            name, where = names[i], (*path, "state", str(labels[i]))
            old = own["state"].get(numbers[i], MISSING)
            if name in group_of:
                owner = _owner(matcher, saved, name, params[i], on_device, where)
                if name in saved.state:
                    scope = _INSIDE._replace(owner=owner)
                    state[numbers[i]] = matcher.match(saved.state[name], old, where, scope)
            else:
                matcher.missing.append(show(where))
                state[numbers[i]] = constant(old)
    for name, child in saved.state.items():
        if name not in group_of:  # State of the optimizer as a whole.
            old = own["state"].get(name, MISSING)
            state[name] = matcher.match(child, old, (*path, "state", str(name)), _INSIDE)
    # A setting that groups share refers back to the first of them, so they go in the saved order.
    matched = {match: match() for _, match in sorted(to_match, key=lambda each: each[0])}
    settings = [matched[match] for _, match in to_match]

    def load() -> None:
        restored = {"state": _built(state), "param_groups": [make() for make in settings]}
        optimizers.load_plain(target, restored)

    return load


def _may_be_scheduled(matcher: Matcher, groups: list[Node]) -> bool:
    """Whether anything that is being restored may list the optimizer's groups by position."""
    if not matcher.partial and any("initial_lr" in entries_of(group) for group in groups):
        return True
    unrelated = torch.nn.Module | Optimizer | RngState | torch.Generator | torch.amp.GradScaler
    return any(is_stateful(v) and not isinstance(v, unrelated) for _, v in contents(matcher.state))


def _built(builds: dict[Any, Build]) -> dict[Any, Any]:
    return {key: value for key, make in builds.items() if (value := make()) is not MISSING}


def _from_state_dict(matcher: Matcher, node: Node, path: Path) -> SavedOptimizer | None:
    """An optimizer that was saved as a dict, by `state_dict()` or by DCP's `get_state_dict`."""
    parts = entries_of(node)
    listed = parts.get("param_groups")
    if not (isinstance(node, Branch) and isinstance(listed, Branch)):
        return None
    groups = []
    for at, settings in enumerate(listed.children):
        params = entries_of(settings).get("params")
        if not isinstance(params, SavedValue) or (names := matcher.load(params, path)) is MISSING:
            return None
        if not isinstance(names, list | tuple) or not all(type(n) in (str, int) for n in names):
            return None
        groups.append(Group(list(names), settings, at))
    labels = {str(name): name for group in groups for name in group.names}
    state = {
        labels.get(str(key), key): child for key, child in entries_of(parts.get("state")).items()
    }
    return SavedOptimizer(node, state, groups, {})


def _saved_names(
    matcher: Matcher, saved: SavedOptimizer, own: list[Any], path: Path
) -> list[Any] | None:
    """What each of the target's parameters is called in the checkpoint."""
    saved_names = [name for group in saved.groups for name in group.names]
    if all(any(isinstance(name, str) for name in names) for names in (own, saved_names)):
        if len(own) == len(saved_names):
            # A parameter that no module held, then or now, is known only by its position.
            known, wanted = set(saved_names), set(own)
            own = [
                old
                if new not in known and old not in wanted and int in map(type, (old, new))
                else new
                for new, old in zip(own, saved_names, strict=True)
            ]
        if not matcher.partial:
            for name in sorted(set(own) - set(saved_names), key=str):
                matcher.problem(path, f"optimizes {name} in the state, but not in the checkpoint")
            for name in sorted(set(saved_names) - set(own), key=str):
                matcher.problem(path, f"optimizes {name} in the checkpoint, but not in the state")
        return own
    if len(own) == len(saved_names):
        return saved_names
    matcher.problem(
        path, f"{len(saved_names)} parameters in the checkpoint, but {len(own)} in the state"
    )
    return None


def _placement(saved: SavedOptimizer, name: Any, param: torch.Tensor, on_device: bool) -> Owner:
    """What `match_tensors` needs to know in order to place the state of `param`."""
    _, dtype, device = saved.params.get(name, (None, None, None))
    if torch.nn.parameter.is_lazy(param):
        param = torch.empty(0, dtype=param.dtype, device=param.device)
    return Owner(param, dtype, device, on_device, saved.sharded and is_sharded(param))


def _owner(
    matcher: Matcher,
    saved: SavedOptimizer,
    name: Any,
    param: torch.Tensor,
    on_device: bool,
    path: Path,
) -> Owner:
    """As `_placement`, after checking that the parameter is like the one that was saved."""
    shape, dtype, _ = saved.params.get(name, (None, None, None))
    if torch.nn.parameter.is_lazy(param):  # It takes its shape when its module is loaded.
        return _placement(saved, name, param, on_device)
    if shape is None:
        kept = entries_of(saved.state.get(name))
        alike = [kept[key] for key in _LIKE_THE_PARAMETER if key in kept]
        shape = next((list(t.shape) for t in alike if isinstance(t, SavedTensor)), None)
    if shape is not None and shape != list(param.shape) and id(param) not in matcher.reshapable:
        matcher.problem(
            path, f"for a shape of {shape} in the checkpoint, but {list(param.shape)} in the state"
        )
    if dtype not in (None, dtype_name(param.dtype)) and not matcher.cast:
        matcher.problem(
            path, f"for {dtype} in the checkpoint, but {dtype_name(param.dtype)} in the state"
        )
    return _placement(saved, name, param, on_device)


def _keeps_step_on_device(
    matcher: Matcher, candidates: list[Node], own: dict[str, Any], path: Path
) -> bool:
    """Whether the group keeps its count of steps on the parameter's device.

    The saved settings decide, since they replace the group's own and may differ from them:
    compiling a step sets `capturable`.
    """
    saved = entries_of(candidates[0]) if candidates else {}
    return any(
        matcher.load(flag, path) is True
        if isinstance(flag := saved.get(key), SavedValue)
        else own.get(key)
        for key in ("fused", "capturable")
    )


def _settings(
    matcher: Matcher,
    candidates: list[Node],
    own: dict[str, Any],
    defaults: dict[str, Any],
    path: Path,
) -> Build:
    """A group's settings, from the saved groups that its parameters were in."""
    if not candidates:
        return constant(own)
    saved = entries_of(candidates[0])
    if not saved:
        return matcher.match(candidates[0], own, path, _INSIDE)
    for other in map(entries_of, candidates[1:]):
        for key in sorted((saved.keys() | other.keys()) - {"params", "param_names"}, key=str):
            if not _equal(matcher, saved.get(key), other.get(key), path):
                matcher.problem(
                    (*path, key), "differed among these parameters; group them as they were"
                )
    lacking, unknown = defaults.keys() - saved.keys(), saved.keys() - own.keys() - _ADDED
    if lacking - {"differentiable"} and unknown:
        has, lacks = (", ".join(sorted(map(str, keys))) for keys in (unknown, lacking))
        return matcher.problem(
            path, f"saved by another kind of optimizer, which has {has} and lacks {lacks}"
        )
    builds = {
        key: matcher.match(child, own.get(key, MISSING), (*path, key), _scope_of_setting(child))
        for key, child in saved.items()
        if key not in ("params", "param_names")
    }
    unsaved = {key: own[key] for key in (*lacking, "params", "param_names") if key in own}
    skipped = {key: own[key] for key in builds if key in own}
    return lambda: skipped | _built(builds) | unsaved


def _scope_of_setting(node: Node) -> Scope:
    """Tensors such as a rate are filled. Other values are copies, which groups may share."""
    has_tensor_form = isinstance(node, SavedTensor) or getattr(node, "kind", None) == "tuple"
    return _INSIDE if has_tensor_form else PRIVATE


def _equal(matcher: Matcher, a: Node | None, b: Node | None, path: Path) -> bool:
    a, b = (n.children[0] if isinstance(n, Branch) and n.kind == "same" else n for n in (a, b))
    if isinstance(a, SavedValue) and isinstance(b, SavedValue):
        return bool(matcher.load(a, path) == matcher.load(b, path))
    return a == b
