"""Joins the trees of all saving ranks into the one that another world size restores."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from stoker._checkpoint.restore.tree import (
    Branch,
    Group,
    Node,
    NotSaved,
    SavedOptimizer,
    SavedTensor,
    SavedValue,
    entries_of,
    leaves,
)
from stoker._checkpoint.state.changes import Changes

PerRank: TypeAlias = Literal["first", "skip"] | None


class Merger:
    """Keeps what is equal on all the ranks that have it, and treats the rest as `per_rank` says.

    `equal` compares the contents of two leaves of one kind. `reason` is the error for what differs.
    """

    def __init__(self, equal: Callable[[Any, Any], bool], per_rank: PerRank, reason: str) -> None:
        self._equal = equal
        self._per_rank = per_rank
        self._reason = reason
        self._differences = 0

    def merge(self, nodes: Sequence[Node], unite: bool = True) -> Node:
        """Joins the ranks' nodes for one path.

        With `unite`, dicts may have different keys, as the stages of a pipeline do.
        """
        first = nodes[0]
        if len(nodes) == 1:
            return first
        if any(_outline(node) != _outline(first) for node in nodes):
            return self._differs(first)
        if isinstance(first, SavedOptimizer):
            return self._optimizer([n for n in nodes if isinstance(n, SavedOptimizer)])
        if isinstance(first, Branch):
            return self._branch([n for n in nodes if isinstance(n, Branch)], unite)
        return first if all(self._equal(first, n) for n in nodes[1:]) else self._differs(first)

    def _differs(self, first: Node) -> Node:
        self._differences += 1
        if self._per_rank == "first":
            return first
        return NotSaved(self._reason if self._per_rank is None else "")

    def _branch(self, nodes: Sequence[Branch], unite: bool) -> Node:
        first = nodes[0]
        if isinstance(first.keys, list):
            return self._dict(nodes, unite)
        if first.keys is not None and not all(self._equal(first.keys, n.keys) for n in nodes):
            return self._differs(first)
        before = self._differences
        columns = zip(*(node.children for node in nodes), strict=True)
        children = [self.merge(column, first.kind == "module") for column in columns]
        if first.kind == "stateful" and first.extras is not None:
            self.merge([node.extras or NotSaved() for node in nodes], unite=False)
        # An object is taken or left as a whole. A mix of two ranks' data loaders would be neither.
        whole = first.kind in ("stateful", "object", "composite", "subclass", "buffer")
        if whole and self._differences > before and not _has_shared_tensor(first):
            return self._differs(first)
        return dataclasses.replace(first, children=children)

    def _dict(self, nodes: Sequence[Branch], unite: bool) -> Node:
        columns = _columns([entries_of(node) for node in nodes])
        partial = [column[0] for column in columns.values() if len(column) < len(nodes)]
        if not unite and not all(map(_has_tensor, partial)):
            return self._differs(nodes[0])
        children = [self.merge(column, unite=False) for column in columns.values()]
        return dataclasses.replace(nodes[0], keys=list(columns), children=children)

    def _optimizer(self, nodes: Sequence[SavedOptimizer]) -> Node:
        state = _columns([node.state for node in nodes])
        groups = _columns(
            [
                {(group.position, *group.names): group.settings for group in node.groups}
                for node in nodes
            ]
        )
        body = self.merge([node.body for node in nodes])
        return SavedOptimizer(
            body if isinstance(body, Branch) else nodes[0].body,
            {name: self.merge(column, unite=False) for name, column in state.items()},
            [
                Group(list(key[1:]), self.merge(column, unite=False), key[0])
                for key, column in groups.items()
            ],
            {name: about for node in reversed(nodes) for name, about in node.params.items()},
            nodes[0].cls,
            nodes[0].sharded,
        )


def join_changes(ranks: Sequence[Changes]) -> Changes:
    """What any of the saving ranks had replaced is replaced on every rank."""
    lists: Any = zip(*(changes[1:] for changes in ranks), strict=True)
    joined = (list(dict.fromkeys(itertools.chain(*column))) for column in lists)
    return Changes(all(changes.from_restore for changes in ranks), *joined)


def _columns(rows: Sequence[dict[Any, Node]]) -> dict[Any, list[Node]]:
    columns: dict[Any, list[Node]] = {}
    for row in rows:
        for key, node in row.items():
            columns.setdefault(key, []).append(node)
    return columns


def _outline(node: Node) -> Any:
    """What two nodes must have in common before their contents are worth comparing."""
    if isinstance(node, SavedTensor):
        return node.dtype, node.shape
    if not isinstance(node, Branch):
        return type(node)
    if isinstance(node.keys, list):
        return node.kind, node.cls
    about = node.about | {"device": None} if isinstance(node.about, dict) else node.about
    return node.kind, node.cls, len(node.children), about, isinstance(node.keys, SavedValue)


def _has_tensor(node: Node) -> bool:
    return isinstance(node, SavedOptimizer) or any(isinstance(n, SavedTensor) for n in leaves(node))


def _has_shared_tensor(node: Node) -> bool:
    return any(
        isinstance(leaf, SavedTensor) and (not leaf.per_rank or "sharded" in leaf.about)
        for leaf in leaves(node)
    )
