"""The nodes of a saved state, and `Source`, the interface of every kind of checkpoint."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from stoker import Corrupt, Unsupported
from stoker._checkpoint.state.changes import Changes
from stoker._checkpoint.state.objects import MAX_DEPTH, Path, show
from stoker._checkpoint.state.pickling import Trust


@dataclass(slots=True)
class SavedTensor:
    """A dense tensor. `rank` is the saving rank through which it is read."""

    key: str
    rank: int
    dtype: str
    shape: tuple[int, ...]
    device: str = "cpu"
    per_rank: bool = False
    about: Mapping[str, Any] = field(default_factory=dict)  # As `layout` describes a tensor.
    # Where the saving rank differed from its replicas, it stored pieces of its own. They are listed
    # with their offsets, and are read over what is under `key`.
    own_pieces: Sequence[tuple["SavedTensor", tuple[int, ...]]] = ()


# A place within a bulk value: the number of a container, and a position in that.
Place: TypeAlias = tuple[int, int]


@dataclass(slots=True)
class SavedValue:
    """A pickle. `rank` is the saving rank through which it is read."""

    key: str
    rank: int
    # For a bulk value, the places in it that hold what is also at a path, or at a place under that.
    links: Sequence[tuple[Place, Path, Place | None]] | None = None
    is_bulk_dict: bool = False


@dataclass(slots=True)
class LoadedValue(SavedValue):
    """A part of a bulk value that has been unpickled."""

    value: Any = None


@dataclass(slots=True)
class Branch:
    """A container or object. Only a dict has `keys`; the meaning of `about` depends on `kind`."""

    kind: str
    children: list["Node"]
    cls: str | None = None
    keys: list[Any] | SavedValue | None = None
    about: Any = None
    extras: "Node | None" = None


class Group(NamedTuple):
    """One of an optimizer's parameter groups."""

    names: list[str | int]
    settings: "Node"
    position: int  # Among the groups of the rank that saved it.


@dataclass(slots=True)
class SavedOptimizer:
    """An optimizer whose parameters are named from the top of the state, or else numbered."""

    body: Branch  # Its state dict.
    state: dict[Any, "Node"]
    groups: list[Group]
    params: dict[str | int, tuple[list[int], str, str]]  # Shape, dtype and device type.
    cls: str | None = None  # As `class_labels.kind_of` gives it, if that was recorded.
    sharded: bool = False  # Whether any of its parameters was sharded.


@dataclass(slots=True)
class NotSaved:
    """Stands where there is nothing to restore. If it has a `reason`, to match it is an error."""

    reason: str = ""


Node: TypeAlias = SavedTensor | SavedValue | Branch | SavedOptimizer | NotSaved


class Read(NamedTuple):
    """A region of a saved tensor, and the host tensor of its dtype and size that receives it."""

    saved: SavedTensor
    offsets: tuple[int, ...] | None
    target: torch.Tensor


class Source(Protocol):
    """An open checkpoint. Whatever fails its checksum raises `Corrupt`."""

    @property
    def origin(self) -> str:
        """Where what has been read came from, as `Checkpointer.restored_from` says it."""

    @property
    def exact(self) -> bool:
        """False if types, empty dicts and sharing were not recorded, and all keys are strings."""

    @property
    def changes(self) -> Changes | None:
        """What the saving run had replaced, if that was recorded. Call `root` first."""

    def root(self, trust: Trust) -> Node: ...
    def load(self, saved: SavedValue, trust: Trust) -> Any: ...
    def read(self, reads: Sequence[Read]) -> None: ...
    def close(self) -> None: ...


def leaves(node: Node) -> Iterator[Node]:
    if isinstance(node, SavedOptimizer):
        for part in (*node.state.values(), *(group.settings for group in node.groups)):
            yield from leaves(part)
    elif isinstance(node, Branch):
        for child in node.children:
            yield from leaves(child)
    else:
        yield node


def own_piece_reads(read: Read) -> list[Read]:
    """The parts of `read` that the saving rank's own pieces supply."""
    found = []
    origin = read.offsets or (0,) * read.target.ndim
    for piece, offsets in read.saved.own_pieces:
        starts = list(map(max, origin, offsets))
        sides = zip(origin, read.target.shape, offsets, piece.shape, strict=True)
        ends = [min(at + size, start + length) for at, size, start, length in sides]
        if all(map(operator.lt, starts, ends)):
            box = map(slice, map(operator.sub, starts, origin), map(operator.sub, ends, origin))
            within = tuple(map(operator.sub, starts, offsets))
            found.append(Read(piece, within, read.target.detach()[tuple(box)]))
    return found


def holds_object(node: Node) -> bool:
    """Whether a module, an optimizer or another stateful object was saved anywhere in `node`."""
    if not isinstance(node, Branch):
        return isinstance(node, SavedOptimizer)
    return node.kind in ("module", "stateful") or any(map(holds_object, node.children))


def entries_of(node: Node | None) -> dict[Any, Node]:
    """The children of a dict whose keys are in the tree; empty for any other node."""
    if isinstance(node, Branch) and isinstance(node.keys, list):
        return dict(zip(node.keys, node.children, strict=True))
    return {}


def from_paths(items: Sequence[tuple[Path, Node]]) -> Node:
    """The tree of a checkpoint that recorded only where each key lies, as DCP does."""
    if len(items) == 1 and not items[0][0]:
        return items[0][1]
    below: dict[str | int, list[tuple[Path, Node]]] = {}
    for path, node in items:
        if not path:
            raise Corrupt("two keys of the checkpoint claim one place in the state")
        if len(path) > MAX_DEPTH:
            raise Unsupported(
                f"the checkpoint's {show(path[:5])}... is nested more than {MAX_DEPTH} levels deep"
            )
        below.setdefault(path[0], []).append((path[1:], node))
    children = {step: from_paths(inner) for step, inner in below.items()}
    places = [step for step in children if isinstance(step, int)]
    if places and len(places) == len(children) and max(places) < len(items) + 2**16:
        return Branch("list", [children.get(at, NotSaved()) for at in range(max(places) + 1)])
    return Branch("dict", list(children.values()), keys=list(children))
