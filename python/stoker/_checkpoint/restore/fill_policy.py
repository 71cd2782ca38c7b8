"""Decides which of a new state's plain values one restore fills, and which it replaces."""

import torch
from torch import nn

from stoker._checkpoint.state.changes import Changes
from stoker._checkpoint.state.objects import Path
from stoker._checkpoint.state.origins import Origin, Origins

from .aliasing import Firmness
from .tree import Branch, Node, SavedTensor, SavedValue, holds_object


class FillPolicy:
    """Joins `changes`, which the checkpoint records of its run, with the new state's `origins`.

    A value is replaced only where the script can see that. In `restore({"w": w})` it cannot, so
    there `w` is filled whatever the run did.
    """

    def __init__(self, origins: Origins, changes: Changes | None, left_out: set[Path]) -> None:
        """`left_out` has the checkpoint's top-level keys that a partial restore's state lacks."""
        self._origins = origins.by_path
        self._replaced: set[Path] = set()
        self._replaced_whole: set[Path] = set()  # Along with their items that have no origins.
        self._copied: set[Path] = set()
        self.guessed: list[Path] = []  # Replaced though in use, and without proof that it is right.
        self._optional: set[Path] = set()
        self._knows_start = changes is not None and changes.from_restore
        self._began_with_save = changes is not None and not changes.from_restore
        if changes is None:  # Release 0.1.0, the C++ client and stock DCP record none.
            return
        saved_views = set(changes.views)
        # A part of a larger block is the run's own only if the run began with that same part.
        other_views = {
            path
            for path, offset in origins.views.items()
            if (path, offset) not in saved_views and not self._belongs_to_model(path)
        }
        replaced = set(filter(self._can_replace, (*changes.replaced, *other_views)))
        doubtful = set(filter(self._can_replace, changes.doubtful))
        if left_out.issubset(changes.optional):
            self._optional = set(changes.optional)
            doubtful -= replaced
        else:  # What a run did with its own objects says little about those of an evaluation.
            doubtful |= replaced
        model = self._only_model(doubtful) if doubtful else set()
        self.guessed = self._in_use(doubtful - model) if doubtful else []
        self._replaced = replaced.union(self.guessed) - model
        self._replaced_whole = {each for each in self._replaced if self._origins[each].omits_items}
        self._copied = set(filter(self._can_replace, changes.copied)) - self._replaced

    def _can_replace(self, path: Path) -> bool:
        """A stateful object is always loaded, unless it stands at another key too."""
        if not self.is_readable(path):
            return False
        return not self._origins[path].has_state_dict or self._origins[path].siblings > 1

    def _only_model(self, doubtful: set[Path]) -> set[Path]:
        """The paths of models' state dicts and their items, if no other model would be loaded."""
        found: set[Path] = set()
        for path, origin in self._origins.items():
            if isinstance(origin.get(), nn.Module):
                return set()
            if _shows_model(origin) and (path or origin.is_state_dict):
                items = {path + step for step in origin.children}
                if origin.is_state_dict and items.isdisjoint(doubtful):
                    return set()
                found |= {path, *items}
        return found

    def _in_use(self, paths: set[Path]) -> list[Path]:
        """Those of `paths` that something else uses, itself or through another of them."""
        found: list[Path] = []
        reached: set[Path] = set()
        for path, origin in self._origins.items():
            if path in paths and not origin.is_trained and (origin.is_in_use or path in reached):
                found.append(path)
                reached.update(path + step for step in origin.children)
        return found

    def is_readable(self, path: Path) -> bool:
        return path in self._origins and self._origins[path].is_readable

    def shows_replacement(self, path: Path) -> bool:
        """As `is_readable`, but also for the items of long plain data, which have no origins."""
        if path in self._origins:
            return self.is_readable(path)
        while path not in self._origins:
            path = path[:-1]
        holder = self._origins[path]
        return holder.is_readable or (holder.is_held and not isinstance(holder.get(), tuple))

    def replaces(self, path: Path) -> bool:
        if path in self._origins or not self._replaced_whole:
            return path in self._replaced
        while path not in self._origins:
            path = path[:-1]
        return path in self._replaced_whole

    def copies(self, path: Path) -> bool:
        """Whether to fill the value and also put a copy in its place, as the run had done."""
        return path in self._copied

    def is_optional(self, path: Path) -> bool:
        """Whether the run added or dropped this key, or a list's items from this one on."""
        return path in self._optional

    def may_gain(self, path: Path, saved: Node) -> bool:
        """Whether the dict at `path` takes a key that the run is not known to have added."""
        if self._knows_start or path not in self._origins:
            return False
        origin = self._origins[path]
        has_weights = any(each.is_alias or each.is_trained for each in origin.children.values())
        if not path:  # A note such as the epoch or the loss, but nothing that may be a weight.
            is_number = isinstance(saved, SavedTensor) and not saved.shape and not has_weights
            is_buffer = isinstance(saved, Branch) and saved.kind == "buffer"
            is_note = is_number or is_buffer or isinstance(saved, SavedValue)
            return is_note and origin.is_held and self._began_with_save
        has_objects = any(each.has_state_dict for each in origin.children.values())
        return origin.is_readable and not (has_weights or has_objects or holds_object(saved))

    def may_have_outgrown(self, path: Path, saved: SavedTensor, own: torch.Tensor) -> bool:
        """Whether `own` looks like the start of a counter or a history that became `saved`.

        This is a guess for runs whose start is unknown. It is made only where to replace `own`
        cannot leave a model or one of the script's variables unfilled.
        """
        if not self.is_readable(path) or self._belongs_to_model(path):
            return False
        if not own.numel():
            return True
        if self._knows_start or self._origins[path].is_in_use:
            return False
        if own.ndim == 0 or own.shape == saved.shape:
            return not own.is_floating_point() or own.shape != saved.shape
        if own.ndim != len(saved.shape):
            return False
        growth = [then - now for now, then in zip(own.shape, saved.shape, strict=True)]
        return min(growth) >= 0 and growth.count(0) == own.ndim - 1

    def _belongs_to_model(self, path: Path) -> bool:
        parent = self._origins.get(path[:-1])
        return self._origins[path].is_trained or (parent is not None and parent.is_state_dict)

    def firmness(self, path: Path) -> Firmness:
        """How much it matters to fill this very tensor, when another wants the same memory."""
        if not self.is_readable(path) or self._origins[path].is_trained:
            return Firmness.FIRM
        return Firmness.STATE_DICT if self._belongs_to_model(path) else Firmness.LOOSE


def _shows_model(origin: Origin) -> bool:
    """Whether it looks like the state dict of a model that is alive, rather than a copy of one."""
    tensors = [
        each
        for step, each in origin.children.items()
        if each.is_tensor and isinstance(step[-1], str)
    ]
    live = [each.is_alias or each.is_trained for each in tensors]
    return any(live) and (origin.is_state_dict or all(live))
