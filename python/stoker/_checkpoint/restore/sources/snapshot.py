"""Reads a checkpoint that Stoker wrote, from the stager's memory or from storage."""

import dataclasses
import functools
import io
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from stoker import Corrupt
from stoker._checkpoint.restore.tree import (
    Node,
    Read,
    SavedTensor,
    SavedValue,
    from_paths,
    leaves,
    own_piece_reads,
)
from stoker._checkpoint.state.changes import Changes
from stoker._checkpoint.state.pickling import Trust
from stoker._checkpoint.state.tensors import dtype_named
from stoker._native import checkpoint as native

from .merging import Merger, PerRank, join_changes
from .tree_parser import parse

_T = TypeVar("_T")


class Merged(NamedTuple):
    """What all saving ranks' trees come to, for a job with another number of ranks."""

    root: Node
    changes: Changes | None
    exact: bool


class SnapshotSource:
    """One rank's `Source`. If a step in memory is damaged, it reads the one in storage.

    At another world size, `merged` spares it the reading of every saving rank's tree.
    """

    def __init__(
        self,
        step: native.Step,
        rank: int = 0,
        world_size: int = 1,
        per_rank: PerRank = None,
        merged: Merged | None = None,
    ) -> None:
        self._step = step
        self._rank = rank
        self._world_size = world_size
        self._per_rank = per_rank
        self._merged = merged
        self._entries: dict[int, dict[str, native.Entry]] = {}
        self._values: dict[int, dict[str, bytes]] = {}
        self._may_fall_back = step.in_memory and step.status != "staged"
        try:
            self._snapshot = native.Snapshot(step)
        except Corrupt as damage:
            self._snapshot = self._from_storage(damage)
        self.exact = True
        self._changes: dict[int, Changes] = {}

    @property
    def origin(self) -> str:
        return self._snapshot.source

    @property
    def changes(self) -> Changes | None:
        if self._snapshot.world_size == self._world_size:
            return self._changes.get(self._rank)
        return self._merged.changes if self._merged else None

    def _from_storage(self, damage: Corrupt) -> native.Snapshot:
        if not self._may_fall_back:
            raise damage
        self._may_fall_back = False
        warnings.warn(
            f"reading step {self._step.step} from storage: {damage}", RuntimeWarning, stacklevel=2
        )
        return native.Snapshot(self._step, memory=False)

    def _call(self, call: Callable[[native.Snapshot], _T]) -> _T:
        try:
            return call(self._snapshot)
        except Corrupt as damage:
            damaged, self._snapshot = self._snapshot, self._from_storage(damage)
            damaged.close()
            return call(self._snapshot)

    def _entries_of(self, rank: int) -> dict[str, native.Entry]:
        if rank not in self._entries:
            self._entries[rank] = {e.key: e for e in self._call(lambda s: s.entries(rank))}
        return self._entries[rank]

    def _tensor(self, key: str, rank: int) -> SavedTensor:
        entry = self._entries_of(rank).get(key)
        if entry is None:
            raise Corrupt(
                f"{self._step.path} lacks {key}: the ranks disagreed on which replicas there are"
            )
        return SavedTensor(key, rank, entry.dtype, tuple(entry.shape), entry.device, entry.per_rank)

    def root(self, trust: Trust) -> Node:
        if self._snapshot.world_size == self._world_size:
            return self._tree(self._rank)
        self._merged = self._merged or self.merge(trust)
        self.exact = self._merged.exact
        return self._merged.root

    def merge(self, trust: Trust) -> Merged:
        """Reads and joins the trees of all saving ranks."""
        saved_by = self._snapshot.world_size
        self._call(native.Snapshot.open_all_parts)
        reason = (
            f"differs among the {saved_by} ranks that saved it, and there are now "
            f'{self._world_size}; pass per_rank="first" or per_rank="skip"'
        )
        merger = Merger(lambda a, b: self._equal(a, b, trust), self._per_rank, reason)
        root = merger.merge([self._tree(rank) for rank in range(saved_by)])
        changes = join_changes(list(self._changes.values())) if self._changes else None
        return Merged(root, changes, self.exact)

    def _tree(self, rank: int) -> Node:
        structure = self._call(lambda snapshot: snapshot.structure(rank))
        if structure:
            tree, changes = parse(structure, rank, self._tensor, self._step.path)
            if changes is not None:
                self._changes[rank] = changes
            return tree
        self.exact = False
        return from_paths(
            [
                (
                    tuple(entry.path) or (key,),
                    self._tensor(key, rank) if entry.kind == "tensor" else SavedValue(key, rank),
                )
                for key, entry in self._entries_of(rank).items()
            ]
        )

    def _equal(self, a: SavedTensor | SavedValue, b: Any, trust: Trust) -> bool:
        """Whether two ranks saved the same thing, by checksum wherever that is enough to tell."""
        if isinstance(a, SavedTensor):
            if a.own_pieces or b.own_pieces or a.per_rank != b.per_rank:
                return self._bytes_of(a) == self._bytes_of(b)
            if not a.per_rank or a.rank == b.rank:
                return bool(a.key == b.key)
            first, second = (self._entries_of(saved.rank)[saved.key] for saved in (a, b))
            if "sharded" in a.about or "sharded" in b.about:
                return self._bytes_of(a) == self._bytes_of(b)
            return first.checksum == second.checksum
        if self._pickle(a) == self._pickle(b):
            return True
        try:
            # Equal values can pickle differently: a set's order depends on the process.
            return (self.load(a, trust) == self.load(b, trust)) is True
        except Exception:  # Not comparable, or not loadable; the latter is reported if needed.
            return False

    @functools.cached_property
    def _own_pieces(self) -> dict[tuple[str, Any], dict[tuple[int, ...], SavedTensor]]:
        """By key and holder, the lowest rank's own piece at each offset."""
        found: dict[tuple[str, Any], dict[tuple[int, ...], SavedTensor]] = {}
        for rank in range(self._snapshot.world_size):
            for leaf in leaves(self._tree(rank)):
                if isinstance(leaf, SavedTensor) and leaf.own_pieces:
                    pieces = found.setdefault((leaf.key, leaf.about.get("holder")), {})
                    for piece, offsets in leaf.own_pieces:
                        pieces.setdefault(offsets, piece)
        return found

    def _rest_of(self, saved: SavedTensor) -> SavedTensor:
        """`saved`, with the pieces that other ranks stored for the parts that it does not cover."""
        pieces = self._own_pieces.get((saved.key, saved.about.get("holder")), {})
        if sum(math.prod(piece.shape) for piece in pieces.values()) != math.prod(saved.shape):
            raise Corrupt(f"{self._step.path} lacks a part of {saved.key}")
        had = {offsets for _, offsets in saved.own_pieces}
        others = [(piece, offsets) for offsets, piece in pieces.items() if offsets not in had]
        return dataclasses.replace(saved, own_pieces=others)

    def _bytes_of(self, saved: SavedTensor) -> bytearray:
        size = math.prod(saved.shape) * dtype_named(saved.dtype).itemsize
        data = bytearray(size)
        if size:
            whole = torch.frombuffer(data, dtype=torch.uint8).view(dtype_named(saved.dtype))
            self.read([Read(saved, None, whole.view(saved.shape))])
        return data

    def _pickle(self, saved: SavedValue) -> bytes:
        rank = saved.rank
        if rank not in self._values:
            keys = [key for key, entry in self._entries_of(rank).items() if entry.kind != "tensor"]
            values = self._call(lambda snapshot: snapshot.values(keys, rank))
            self._values[rank] = dict(zip(keys, values, strict=True))
        return self._values[rank][saved.key]

    def load(self, saved: SavedValue, trust: Trust) -> Any:
        data = self._pickle(saved)
        if self._entries_of(saved.rank)[saved.key].kind == "pickle":
            return trust.loads(data)
        # A C++ client's bytes are just bytes; those of DCP's planners are archives.
        return trust.load_archive(io.BytesIO(data)) if data.startswith(b"PK\3\4") else data

    def read(self, reads: Sequence[Read]) -> None:
        by_rank: dict[int, list[Any]] = {}
        overlays: list[Read] = []
        for read in reads:
            saved, offsets, target = read
            if saved.own_pieces:
                overlays += (own := own_piece_reads(read))
                if sum(each.target.numel() for each in own) == target.numel():
                    continue
                if saved.key not in self._entries_of(saved.rank):
                    # No rank wrote the plain key, so the rest is among the others' own pieces.
                    overlays += own_piece_reads(read._replace(saved=self._rest_of(saved)))
                    continue
            sizes = None if offsets is None else target.shape
            strides = None if target.is_contiguous() else target.stride()
            request = saved.key, target.data_ptr(), offsets, sizes, strides
            by_rank.setdefault(saved.rank, []).append(request)

        def read_all(snapshot: native.Snapshot) -> None:
            for rank, requests in by_rank.items():
                snapshot.read(requests, rank)

        self._call(read_all)
        if overlays:
            self.read(overlays)

    def close(self) -> None:
        self._snapshot.close()
