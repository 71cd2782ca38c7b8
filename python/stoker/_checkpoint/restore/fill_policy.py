"""Decides which of a new state's plain values one restore fills, and which it replaces."""

import torch

from stoker._checkpoint.state.changes import Changes
from stoker._checkpoint.state.objects import Path, show
from stoker._checkpoint.state.origins import Origins

from .aliasing import Firmness
from .tree import SavedTensor

_WAY_OUT = (
    "put None or a copy there and read it from the state afterwards, or, to load a model, put the "
    "model itself there"
)


class FillPolicy:
    """Joins `changes`, which the checkpoint records of its run, with the new state's `origins`.

    A value is replaced only where the script can see that. In `restore({"w": w})` it cannot, so
    there `w` is filled whatever the run did.
    """

    def __init__(self, origins: Origins, changes: Changes | None, left_out: set[Path]) -> None:
        """`left_out` has the checkpoint's top-level keys that a partial restore's state lacks."""
        self._origins = origins.by_path
        self._replaced: set[Path] = set()
        self._copied: set[Path] = set()
        self._doubtful: set[Path] = set()
        self._optional: set[Path] = set()
        self._knows_start = changes is not None and changes.from_restore
        self._is_other_script = False
        if changes is None:  # Release 0.1.0, the C++ client and stock DCP record none.
            return
        saved_views = set(changes.views)
        # A part of a larger block is the run's own only if the run began with that same part.
        other_views = {
            path
            for path, offset in origins.views.items()
            if (path, offset) not in saved_views and not self._belongs_to_model(path)
        }
        self._replaced = set(filter(self.is_readable, (*changes.replaced, *other_views)))
        self._copied = set(filter(self.is_readable, changes.copied)) - self._replaced
        self._doubtful = set(filter(self.is_readable, changes.doubtful)) - self._replaced
        # What a run did with its own objects says little about those of, say, an evaluation.
        self._is_other_script = not left_out.issubset(changes.optional)
        self._optional = set() if self._is_other_script else set(changes.optional)

    def is_readable(self, path: Path) -> bool:
        return path in self._origins and self._origins[path].is_readable

    def replaces(self, path: Path) -> bool:
        return path in self._replaced

    def copies(self, path: Path) -> bool:
        """Whether to fill the value and also put a copy in its place, as the run had done."""
        return path in self._copied

    def is_optional(self, path: Path) -> bool:
        """Whether the run added or dropped this key, or a list's items from this one on."""
        return path in self._optional

    def may_gain_keys(self, path: Path) -> bool:
        """Whether a dict of tensors takes keys that the run is not known to have added."""
        if self._knows_start or not self.is_readable(path):
            return False
        children = self._origins[path].children.values()
        return not any(each.is_alias or each.is_trained or each.has_state_dict for each in children)

    def may_have_outgrown(self, path: Path, saved: SavedTensor, own: torch.Tensor) -> bool:
        """Whether `own` looks like the start of a counter or a history that became `saved`.

        This is a guess for runs whose start is unknown. It is made only where to replace `own`
        cannot leave a model or one of the script's variables unfilled.
        """
        if not self.is_readable(path) or self._belongs_to_model(path):
            return False
        if not own.numel():
            return True
        if self._knows_start or self._is_in_use(path):
            return False
        if own.ndim == 0 or own.shape == saved.shape:
            return not own.is_floating_point() or own.shape != saved.shape
        if own.ndim != len(saved.shape):
            return False
        growth = [then - now for now, then in zip(own.shape, saved.shape, strict=True)]
        return min(growth) >= 0 and growth.count(0) == own.ndim - 1

    def refusals(self, settled: set[Path]) -> list[str]:
        """The values for which either way could be wrong, since something else uses them.

        `settled` are those that must be replaced in any case, because a module needs their memory.
        """
        unclear = self._doubtful | (self._replaced if self._is_other_script else set())
        cause = (
            "this state is only a part of that run's"
            if self._is_other_script
            else "that run did not begin with a restore"
        )
        return [
            f"{show(path)}: the run that saved it had replaced it, but the state's is also in use "
            f"elsewhere, and since {cause}, it is unclear whether to overwrite that; {_WAY_OUT}"
            for path in sorted(filter(self._is_in_use, unclear - settled), key=repr)
        ]

    def _is_in_use(self, path: Path) -> bool:
        return self._origins[path].is_held or self._origins[path].is_alias

    def _belongs_to_model(self, path: Path) -> bool:
        parent = self._origins.get(path[:-1])
        return self._origins[path].is_trained or (parent is not None and parent.is_state_dict)

    def firmness(self, path: Path) -> Firmness:
        """How much it matters to fill this very tensor, when another claims the same memory."""
        if not self.is_readable(path) or self._origins[path].is_trained:
            return Firmness.FIRM
        return Firmness.STATE_DICT if self._belongs_to_model(path) else Firmness.LOOSE
