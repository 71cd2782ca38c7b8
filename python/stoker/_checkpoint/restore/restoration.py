"""Fills a state from an open checkpoint in three steps: match, read, apply."""

import collections
import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stoker import Error, InvalidArgument
from stoker._checkpoint.state.objects import (
    MISSING,
    SCALARS,
    Path,
    class_name,
    holds_live_state,
    holds_stateful,
    is_stateful,
    show,
)
from stoker._checkpoint.state.shards import is_sharded

from . import match_containers, match_module, match_optimizer, match_stateful, match_tensors
from .matcher import PRIVATE, Build, Matcher, Scope, constant, describe
from .tree import Branch, Node, SavedOptimizer, SavedTensor, SavedValue, Unmapped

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
    "object": "plain object",
    "stateful": "stateful object",
}


class Restoration(Matcher):
    """`prepare` changes nothing, `read` overwrites tensors, and `apply` changes the rest."""

    def prepare(self, name: str) -> None:
        """Raises `InvalidArgument` with every way in which the checkpoint `name` does not fit."""
        self._matched: dict[Path, tuple[Any, Build]] = {}
        self._build = self.match(self.root, self.state, (), Scope())
        self.problems += self.reuse.refusals(self.destinations.settle_shared_memory())
        if self.partial and not self.problems:
            self._check_something_is_filled()
        if problems := self.problems + self.destinations.conflicts():
            if all(each.endswith(": in the checkpoint, but not in the state") for each in problems):
                problems[-1] += "; to leave out what the state lacks, pass partial=True"
            raise InvalidArgument(
                f"{name} does not fit the state, so nothing was restored:\n  "
                + "\n  ".join(problems)
            )

    def _check_something_is_filled(self) -> None:
        """A partial restore that only matched a counter or two would pass for a success."""
        if not self.filled_modules:
            for path, module in self.index.modules:
                if next(module.parameters(), None) is not None:
                    self.problem(path, match_containers.NOTHING_FILLED)
        keys = [str(key) for key in self.state] if isinstance(self.state, dict) else []
        if keys and not self.problems and set(keys) <= set(self.missing):
            self.problem((), "none of its keys is in the checkpoint")

    def read(self) -> None:
        self.destinations.read()

    def apply(self) -> None:
        with torch.no_grad():
            self._build()
            for build in self.last:
                build()

    def close(self) -> None:
        """Lets go of the state at once. Its values would look used until a garbage collection."""
        vars(self).clear()

    def match(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        if not scope.in_place or isinstance(node, Unmapped):
            return self._match(node, template, path, scope)
        if self.reuse.copies(path) and not (isinstance(node, Branch) and node.kind == "same"):
            fill = self._match(node, template, path, scope)
            copy = self._match(node, template if is_sharded(template) else MISSING, path, PRIVATE)
            return lambda: (fill(), copy())[1]
        if self.reuse.replaces(path):
            if is_sharded(template):  # It still says how the new tensor is to be sharded.
                scope = PRIVATE
            elif isinstance(template, torch.Tensor | nn.Module) or not _same_kind(node, template):
                template = MISSING
        return self._match(node, template, path, scope)

    def _match(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        if isinstance(node, SavedTensor) and isinstance(template, torch.Tensor):
            return match_tensors.dense(self, node, template, path, scope)
        if isinstance(node, Unmapped):
            if node.reason:
                return self.problem(path, node.reason)
            if self.source.exact and template is not MISSING:
                self.missing.append(show(path))
            return self.keep(template, scope)
        if isinstance(node, Branch) and node.kind == "same":
            first, build = self._matched.get(node.about, (MISSING, None))
            is_free = template is MISSING or template is None
            is_copy = scope.private and not is_stateful(template)
            if build is not None and (template is first or is_free or is_copy):
                return build
            node = node.children[0]
        if type(template) not in SCALARS and is_stateful(template):
            build = self._stateful(node, template, path, scope)
        else:
            build = self._plain(node, template, path, scope)
        if scope.in_place or (scope.private and not isinstance(node, SavedTensor)):
            # One object may stand at several paths, and must be built once.
            build = functools.cache(build)
            self._matched[path] = template, build
        return build

    def _stateful(self, node: Node, target: Any, path: Path, scope: Scope) -> Build:
        if scope.in_place and not self.may_refill(target, path, scope) and self.source.exact:
            return self.problem(path, "stands twice in the state, but not in the checkpoint")
        wrapped = isinstance(node, Branch) and node.kind in ("module", "stateful")
        inner = node.children[0] if wrapped and isinstance(node, Branch) else node
        if isinstance(inner, Unmapped):
            return self.match(inner, target, path, Scope())
        kind = getattr(node, "cls", None) if wrapped or isinstance(node, SavedOptimizer) else None
        if not self.check_kind(kind, target, path):
            return constant(MISSING)
        if isinstance(target, Optimizer):
            build = match_optimizer.optimizer(self, inner, target, path, verbatim=wrapped)
            if build is not None:
                return build
        is_dict = isinstance(inner, Branch) and inner.kind == "dict"
        if isinstance(node, SavedOptimizer) or not (wrapped or is_dict):
            return self._mismatch(node, target, path)
        if isinstance(target, nn.Module) and isinstance(inner, Branch) and is_dict:
            return match_module.module(self, inner, target, path)
        self.filled_modules += isinstance(target, nn.Module)
        generators = node.extras if isinstance(node, Branch) and node.kind == "stateful" else None
        return match_stateful.other(self, inner, generators, target, path)

    def _plain(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        if isinstance(node, SavedValue):
            return self._value(node, template, path, scope)
        if isinstance(node, Unmapped):
            return self.match(node, template, path, scope)
        is_object = isinstance(node, SavedOptimizer) or (
            isinstance(node, Branch) and node.kind in ("module", "stateful")
        )
        can_be_made = scope.private or (is_object and match_stateful.was_added(node, scope))
        if is_object and can_be_made and not isinstance(template, dict):
            return match_stateful.new_object(self, node, path)
        # An object with no counterpart in the state comes back as its state dict.
        if isinstance(node, SavedOptimizer):
            return self._plain(node.body, template, path, scope)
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
        """Whether a node may take the place of `template`: a placeholder yields to anything."""
        fits = _same_kind(node, template)
        if isinstance(template, torch.Tensor):
            return fits or not scope.strict
        if not (path or isinstance(template, dict | list)):
            return fits and _is_class(node, template)
        return fits or (bool(path) and not (scope.in_place and holds_live_state(template)))

    def _value(self, node: SavedValue, template: Any, path: Path, scope: Scope) -> Build:
        value = self.load(node, path)
        if value is MISSING or type(template) in SCALARS or template is MISSING:
            return constant(value)
        is_weight = isinstance(template, torch.Tensor) and scope.strict and template.ndim > 0
        if (is_weight and value is not None) or (scope.in_place and holds_stateful(template)):
            return self.problem(
                path, f"{describe(value)} in the checkpoint, but {describe(template)} in the state"
            )
        if scope.in_place:
            return lambda: self.refiller.refill(template, value, path)
        return constant(value)

    def _mismatch(self, node: Node, template: Any, path: Path) -> Build:
        if isinstance(node, Branch):
            saved = f"a {_NOUNS.get(node.kind, node.kind)}"
        else:
            nouns = {SavedTensor: "a tensor", SavedOptimizer: "an optimizer"}
            saved = nouns.get(type(node), "a plain value")
        return self.problem(
            path, f"{saved} in the checkpoint, but {describe(template)} in the state"
        )


def _same_kind(node: Node, template: Any) -> bool:
    """Whether `node` has parts that could be matched with those of `template`."""
    if not isinstance(node, Branch):
        return isinstance(node, SavedValue) or isinstance(template, torch.Tensor)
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
    """A class's own methods, or torch's constructors, may refuse the parts that were saved."""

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
