"""Finds the values of a state that a run has replaced, so that a restore replaces them too.

A restore has two ways to bring back a plain value, such as a tensor, an array or a list. It can
fill the object that the new state has there, or put another in its place. Filling is right for a
value that the run changes in place, since others may hold it. It is wrong for one that the run
only started from, such as a view of the data set or a dict of defaults. A new state does not show
which it is, but the run that saves does, so each save records `Changes` in its state tree.
"""

import collections
import functools
import pickle
from typing import Any, NamedTuple

import torch
from torch import nn

from .objects import (
    MISSING,
    SCALARS,
    Path,
    has_state_dict,
    holds_stateful,
    is_array,
    object_state,
    show,
)
from .origins import (
    SEQUENCES,
    Origin,
    Origins,
    children_of,
    count_references,
    is_alias,
    local_memory,
)
from .plain_data import count_holders
from .shards import is_sharded
from .tensors import as_bits

_SAMPLE_ELEMENTS = 64


class Changes(NamedTuple):
    """What a run had done to its state by the time of one save. docs/formats.md has the fields."""

    from_restore: bool
    replaced: list[Path]
    copied: list[Path]
    doubtful: list[Path]
    optional: list[Path]
    views: list[tuple[Path, int]]


class Comparison:
    """Compares a state that is being saved with the one that the run began with."""

    def __init__(self, origins: Origins, state: Any) -> None:
        origins.release_unused()
        self._state = state
        views = list(origins.views.items())
        self.changes = Changes(origins.from_restore, [], [], [], [], views)
        # The replaced tensors and arrays that the script seems to keep in a variable as well.
        self.to_read_back: list[Path] = []
        # An empty dict takes a whole checkpoint, and says nothing of the run.
        if origins.root.steps:
            self._compare(origins.root, state, (), in_kept=False, parent_replaced=False)

    def _compare(
        self, parent: Origin, value: Any, path: Path, in_kept: bool, parent_replaced: bool
    ) -> None:
        """`in_kept` says that `value` is inside a container that the run has had from the start."""
        if parent.has_same_tensors(value):
            return
        changes = self.changes
        kept = parent.is_still(value)
        in_kept |= kept
        left_behind = set() if kept else _left_behind(parent, parent_replaced)
        now = children_of(value)
        _note_keys(changes, parent, value, now, path, kept)
        for step, origin in parent.children.items():
            if (item := now.pop(step, MISSING)) is MISSING:
                continue
            here = path + step
            verdict = None
            if not origin.is_still(item):
                # This frame and the container are the two holders of what nothing else has.
                is_held = count_holders([item]) != [2]
                in_variable = is_held and origin.is_held_outside and origin.region is not None
                is_left = step in left_behind or (in_variable and self._is_only_in_state(origin))
                verdict = _judge(origin, item, in_kept, is_in_use=not is_left)
                may_differ = verdict is None and not (changes.from_restore or origin.has_state_dict)
                if in_kept and may_differ and not (is_held or is_alias(item)):
                    changes.doubtful.append(here)
                is_named = origin.is_readable and not isinstance(value, SEQUENCES)
                if verdict == "replaced" and in_variable and is_named:
                    self.to_read_back.append(here)
            # Items pass through a deque, even if no earlier save has seen them do so.
            passes = isinstance(value, collections.deque) and not changes.from_restore
            if passes and not (origin.has_state_dict or origin.is_trained):
                verdict = "replaced"
            if verdict == "replaced":
                changes.replaced.append(here)
            elif verdict == "equal" and in_kept and (origin.is_tensor or not origin.is_live):
                changes.copied.append(here)
            if origin.steps and verdict != "equal":
                self._compare(origin, item, here, in_kept, verdict == "replaced")

    @functools.cached_property
    def _references(self) -> collections.Counter[int]:
        return count_references(self._state)

    def _is_only_in_state(self, origin: Origin) -> bool:
        """Whether all that holds a first value is restored too, as a replay buffer is."""
        first = [origin.get()]
        if first[0] is None or is_alias(first[0]):
            return False
        inside = self._references[id(first[0])]
        return inside > 0 and count_holders(first) == [inside + origin.own_references]


def _judge(origin: Origin, item: Any, in_kept: bool, is_in_use: bool) -> str | None:
    """Says "replaced" if a restore must not fill `origin`, and "equal" if `item` is its copy."""
    if origin.has_state_dict:
        # A module is always loaded, unless another key of the state has first claim to it.
        are_modules = isinstance(origin.get(), nn.Module) and isinstance(item, nn.Module)
        return "replaced" if in_kept and are_modules and origin.siblings > 1 else None
    if has_state_dict(item):  # The script restored into a state dict, and saves its owner.
        return None
    if isinstance(item, torch.Tensor) and origin.is_sharded != is_sharded(item):
        return None  # The script restored into shards and saves them gathered, or the reverse.
    contents = origin.contents() if is_in_use else None
    if contents is None:
        # Nothing needs the old value, so to fill it serves even a script that does not look in
        # the state afterwards. An alias belongs to a model, which must not go unloaded in silence.
        # Memory that is another's may outlive the tensor, and nothing shows whether it has.
        can_fill = origin.could_take(item) and (origin.is_trained or not origin.is_foreign)
        return None if origin.is_alias or can_fill else "replaced"
    try:
        return "equal" if _are_equal(contents, item) else "replaced"
    except Exception:  # The values cannot be compared, or they contain themselves.
        return "replaced"


def _left_behind(parent: Origin, parent_replaced: bool) -> set[Path]:
    """The children that are still alive only because a container that was not kept holds them."""
    old = {} if parent.get() is None else children_of(parent.get())
    steps = [step for step, child in parent.children.items() if child.is_still(old.get(step))]
    items = [old[step] for step in steps]
    del old
    found = set()
    for step, holders, item in zip(steps, count_holders(items), items, strict=True):
        child = parent.children[step]
        # Whoever uses a replaced container uses its items, except those that a model has let go.
        is_held = not child.is_alias if parent_replaced else holders > 1 + child.own_references
        if not (is_held or is_alias(item, child.siblings)):
            found.add(step)
    return found


def _note_keys(
    changes: Changes, parent: Origin, value: Any, now: dict[Path, Any], path: Path, kept: bool
) -> None:
    """Notes the keys that came or went, where a restore would otherwise demand the same keys."""
    if now.keys() == parent.steps or (path and not parent.is_live):
        return
    if isinstance(value, SEQUENCES):
        changes.optional.append((*path, min(len(value), len(parent.steps))))
    elif isinstance(value, dict):
        # A dict that is built for each call may simply have been written differently each time,
        # and then an optimizer that is in only one of them must not pass unnoticed.
        for step in sorted(now.keys() ^ parent.steps, key=repr):
            if kept or (not holds_stateful(now[step]) if step in now else path):
                changes.optional.append(path + step)


def _are_equal(old: Any, new: Any) -> bool:
    """Whether `new` is a copy of `old`, which may have been given another device or dtype."""
    if old is new:
        return True
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return _are_equal_tensors(local_memory(old), local_memory(new))
    if has_state_dict(old) or has_state_dict(new) or isinstance(old, torch.Tensor):
        return False
    if type(old) in SCALARS:
        return type(old) is type(new) and repr(old) == repr(new)
    if is_array(old) and is_array(new) and not old.dtype.hasobject:
        return bool(old.shape == new.shape and old.astype(new.dtype).tobytes() == new.tobytes())
    if isinstance(old, (dict, *SEQUENCES)) or object_state(old) is not MISSING:
        first, second = children_of(old), children_of(new)
        if first or second:
            return first.keys() == second.keys() and all(
                _are_equal(item, second[step]) for step, item in first.items()
            )
    return pickle.dumps(old) == pickle.dumps(new)


def _are_equal_tensors(old: torch.Tensor | None, new: torch.Tensor | None) -> bool:
    if old is None or new is None or old.shape != new.shape:
        return False
    # Most that differ do so in their first elements, which saves converting and reading the rest.
    start = (*[slice(1)] * (old.ndim - 1), slice(_SAMPLE_ELEMENTS))[: old.ndim]
    return all(
        torch.equal(as_bits(first.detach().to(second)), as_bits(second.detach()))
        for first, second in ((old[start], new[start]), (old, new))
    )


def read_back_warning(paths: list[Path]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return (
        f"{', '.join(map(show, paths[:3]))}{more}: restore puts a new value in the state and "
        "leaves the first as it is, since something else may need that; a variable or a model "
        "that is to have the saved value must take it from the state after restore"
    )


def is_added(origins: Origins, changes: Changes, state: Any, path: Path) -> bool:
    """Whether a restart's state will have no object to load what is now at `path` into.

    That takes a container that the run has kept. One that it builds anew for each call only lends
    names to the script's variables, which it may well make after the restore.
    """
    origin, value, in_kept = origins.root, state, False
    if path in origins.by_path and origins.by_path[path].has_state_dict:
        return path in changes.replaced
    while path and origins.root.steps:
        in_kept |= origin.is_still(value)
        step = path[:1] if path[:1] in origin.children else path[:2]
        if step not in origin.children:
            return in_kept
        origin, value, path = origin.children[step], children_of(value).get(step), path[len(step) :]
    return False
