"""Walks a saved tree beside a state, and works out how to restore each part of it.

`Matcher.match` picks the function for each node from the `match_*` modules. Those match the parts
of their node with `Matcher.match` in turn, and report to the matcher what does not fit. No part of
the state is changed here: see `scope` for how the changes are put off.
"""

import collections
import contextlib
import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from stoker import Error, InvalidArgument
from stoker._checkpoint.state.class_labels import kind_of
from stoker._checkpoint.state.module_code import own_code, registered
from stoker._checkpoint.state.modules import StateDicts
from stoker._checkpoint.state.objects import (
    MISSING,
    SCALARS,
    Path,
    class_name,
    holds_live_state,
    is_stateful,
    show,
)
from stoker._checkpoint.state.optimizers import ParameterIndex
from stoker._checkpoint.state.origins import Origins
from stoker._checkpoint.state.pickling import Trust, UntrustedError
from stoker._checkpoint.state.shards import ShardFinder, is_dtensor, is_sharded, sharded_dimensions

from . import (
    match_containers,
    match_module,
    match_optimizer,
    match_stateful,
    match_tensors,
    match_values,
)
from .destinations import Destinations
from .fill_policy import FillPolicy
from .loading_guard import LoadingGuard
from .refilling import Refiller
from .scope import PRIVATE, Build, Scope, constant
from .tree import (
    Branch,
    Node,
    NotSaved,
    SavedOptimizer,
    SavedTensor,
    SavedValue,
    Source,
    entries_of,
)

_BRANCHES = {
    "dict": match_containers.mapping,
    "list": match_containers.sequence,
    "tuple": match_containers.sequence,
    "deque": match_containers.sequence,
    "object": match_containers.plain_object,
    "composite": match_tensors.composite,
    "subclass": match_tensors.subclass,
    "attributed": match_tensors.attributed,
}
_NOUNS = dict.fromkeys(("composite", "subclass", "attributed"), "tensor") | {
    "buffer": "plain value",
    "object": "plain object",
    "stateful": "stateful object",
}


class Matcher:
    """Matches one state with one checkpoint, and gathers the reads and the problems that result."""

    def __init__(
        self,
        source: Source,
        state: Any,
        origins: Origins,
        *,
        weights_only: bool,
        cast: bool,
        partial: bool,
    ) -> None:
        self.source = source
        self.state = state
        self.cast = cast
        self.partial = partial
        self.trust = Trust(weights_only)
        self.trust.vouch(state)
        self.problems: list[str] = []
        self.missing: list[str] = []  # The keys of the state that are left as they were.
        self.filled_modules = 0
        self.state_dicts = StateDicts()
        self.last: list[Build] = []  # These run after every other build.
        self.bulk_values: dict[Path, match_values.Places] = {}  # For links from later ones.
        self._matched: dict[Path, tuple[Any, Build]] = {}  # For paths that a later one repeats.
        self._refilled: dict[int, Any] = {}
        self.root = source.root(self.trust)
        saved_keys: set[Path] = {(str(key),) for key in entries_of(self.root)}
        self.policy = FillPolicy(
            origins, source.changes, saved_keys - origins.root.steps if partial else set()
        )
        self.destinations = Destinations(source, ShardFinder(), self.policy.shows_replacement)
        self.guard = LoadingGuard(origins, self.destinations)
        self.refiller = Refiller(self._refilled, self.policy, self.destinations.arrays)

    def match_state(self) -> Build:
        """Matches the whole state. Whatever does not fit is then listed in `problems`."""
        build = self.match(self.root, self.state, (), Scope())
        self.destinations.resolve_shared_memory()
        if self.partial and not self.problems:
            self._check_something_is_filled()
        self.problems += self.destinations.conflicts()
        return build

    def _check_something_is_filled(self) -> None:
        """Refuses a partial restore that matched no weights, which would pass for a success."""
        if not self.filled_modules:
            for path, module in self.index.modules:
                if next(module.parameters(), None) is not None:
                    self.problem(path, match_containers.NOTHING_FILLED)
        keys = [str(key) for key in self.state] if isinstance(self.state, dict) else []
        if keys and not self.problems and set(keys) <= set(self.missing):
            self.problem((), "none of its keys is in the checkpoint")

    def match(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        """Matches any node, once the fill policy has said whether `template` may be reused."""
        if not scope.in_place or isinstance(node, NotSaved):
            return self._match(node, template, path, scope)
        if self.policy.copies(path) and not (isinstance(node, Branch) and node.kind == "same"):
            fill = self._match(node, template, path, scope)
            copy = self._match(node, template if is_sharded(template) else MISSING, path, PRIVATE)
            return lambda: (fill(), copy())[1]
        if self.policy.replaces(path):
            if is_sharded(template):  # It still says how the new tensor is to be sharded.
                scope = PRIVATE
            elif isinstance(template, torch.Tensor | nn.Module) or not _same_kind(node, template):
                template = MISSING
        return self._match(node, template, path, scope)

    def _match(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        """Chooses by the template: a stateful object is loaded, and all else is plain data."""
        if isinstance(node, SavedTensor) and isinstance(template, torch.Tensor):
            return match_tensors.dense(self, node, template, path, scope)
        if isinstance(node, NotSaved):
            if node.reason:
                return self.problem(path, node.reason)
            if self.source.exact and template is not MISSING:
                self.missing.append(show(path))
            return self.keep(template, scope)
        if isinstance(node, Branch) and node.kind == "same":
            # The saved state had this object at an earlier path too. It stays one object, unless
            # the state has a different one here, which is then filled by itself.
            first, build = self._matched.get(node.about, (MISSING, None))
            is_free = template is MISSING or template is None
            is_copy = scope.private and not is_stateful(template)
            if build is not None and (template is first or is_free or is_copy):
                return build
            node = node.children[0]
        if type(template) not in SCALARS and is_stateful(template):
            build = self._stateful(node, template, path, scope)
        else:
            build = self.plain(node, template, path, scope)
        if scope.in_place or (scope.private and not isinstance(node, SavedTensor)):
            # One object may stand at several paths, and must be built once.
            build = functools.cache(build)
            self._matched[path] = template, build
        return build

    def _stateful(self, node: Node, target: Any, path: Path, scope: Scope) -> Build:
        """Matches a node with a module, an optimizer or another object that loads a state dict."""
        if scope.in_place and not self.may_refill(target, path, scope) and self.source.exact:
            return self.problem(path, "stands twice in the state, but not in the checkpoint")
        wrapped = isinstance(node, Branch) and node.kind in ("module", "stateful")
        inner = node.children[0] if wrapped and isinstance(node, Branch) else node
        if isinstance(inner, NotSaved):
            return self.match(inner, target, path, Scope())
        kind = getattr(node, "cls", None) if wrapped or isinstance(node, SavedOptimizer) else None
        if not self._check_kind(kind, target, path):
            return constant(MISSING)
        if isinstance(target, Optimizer):
            build = match_optimizer.optimizer(self, inner, target, path, verbatim=wrapped)
            if build is not None:
                return build
        is_dict = isinstance(inner, Branch) and inner.kind == "dict"
        is_bulk_dict = isinstance(inner, SavedValue) and inner.is_bulk_dict
        if isinstance(node, SavedOptimizer) or not (wrapped or is_dict or is_bulk_dict):
            return self._mismatch(node, target, path)
        if isinstance(target, nn.Module) and isinstance(inner, Branch) and is_dict:
            return match_module.module(self, inner, target, path)
        self.filled_modules += isinstance(target, nn.Module)
        generators = node.extras if isinstance(node, Branch) and node.kind == "stateful" else None
        return match_stateful.other(self, inner, generators, target, path)

    def plain(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        """Matches a node with anything else: a container, a tensor, a scalar or nothing."""
        if isinstance(node, SavedValue):
            return match_values.pickled(self, node, template, path, scope)
        if isinstance(node, Branch) and node.kind == "buffer":
            return match_values.buffer(self, node, template, path, scope)
        if isinstance(node, NotSaved):
            return self.match(node, template, path, scope)
        is_object = isinstance(node, SavedOptimizer) or (
            isinstance(node, Branch) and node.kind in ("module", "stateful")
        )
        can_be_made = scope.private or (is_object and match_stateful.was_added(node, scope))
        if is_object and can_be_made and not isinstance(template, dict):
            return match_stateful.new_object(self, node, path)
        # An object with no counterpart in the state comes back as its state dict.
        if isinstance(node, SavedOptimizer):
            return self.plain(node.body, template, path, scope)
        if isinstance(node, Branch) and node.kind in ("module", "stateful"):
            inner = scope._replace(detached=node.kind == "module")
            return self.match(node.children[0], template, path, inner)
        if not self._can_stand_for(node, template, path, scope):
            return self._mismatch(node, template, path)
        if isinstance(node, SavedTensor):
            return match_tensors.dense(self, node, template, path, scope)
        return _naming_errors(_BRANCHES[node.kind](self, node, template, path, scope), path)

    @staticmethod
    def _can_stand_for(node: SavedTensor | Branch, template: Any, path: Path, scope: Scope) -> bool:
        """Whether `node` may take the place of `template`. One with nothing live always yields."""
        fits = _same_kind(node, template)
        if isinstance(template, torch.Tensor):
            return fits or not scope.strict
        if not (path or isinstance(template, dict | list)):
            return fits and _is_class(node, template)
        return fits or (bool(path) and not (scope.in_place and holds_live_state(template)))

    def _mismatch(self, node: Node, template: Any, path: Path) -> Build:
        if isinstance(node, Branch):
            saved = f"a {_NOUNS.get(node.kind, node.kind)}"
        else:
            nouns = {SavedTensor: "a tensor", SavedOptimizer: "an optimizer"}
            saved = nouns.get(type(node), "a plain value")
        return self.problem(
            path, f"{saved} in the checkpoint, but {match_values.describe(template)} in the state"
        )

    def _check_kind(self, saved: str | None, target: Any, path: Path) -> bool:
        """Whether `target` may take the state of the class that `saved` names."""
        if saved is None or self.cast or saved == (own := kind_of(target)):
            return True
        noun = "optimizer" if isinstance(target, torch.optim.Optimizer) else "object"
        self.problem(
            path,
            f"saved by another kind of {noun}: {saved} in the checkpoint, but {own} in the state; "
            "cast=True loads it all the same",
        )
        return False

    # The rest is what the `match_*` modules have in common.

    @functools.cached_property
    def index(self) -> ParameterIndex:
        return ParameterIndex(self.state, self.state_dicts)

    def build_at(self, path: Path) -> Any:
        """The restored value at `path`, or MISSING. Only a build may call this."""
        return self._matched[path][1]() if path in self._matched else MISSING

    def problem(self, path: Path, text: str) -> Build:
        """Records a mismatch. Matching goes on, so that one error can list them all."""
        self.problems.append(f"{show(path)}: {text}")
        return constant(MISSING)

    def keep(self, template: Any, scope: Scope) -> Build:
        """Leaves a part of the template as it is, since the checkpoint has nothing for it."""
        if scope.private:
            template = tree_map_only(torch.Tensor, lambda own: own.detach().clone(), template)
        return constant(template)

    @functools.cached_property
    def reshapable(self) -> set[int]:
        """The identities of the parameters that their modules' loading code may yet resize."""
        found = set()
        for _, module in self.index.modules:
            if loading := own_code(module).loading:
                found |= {
                    id(t) for name, t in registered(module).items() if name.startswith(loading)
                }
        return found

    @functools.cached_property
    def _sharded_parameters(self) -> dict[Any, torch.Tensor]:
        found: dict[Any, torch.Tensor] = {}
        for _, module in self.index.modules:
            for param in filter(is_dtensor, module.parameters()):
                dimensions = tuple(sharded_dimensions(param) or ())
                found.setdefault((tuple(param.shape), dimensions), param)
                found.setdefault(len(dimensions), param)
        return found

    def sharded_like(self, saved: SavedTensor) -> torch.Tensor | None:
        """A parameter on whose mesh to put a saved DTensor that has no counterpart in the state."""
        if not (dimensions := saved.about.get("sharded")):
            return None
        alike = self._sharded_parameters.get((saved.shape, tuple(dimensions)))
        return self._sharded_parameters.get(len(dimensions)) if alike is None else alike

    def load(self, saved: SavedValue, path: Path) -> Any:
        """Unpickles a value. If it cannot, this records a problem and returns MISSING."""
        try:
            return self.source.load(saved, self.trust)
        except Error:
            raise
        except UntrustedError as error:
            return self.problem(path, str(error))()
        except Exception as error:
            return self.problem(path, f"cannot be unpickled: {error!r}")()

    def keys(self, node: Branch, path: Path) -> list[Any] | None:
        """A saved dict's keys. If they do not load, this records a problem and returns None."""
        if not isinstance(node.keys, SavedValue):
            return node.keys
        keys = self.load(node.keys, path)
        if keys is MISSING:
            return None
        with contextlib.suppress(TypeError):
            if type(keys) is tuple and len(set(keys)) == len(node.children):
                return list(keys)
        self.problem(path, "its saved keys do not fit its saved values")
        return None

    def find_class(self, name: str, template: Any, base: type, path: Path) -> Any:
        """The class called `name`. If it is refused, this records a problem and returns None."""
        if class_name(type(template)) == name:
            return type(template)
        try:
            found = self.trust.find(name)
        except (UntrustedError, ImportError, AttributeError) as error:
            self.problem(path, str(error))
            return None
        if not (isinstance(found, type) and issubclass(found, base)):
            self.problem(path, f"{name} is not a subclass of {base.__name__}")
            return None
        return found

    def may_refill(self, template: Any, path: Path, scope: Scope) -> bool:
        """Whether `template` may be changed in place. An object at two paths is filled once."""
        if not scope.in_place or id(template) in self._refilled or self.policy.replaces(path):
            return False
        self._refilled[id(template)] = template
        return True


def _same_kind(node: Node, template: Any) -> bool:
    """Whether `node` has parts that could be matched with those of `template`."""
    if not isinstance(node, Branch):
        return isinstance(node, SavedValue) or isinstance(template, torch.Tensor)
    if node.kind == "buffer":
        return True
    if node.kind == "same":
        return _same_kind(node.children[0], template)
    if isinstance(template, torch.Tensor):
        return _NOUNS.get(node.kind) == "tensor"
    if isinstance(template, dict):
        return node.kind == "dict"
    if isinstance(template, list | tuple | collections.deque):
        return node.kind in ("list", "tuple", "deque")
    return node.kind == "object"


def _naming_errors(build: Build, path: Path) -> Build:
    """Adds the path to what a class's own methods or torch's constructors raise in `build`."""

    def named() -> Any:
        try:
            return build()
        except Error:
            raise
        except Exception as error:
            raise InvalidArgument(
                f"{show(path)} cannot be rebuilt from what was saved, so the state is only partly "
                f"restored: {error!r}"
            ) from error

    return named


def _is_class(node: Node, template: Any) -> bool:
    return isinstance(node, Branch) and node.cls == class_name(type(template))
