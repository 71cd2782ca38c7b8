"""Walks a state, and lists its tensors, its other values and the tree that holds them.

The tree is made of tuples, so that two are compared quickly and one is stored as JSON unchanged.
docs/formats.md lists its nodes.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from stoker import InvalidArgument
from stoker._checkpoint.state import (
    blank_modules,
    buffers,
    loaders,
    modules,
    optimizers,
    pickling,
    tensors,
)
from stoker._checkpoint.state.class_labels import kind_of
from stoker._checkpoint.state.objects import (
    MAX_DEPTH,
    MAX_NODES,
    MISSING,
    SCALARS,
    Path,
    asking_for_state,
    beside,
    class_name,
    contents,
    get_state,
    holds_live_state,
    holds_stateful,
    is_stateful,
    object_state,
    show,
)
from stoker._checkpoint.state.plain_data import DICTS
from stoker._checkpoint.state.shards import (
    ShardFinder,
    is_pending_collective,
    is_sharded,
    sharded_dimensions,
)

from . import bulk_values, shared_parts, tensor_roles

# Keys of other types are pickled. That includes bool: True equals 1, so a tree with one of them
# would be taken for an unchanged tree with the other.
_KEY_TYPES = frozenset({str, int, type(None)})
_BUILT_IN = (dict, list, tuple)


class Place(NamedTuple):
    """Where a tensor that is not this rank's alone belongs."""

    replicas: tuple[int, ...]  # The ranks that hold the same; one of them stages it.
    holder: int | None = None  # The lowest rank of its mesh, if that is not the whole job.
    shape: tuple[int, ...] | None = None  # Of the whole, if this is a piece.
    offsets: tuple[int, ...] | None = None
    continues: bool = False  # Whether the previous tensor is a piece of the same whole.


class NeededClasses(NamedTuple):
    """The classes and functions without which a value cannot be restored."""

    path: Path
    named: dict[str, Any]
    in_stateful: bool


class _CycleError(Exception):
    """Unwinds the walk to the container that holds itself, whose identity is its argument."""


class Capture:
    """One walk of a state. Values are pickled; tensors are only referred to, never copied.

    `tensors` and `tensor_paths` run in parallel, as do `values` and `value_paths`.
    `places` has the tensors that are not this rank's alone, by index.
    `loads_as` has the types of the arrays and byte strings that some tensors stand for, by index.
    `deferrable` has the indices of the tensors that only the optimizers in `overlap` change.
    `statefuls` has each object that gave a state dict, with its path and what it gave.
    `added` has those of them for which `is_added` says that a restart's state will have none.
    """

    def __init__(
        self,
        state: Any,
        *,
        world_size: int = 1,
        shards: ShardFinder | None = None,
        overlap: Sequence[Optimizer] = (),
        is_added: Callable[[Path], bool] = lambda _: False,
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.tensor_paths: list[Path] = []
        self.places: dict[int, Place] = {}
        self.loads_as: dict[int, str] = {}
        self.values: list[bytes] = []
        self.value_paths: list[Path] = []
        self.needs: list[NeededClasses] = []
        self.deferrable: set[int] = set()
        self.statefuls: list[tuple[Path, Any, Any]] = []
        self.added: list[tuple[Path, Any]] = []
        self._state = state
        self._is_added = is_added
        self._world_size = world_size
        self._shards = shards or ShardFinder()
        self._state_dicts = modules.StateDicts()
        self._open: set[int] = set()
        self._seen: dict[int, tuple[Path, Any]] = {}
        self._bulk: list[bulk_values.BulkValue] = []
        self._never_bulk: dict[int, Any] = {}
        self._notes_sharing = True
        self._statefuls = 0
        self._containers = 0
        self._everywhere = Place(tuple(range(world_size)))
        self._replicas: set[int] = set()
        if world_size > 1:
            models = [module for _, module in self.index.modules]
            self._replicas = tensor_roles.replicas(models, self.index.optimizers)
        self._deferrable = tensor_roles.deferrable(self.index, overlap) if overlap else set()
        self._marks = bool(self._replicas or self._deferrable)
        check_root(state)
        self.tree = self._node(state, ())
        bulk_values.link(self._bulk, self._seen)

    @functools.cached_property
    def index(self) -> optimizers.ParameterIndex:
        return optimizers.ParameterIndex(self._state, self._state_dicts)

    def _check_room(self, path: Path, more: int) -> None:
        if self._containers + len(self.tensors) + len(self.values) + more > MAX_NODES:
            raise InvalidArgument(
                f"the state passes the limit of {MAX_NODES} tensors, values and containers at "
                f"{show(path[:5])}; keep many numbers in one list or tensor"
            )

    def _node(self, value: Any, path: Path) -> Any:
        """The node for any value. One that contains itself is walked again, as a single pickle."""
        if type(value) in SCALARS:
            return self._value(value, path)
        if isinstance(value, torch.Tensor):
            node = self._tensor(value, path)
            return self._attributed(node, value, path) if value.__dict__ else node
        if len(self._open) >= MAX_DEPTH:
            raise InvalidArgument(
                f"{show(path[:5])}... is nested more than {MAX_DEPTH} levels deep; flatten it"
            )
        self._check_room(path, 1)
        self._containers += 1
        if id(value) in self._open:
            raise _CycleError(id(value))
        first = self._first_seen(value, path) if self._notes_sharing else None
        marks = len(self.tensors), len(self.values), len(self.needs), len(self._seen)
        self._open.add(id(value))
        try:
            node = self._compound(value, path)
        except _CycleError as cycle:
            if cycle.args[0] != id(value):
                raise
            # A pickled copy could not be loaded into the state's own stateful objects.
            if not path or holds_stateful(value):
                raise InvalidArgument(
                    f"{show(path)} contains itself; remove the reference, or save only its parts"
                ) from None
            self._forget_since(*marks)
            node = self._value(value, path)
        finally:
            self._open.remove(id(value))
        return node if first is None else ("same", first, node)

    def _first_seen(self, value: Any, path: Path) -> Path | None:
        """The path at which `value` was met before, or None if this is the first."""
        if isinstance(value, tuple | bytes):
            return None
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = path, value
        return None

    def _forget_since(self, tensor_count: int, values: int, needs: int, seen: int) -> None:
        """Undoes the walk back to the point at which the lists had these lengths."""
        for index in range(tensor_count, len(self.tensors)):
            self.places.pop(index, None)
            self.loads_as.pop(index, None)
            self.deferrable.discard(index)
        del self.tensors[tensor_count:], self.tensor_paths[tensor_count:]
        del self.values[values:], self.value_paths[values:], self.needs[needs:]
        while len(self._seen) > seen:
            self._seen.popitem()
        self._bulk[:] = [each for each in self._bulk if id(each.value) in self._seen]

    def _compound(self, value: Any, path: Path) -> Any:
        if type(value) not in _BUILT_IN and is_stateful(value):
            # Only the first path to an object can be added. A later one refers back to it.
            added = (
                not self._statefuls and self._seen[id(value)][0] == path and self._is_added(path)
            )
            if added:
                self.added.append((path, value))
            with self._inside_stateful(notes_sharing=True):
                node = self._stateful(value, path, added)
            return ("added", node) if added else node
        if buffers.is_buffer(value):
            return self._buffer(value, path)
        lists_a_dict = _lists_a_dict(value)
        may_be_bulk = type(value) in DICTS or lists_a_dict
        if may_be_bulk and path and (node := self._bulk_value(value, path)):
            return node
        if isinstance(value, dict):
            return self._dict(value, path)
        # As in DCP, a list is one value unless there is a tensor or a dict in it.
        if path and not (lists_a_dict or _needs_parts(value)):
            return self._value(value, path)
        if isinstance(value, list | tuple | collections.deque):
            kind = next(c for c in (list, tuple, collections.deque) if isinstance(value, c))
            self._check_room(path, len(value))
            children = tuple(self._node(item, (*path, at)) for at, item in enumerate(value))
            maxlen = getattr(value, "maxlen", None) if kind is collections.deque else None
            node = kind.__name__, self._class(value, path), children, maxlen
            attributes = getattr(value, "__dict__", None)
            return (*node, self._dict(attributes, (*path, "__dict__"))) if attributes else node
        if (state := object_state(value)) is not MISSING:
            return "object", self._class(value, path), self._parts(state, path)
        return self._value(value, path)

    def _buffer(self, value: Any, path: Path) -> Any:
        index = self._add(buffers.as_tensor(value), path, None, value)
        self.loads_as[index] = buffers.type_of(value)
        return "buffer", index, self.loads_as[index], buffers.order_of(value)

    def _bulk_value(self, value: Any, path: Path) -> Any:
        """The node for a big dict or list as one pickle, or None if it is to be taken apart."""
        if id(value) in self._never_bulk or (parts := bulk_values.parts_if_bulk(value)) is None:
            return None
        try:
            _, index = self._value(bulk_values.picklable(value), path)
        except InvalidArgument:  # Its items may pickle one by one, or else the error names one.
            return None
        links: list[Any] = []
        if self._notes_sharing and self._seen[id(value)][0] == path:
            self._bulk.append(bulk_values.BulkValue(path, value, parts, links))
        return "bulk", index, isinstance(value, dict), links

    def _parts(self, state: Any, path: Path) -> Any:
        """The node for an object's attributes, which have the object's own path as their prefix."""
        return self._dict(state, path) if type(state) is dict else self._node(state, path)

    def _class(self, value: Any, path: Path) -> str | None:
        if type(value) in _BUILT_IN:
            return None
        name = class_name(type(value))
        if type(value) is not collections.OrderedDict:
            self.needs.append(NeededClasses(path, {name: type(value)}, self._statefuls > 0))
        return name

    def _dict(self, mapping: Any, path: Path, names: Sequence[Any] | None = None) -> Any:
        """`names` is given for a module's state dict, whose keys it replaces.

        Attributes of its tensors are left out, as `state_dict()` drops them when it detaches.
        """
        of_module = names is not None
        self._check_room(path, len(mapping))
        if bulk_values.is_optimizer_state(mapping):
            self._never_bulk |= {id(part): part for part in bulk_values.optimizer_parts(mapping)}
        names = tuple(mapping) if names is None else tuple(names)
        key_types = set(map(type, names))
        keys: Any = names
        if not key_types <= _KEY_TYPES:
            if not self._statefuls and any(issubclass(t, torch.Tensor) for t in key_types):
                raise InvalidArgument(
                    f"{show(path)} has tensors as keys, which no other process would find; key it "
                    "by name or position"
                )
            keys = {"value": self._value(names, (*path, "__keys__"))[1]}
        labels = names if key_types <= {str} else tuple(map(str, names))
        is_dense, found, paths = tensors.is_dense, self.tensors, self.tensor_paths
        children: list[Any] = []
        for label, value in zip(labels, mapping.values(), strict=True):
            if is_dense(value) and (of_module or not value.__dict__):
                if self._marks:
                    children.append(self._dense(value, (*path, label)))
                    continue
                children.append(len(found))
                found.append(value)
                paths.append((*path, label))
            elif of_module and isinstance(value, torch.Tensor):
                children.append(self._tensor(value, (*path, label)))
            else:
                children.append(self._node(value, (*path, label)))
        extras = None if type(mapping) is dict else self._dict_extras(mapping, path)
        return "dict", self._class(mapping, path), keys, tuple(children), extras

    def _dict_extras(self, mapping: Any, path: Path) -> Any:
        attributes = getattr(mapping, "__dict__", None)
        extras = {} if attributes is None or attributes is mapping else dict(attributes)
        # A lambda cannot be stored; the template's own factory then stays.
        if isinstance(mapping, collections.defaultdict) and type(mapping.default_factory) is type:
            extras["default_factory"] = mapping.default_factory
        # A state dict's layer versions go in the tree, so that DCP sees no key for them.
        versions = _layer_versions(extras.get("_metadata"))
        if versions is not None:
            del extras["_metadata"]
        return versions, self._dict(extras, (*path, "__dict__")) if extras else None

    def _value(self, value: Any, path: Path) -> tuple[str, int]:
        try:
            data, named = pickling.dumps(value)
        except Exception as error:
            raise InvalidArgument(
                f"{show(path)} ({type(value).__qualname__}) cannot be pickled: {error}; leave it "
                "out of the state, or give it state_dict and load_state_dict methods"
            ) from error
        if named:
            self.needs.append(NeededClasses(path, named, self._statefuls > 0))
        return self._pickled(data, path)

    def _pickled(self, data: bytes, path: Path) -> tuple[str, int]:
        self.values.append(data)
        self.value_paths.append(path)
        return "value", len(self.values) - 1

    def _add(self, tensor: torch.Tensor, path: Path, place: Place | None, whole: Any) -> int:
        index = len(self.tensors)
        self.tensors.append(tensor)
        self.tensor_paths.append(path)
        if place is not None:
            self.places[index] = place
        if id(whole) in self._deferrable:
            self.deferrable.add(index)
        return index

    def _dense(self, tensor: torch.Tensor, path: Path) -> int:
        place = self._everywhere if id(tensor) in self._replicas else None
        return self._add(tensor, path, place, tensor)

    def _attributed(self, node: Any, tensor: torch.Tensor, path: Path) -> Any:
        """Adds the Python attributes of a plain tensor. A subclass's are in `node` already."""
        if type(tensor) not in (torch.Tensor, nn.Parameter) or id(tensor) in self._open:
            return node
        self._open.add(id(tensor))
        try:
            with self._inside_stateful():
                return "attributed", node, self._dict(vars(tensor), beside(path, "attributes"))
        finally:
            self._open.remove(id(tensor))

    def _tensor(self, tensor: Any, path: Path) -> Any:
        if tensors.is_dense(tensor):
            return self._dense(tensor, path)
        if is_sharded(tensor):
            return self._sharded(tensor, path)
        if is_pending_collective(tensor):
            return self._tensor(tensor.trigger_wait(), path)
        if nn.parameter.is_lazy(tensor):
            raise InvalidArgument(f"{show(path)} is not initialised yet; run a forward pass first")
        about, parts = tensors.take_apart(tensor, path)
        if about["kind"] == "subclass":
            self._class(tensor, path)
            if parts["data"] is not None:
                # The data goes under the tensor's own key, where stock DCP looks for it.
                data = self._node(parts["data"], path)
            elif holds_live_state(parts["attributes"]):
                data = None
            else:
                raise InvalidArgument(
                    f"{show(path)} is a {type(tensor).__qualname__}, a tensor subclass with no "
                    "memory of its own and no tensor among its attributes; save a plain tensor"
                )
            own = parts["data"] is not None
            inside = beside(path, "attributes") if own else path
            with self._inside_stateful():
                return "subclass", about, data, self._parts(parts["attributes"], inside)
        return "composite", about, self._dict(parts, path)

    def _sharded(self, tensor: Any, path: Path) -> Any:
        shape, dtype, pieces, replicas, members = self._shards.find(tensor, path)
        holder = None if len(members) == self._world_size else members[0]
        if not pieces:
            # This rank holds no piece, but its tree still needs the key. A tensor that is empty on
            # every rank is written once, as a replica is.
            empty = 0 in shape
            nothing = torch.empty(shape if empty else 0, dtype=dtype, device="cpu")
            pieces = [((0,) * len(shape), nothing)]
            replicas = members if empty else ()
        first = len(self.tensors)
        for at, (offsets, piece) in enumerate(pieces):
            if not tensors.is_dense(piece):
                raise InvalidArgument(
                    f"{show(path)} has {tensors.kind_of(piece)} shards, which cannot be saved"
                )
            self._add(piece, path, Place(replicas, holder, shape, offsets, at > 0), tensor)
        return "sharded", first, sharded_dimensions(tensor)

    @contextlib.contextmanager
    def _inside_stateful(self, notes_sharing: bool = False) -> Iterator[None]:
        """Starts a new record of what has been seen, for the length of a state dict.

        A state dict is restored as a private copy, so it can share containers only within itself.
        """
        outer = self._seen, self._bulk, self._notes_sharing
        self._seen, self._bulk, self._notes_sharing = {}, [], notes_sharing
        self._statefuls += 1
        try:
            yield
            bulk_values.link(self._bulk, self._seen)
        finally:
            self._statefuls -= 1
            self._seen, self._bulk, self._notes_sharing = outer

    def _stateful(self, value: Any, path: Path, added: bool) -> Any:
        with asking_for_state(value, path):
            if isinstance(value, nn.Module):
                state = self._state_dicts.take(value)
            elif isinstance(value, Optimizer):
                state = optimizers.state_dict(value)
            else:
                state = loaders.state_dict(value) if loaders.is_loader(value) else get_state(value)
        self.statefuls.append((path, value, state))
        if isinstance(value, nn.Module):
            module = "module", self._module(value, state, path)
            if added or self._statefuls > 1:
                return *module, *self._blank(value, state, path, added)
            return module
        if isinstance(value, Optimizer) and optimizers.can_be_named(value, state):
            return self._optimizer(value, state, path)
        node = "stateful", self._node(state, path), kind_of(value)
        if loaders.is_loader(value):
            return *node, self._dict(loaders.generator_states(value), beside(path, "generators"))
        return node

    def _blank(self, module: nn.Module, state: Any, path: Path, required: bool) -> list[int]:
        """The number of the pickle from which `module` can be made again, if there can be one."""
        try:
            data, named = blank_modules.dumps(module, state)
        except Exception as error:
            if not required:  # It can still be loaded into a module that its owner has made.
                return []
            raise InvalidArgument(
                f"{show(path)} was not in the state at the start, so a restore would have to make "
                f"it, but it cannot be pickled: {error}; put it there before restore, or put its "
                "state_dict() there instead"
            ) from error
        if required:
            self.needs.append(NeededClasses(path, named, in_stateful=False))
        return [self._pickled(data, beside(path, "blank"))[1]]

    def _optimizer(self, value: Optimizer, state: dict[str, Any], path: Path) -> Any:
        prefix, groups = naming = self.index.name(value)
        members = optimizers.parameters(value)
        params = tuple(
            (
                tuple(param.shape),
                tensors.dtype_name(param.dtype),
                "cpu" if param.is_cpu else param.device.type,
            )
            for param in members
        )
        sharded = any(map(is_sharded, dict(zip(map(type, members), members, strict=True)).values()))
        node = self._dict(optimizers.with_names(state, naming), path)
        return "optimizer", node, prefix, groups, params, kind_of(value), sharded

    def _module(self, module: nn.Module, state: Any, path: Path) -> Any:
        if not isinstance(state, dict):
            return self._node(state, path)
        if (versions := getattr(state, "_metadata", None)) is not None:
            layers = modules.unwrapped_names(module, list(versions))
            vars(state)["_metadata"] = dict(zip(layers, versions.values(), strict=True))
        return self._dict(state, path, modules.unwrapped_names(module, list(state)))


def check_root(state: Any) -> None:
    """Refuses a state that `restore` could not fill in place."""
    if isinstance(state, dict | list) or is_stateful(state):
        return
    if isinstance(state, torch.Tensor | tuple) or not isinstance(object_state(state), dict):
        raise InvalidArgument(
            f"the state is a {type(state).__qualname__}, which cannot be filled in place; put it "
            "in a dict"
        )


def _needs_parts(value: Any) -> bool:
    """Whether it holds a tensor, a stateful object or a buffer, and so is not one pickle."""
    has_buffer = False
    for _, item in contents(value):
        if isinstance(item, torch.Tensor) or is_stateful(item):
            return True
        has_buffer = has_buffer or buffers.is_buffer(item)
    # Its other parts become separate pickles, which could not share an object.
    return has_buffer and not shared_parts.has_shared_parts(value)


def _lists_a_dict(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    pending, seen = [value], set()
    while pending:
        items = pending.pop()
        if isinstance(items, list) and id(items) not in seen:
            seen.add(id(items))
            if not SCALARS.issuperset(map(type, items)):
                if any(isinstance(item, dict) for item in items):
                    return True
                pending.extend(items)
    return False


def _layer_versions(metadata: Any) -> dict[str, int] | None:
    if not isinstance(metadata, dict):
        return None
    versions = {}
    for layer, about in metadata.items():
        if type(layer) is not str or type(about) is not dict or len(about) != 1:
            return None
        if type(about.get("version")) is not int:
            return None
        versions[layer] = about["version"]
    return versions
