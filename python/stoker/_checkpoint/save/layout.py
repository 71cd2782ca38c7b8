"""Decides what this rank writes and under which keys, once for each form that a state takes."""

import collections
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from stoker import InvalidArgument
from stoker._checkpoint.state import optimizers
from stoker._checkpoint.state.changes import Changes
from stoker._checkpoint.state.objects import Path, show
from stoker._checkpoint.state.tensors import dtype_name, kind_of
from stoker._native import checkpoint as native

from .capture import Capture, Place

TREE_VERSION = 3


RankSet: TypeAlias = tuple[int, ...]


class ReplicaWriters(NamedTuple):
    """How the replicas that some ranks have in common are written at one save."""

    writers: RankSet  # These ranks divide the tensors among themselves.
    differs: bool  # Whether this rank's may not equal theirs, so that it writes its own too.


class Form(NamedTuple):
    """All that a layout depends on: a state's structure, but not its addresses or contents."""

    tree: Any
    tensor_paths: list[Path]
    value_paths: list[Path]
    places: dict[int, Place]
    loads_as: dict[int, str]
    deferrable: set[int]
    types: list[type]
    dtypes: list[torch.dtype]
    shapes: list[torch.Size]
    strides: list[tuple[int, ...]]
    devices: list[torch.device]
    requires_grad: list[bool]
    # The tensors that a flag conjugates or negates, whose memory does not hold their values.
    lazy: list[int]
    # For each tensor that shares its storage: the first tensor on it, and its own offset in bytes.
    shared: dict[int, tuple[int, int]]


def measure(capture: Capture) -> tuple[Form, list[int]]:
    """The form of a captured state, and its tensors' addresses.

    This runs at every save, so it maps one attribute over all tensors at a time, in a loop in C.
    """
    found, tensor = capture.tensors, torch.Tensor

    def column(name: str) -> list[Any]:
        return list(map(operator.attrgetter(name), found))

    addresses = list(map(tensor.data_ptr, found))
    dtypes, devices = column("dtype"), column("device")
    flags = list(map(operator.or_, map(tensor.is_conj, found), map(tensor.is_neg, found)))
    form = Form(
        capture.tree,
        capture.tensor_paths,
        capture.value_paths,
        capture.places,
        capture.loads_as,
        capture.deferrable,
        list(map(type, found)),
        dtypes,
        column("shape"),
        list(map(tensor.stride, found)),
        devices,
        column("requires_grad"),
        [index for index, flag in enumerate(flags) if flag] if any(flags) else [],
        _shared_storages(capture, addresses, dtypes, devices),
    )
    return form, addresses


def _shared_storages(
    capture: Capture, addresses: list[int], dtypes: list[torch.dtype], devices: list[torch.device]
) -> dict[int, tuple[int, int]]:
    """Gives `Form.shared`, and refuses a tensor whose storage has been freed."""
    offsets: list[Any] = list(map(torch.Tensor.storage_offset, capture.tensors))
    starts = addresses
    if any(offsets):
        starts = [a - o * d.itemsize for a, o, d in zip(addresses, offsets, dtypes, strict=True)]
    counts = collections.Counter(starts)
    if len(counts) == len(starts) and min(starts, default=1) > 0:
        return {}
    firsts: dict[tuple[int, torch.device], int] = {}
    shared = {}
    for index, start in enumerate(starts):
        if start <= 0:
            tensor = capture.tensors[index]
            if tensor.numel() and tensor.device.type in ("cpu", "cuda"):
                raise InvalidArgument(
                    f"{show(capture.tensor_paths[index])} has no memory: its storage was freed; "
                    "save while it is allocated, or leave it out of the state"
                )
        elif counts[start] > 1:
            first = firsts.setdefault((start, devices[index]), index)
            shared[index] = first, addresses[index] - start
    return shared


class Transfer(NamedTuple):
    """One tensor to copy into the slot."""

    tensor: int  # Its index in the capture.
    item: int  # Its index among the plan's tensors.
    direct: bool  # Whether it is a plain run of host memory.


class Layout:
    """The native plan for one form of a state, and the copies that fill a slot. Immutable."""

    def __init__(
        self, capture: Capture, form: Form, rank: int, shares: dict[RankSet, ReplicaWriters]
    ) -> None:
        self.form = form
        self.shares = shares
        keys = _Keys()
        tensor_keys: list[str] = []
        for index, path in enumerate(form.tensor_paths):
            continues = index in form.places and form.places[index].continues
            tensor_keys.append(tensor_keys[-1] if continues else keys.take(path))
        value_keys = [keys.take(path) for path in form.value_paths]

        differing = {ranks for ranks, share in shares.items() if share.differs}
        own_keys = {
            index: keys.take((f"own:{tensor_keys[index]}",))
            for index, place in form.places.items()
            if place.replicas in differing
        }

        same_as = identical_views(form)
        writer_of = _choose_writers(capture, same_as, tensor_keys, shares)
        writer_of |= dict.fromkeys(own_keys, rank)
        eager = {same_as.get(i, i) for i in range(len(tensor_keys)) if i not in form.deferrable}
        self.now: list[Transfer] = []
        self.later: list[Transfer] = []
        items: list[native.Item] = []
        staged: dict[int, int] = {}
        lazy = set(form.lazy)
        optimizer_of = _optimizer_numbers(capture)
        for index, tensor in enumerate(capture.tensors):
            original = same_as.get(index, index)
            if writer_of.get(original, rank) != rank:
                continue
            if original == index:
                staged[index] = len(items)
                direct = tensor.is_cpu and tensor.is_contiguous() and index not in lazy
                transfers = self.now if index in eager else self.later
                if tensor.numel():
                    transfers.append(Transfer(index, len(items), direct))
            alias_of = None if original == index else staged[original]
            may_be_trained = alias_of is None and index not in form.loads_as
            optimizer = (
                optimizer_of.get((tensor.data_ptr(), tensor.device)) if may_be_trained else None
            )
            key = own_keys.get(index, tensor_keys[index])
            place = None if index in own_keys else form.places.get(index)
            items.append(_item(form, index, key, place, alias_of, optimizer))
        items += [
            native.Item(key, "pickle", per_rank=True, path=_dcp_path(path, key))
            for key, path in zip(value_keys, form.value_paths, strict=True)
        ]
        self.plan = native.Plan(items)
        self.offsets = self.plan.offsets
        described = {
            "version": TREE_VERSION,
            "tree": form.tree,
            "tensors": [
                _describe(capture, form, i, tensor_keys, own_keys) for i in range(len(tensor_keys))
            ],
            "values": value_keys,
        }
        self._described = _json(described)

    def structure(self, changes: Changes) -> bytes:
        """The state tree to store. Only `changes` differs among the saves of one layout."""
        return b'%s,"changes":%s}' % (self._described.removesuffix(b"}"), _json(changes._asdict()))


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class _Keys:
    """Hands out DCP's dotted keys. Where two paths spell the same, the later gets a number."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, path: Path) -> str:
        key = plain = _text(".".join(map(str, path))) or "#"
        number = 1
        while key in self._taken:
            number += 1
            key = f"{plain}#{number}"
        self._taken.add(key)
        return key


def _text(name: str) -> str:
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def _dcp_path(path: Path, key: str) -> Path:
    """DCP looks a key up by joining its path, so a key that is not that join stands alone."""
    return path if path and type(path[0]) is str and ".".join(map(str, path)) == key else (key,)


def identical_views(form: Form) -> dict[int, int]:
    """Maps each tensor that is the very same view as an earlier one to the earlier one."""
    firsts: dict[Any, int] = {}
    found = {}
    for index, where in form.shared.items():
        place = form.places.get(index)
        view = form.dtypes[index], form.shapes[index], form.strides[index], form.loads_as.get(index)
        first = firsts.setdefault((where, view, place and place.replicas), index)
        if first != index and index not in form.lazy and first not in form.lazy:
            found[index] = first
    return found


def _choose_writers(
    capture: Capture,
    same_as: dict[int, int],
    keys: list[str],
    shares: dict[RankSet, ReplicaWriters],
) -> dict[int, int]:
    """The rank that stages each replica. Ranks with the same replicas reach the same answer."""
    order = sorted(
        (-capture.tensors[index].nbytes, keys[index], index)
        for index in capture.places
        if index not in same_as
    )
    work = []
    for negative_size, _, index in order:
        replicas = capture.places[index].replicas
        work.append((-negative_size, shares[replicas].writers if replicas in shares else replicas))
    return dict(zip((index for _, _, index in order), spread(work), strict=True))


def spread(work: Sequence[tuple[int, RankSet]]) -> list[int]:
    """Gives each size, in order, to the least loaded of its ranks, or to -1 if it has none."""
    loads: dict[RankSet, dict[int, int]] = {}
    chosen = []
    for size, ranks in work:
        if ranks not in loads:
            loads[ranks] = dict.fromkeys(ranks, 0)
        load = loads[ranks]
        chosen.append(min(load, key=load.__getitem__, default=-1))
        if load:
            load[chosen[-1]] += size
    return chosen


def _optimizer_numbers(capture: Capture) -> dict[tuple[int, torch.device], int]:
    """By address, which of the state's optimizers trains each parameter.

    The stager calls a step diverged when most of one optimizer's parameters have NaNs. Frozen ones
    are left out, since they stay finite whatever happens.
    """
    optimizer_of: dict[tuple[int, torch.device], int] = {}
    for number, optimizer in enumerate(capture.index.optimizers):
        for param in optimizers.parameters(optimizer):
            local = getattr(param, "_local_tensor", param)
            is_plain = kind_of(local) == "strided" and local.numel() > 0
            if is_plain and param.requires_grad:
                optimizer_of.setdefault((local.data_ptr(), local.device), number)
    return optimizer_of


def _item(
    form: Form,
    index: int,
    key: str,
    place: Place | None,
    alias_of: int | None,
    optimizer: int | None,
) -> native.Item:
    shape = form.shapes[index]
    piece: dict[str, Any] = {"shape": shape}
    if place is not None and place.shape is not None:
        piece = {"shape": place.shape, "offsets": place.offsets, "sizes": shape}
        if place.holder is not None:
            piece["holder"] = place.holder
    return native.Item(
        key,
        dtype=dtype_name(form.dtypes[index]),
        device=str(form.devices[index]),
        per_rank=place is None or place.holder is not None,
        alias_of=alias_of,
        optimizer=optimizer,
        loads_as=form.loads_as.get(index, ""),
        path=_dcp_path(form.tensor_paths[index], key),
        **piece,
    )


def _describe(
    capture: Capture, form: Form, index: int, keys: list[str], own_keys: dict[int, str]
) -> Any:
    """A tensor's key, with whatever the manifest does not say about it."""
    about: dict[str, Any] = {}
    place = form.places.get(index)
    whole = place is None or place.shape is None
    if place is not None and place.holder is not None:
        about["holder"] = place.holder
    if index in form.shared and index not in form.lazy:
        first, offset = form.shared[index]
        about["storage"] = keys[first]
        if whole:
            about["offset"] = offset
    if whole and ("offset" in about or not capture.tensors[index].is_contiguous()):
        about["strides"] = form.strides[index]
    if whole and form.requires_grad[index]:
        about["requires_grad"] = True
    if whole and form.types[index] is torch.nn.Parameter:
        about["parameter"] = True
    key = own_keys.get(index, keys[index]) if whole else keys[index]
    if place is not None and not whole and index in own_keys and not place.continues:
        end = index + 1
        while end in own_keys and form.places[end].continues:
            end += 1
        about["whole"] = place.shape
        about["own"] = [(own_keys[at], form.places[at].offsets) for at in range(index, end)]
    return [key, about] if about else key
