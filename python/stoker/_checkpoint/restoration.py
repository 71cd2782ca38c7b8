"""Fills a state from an open checkpoint in three steps: match, read, apply."""

import collections
import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stoker import InvalidArgument

from . import match_containers, match_optimizer, match_stateful, match_tensors, optimizers
from .matcher import Build, Matcher, Scope, constant, describe
from .objects import (
    MISSING,
    SCALARS,
    Path,
    class_name,
    holds_live_state,
    holds_stateful,
    is_stateful,
)
from .tree import Branch, Node, SavedOptimizer, SavedTensor, SavedValue, Unmapped

_BRANCHES = {
    "dict": match_containers.mapping,
    "list": match_containers.sequence,
    "tuple": match_containers.sequence,
    "deque": match_containers.sequence,
    "object": match_containers.plain_object,
    "composite": match_tensors.composite,
    "subclass": match_tensors.subclass,
}
_NOUNS = {"composite": "tensor", "subclass": "tensor", "object": "plain object"}


class Restoration(Matcher):
    """`prepare` changes nothing, `read` overwrites tensors, and `apply` changes the rest."""

    def prepare(self, name: str) -> None:
        """Raises `InvalidArgument` with every way in which the checkpoint `name` does not fit."""
        self._matched: dict[Path, tuple[Any, Build]] = {}
        root = self.source.root(self.trust)
        self._build = self.match(root, self.state, (), Scope())
        if problems := self.problems + self.destinations.conflicts():
            if all(each.endswith(": in the checkpoint, but not in the state") for each in problems):
                problems[-1] += "; to leave out what the state lacks, pass partial=True"
            raise InvalidArgument(
                f"{name} does not fit the state, so nothing was restored:\n  "
                + "\n  ".join(problems)
            )

    def read(self) -> None:
        self.destinations.read()

    def apply(self) -> None:
        with torch.no_grad():
            self._build()
            for build in self.last:
                build()

    def match(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        if isinstance(node, SavedTensor) and isinstance(template, torch.Tensor):
            return match_tensors.dense(self, node, template, path, scope)
        if isinstance(node, Unmapped):
            return self.problem(path, node.reason) if node.reason else constant(template)
        if isinstance(node, Branch) and node.kind == "same":
            first, build = self._matched.get(node.about, (MISSING, None))
            if build is not None and (template is first or template is MISSING or template is None):
                return build
            node = node.children[0]
        if type(template) not in SCALARS and is_stateful(template):
            build = self._stateful(node, template, path, scope)
        else:
            build = self._plain(node, template, path, scope)
        if scope.in_place:
            # One object may stand at several paths, and must be built once.
            build = functools.cache(build)
            self._matched[path] = template, build
        return build

    def _stateful(self, node: Node, target: Any, path: Path, scope: Scope) -> Build:
        if scope.in_place and not self.may_refill(target, scope) and self.source.exact:
            return self.problem(path, "stands twice in the state, but not in the checkpoint")
        wrapped = isinstance(node, Branch) and node.kind in ("module", "stateful")
        inner = node.children[0] if wrapped and isinstance(node, Branch) else node
        if isinstance(inner, Unmapped):
            return self.match(inner, target, path, Scope())
        if isinstance(target, Optimizer):
            own = target.state_dict()
            if optimizers.has_usual_form(target, own):
                return match_optimizer.optimizer(self, inner, target, own, path)
        is_dict = isinstance(inner, Branch) and inner.kind == "dict"
        if isinstance(node, SavedOptimizer) or not (wrapped or is_dict):
            return self._mismatch(node, target, path)
        if isinstance(target, nn.Module) and isinstance(inner, Branch) and is_dict:
            return match_stateful.module(self, inner, target, path)
        return match_stateful.other(self, inner, target, path)

    def _plain(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        if isinstance(node, SavedValue):
            return self._value(node, template, path, scope)
        if isinstance(node, Unmapped):
            return self.match(node, template, path, scope)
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
        return _BRANCHES[node.kind](self, node, template, path, scope)

    @staticmethod
    def _can_stand_for(node: SavedTensor | Branch, template: Any, path: Path, scope: Scope) -> bool:
        """Whether a node may take the place of `template`: a placeholder yields to anything."""
        kind = "tensor" if isinstance(node, SavedTensor) else _NOUNS.get(node.kind, node.kind)
        if isinstance(template, torch.Tensor):
            return kind == "tensor" or not scope.strict
        if isinstance(template, dict):
            fits = kind == "dict"
        elif isinstance(template, list | tuple | collections.deque):
            fits = kind in ("list", "tuple", "deque")
        else:
            fits = kind == "plain object" and (bool(path) or _is_class(node, template))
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
            return lambda: self.refiller.refill(template, value)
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


def _is_class(node: Node, template: Any) -> bool:
    return isinstance(node, Branch) and node.cls == class_name(type(template))
