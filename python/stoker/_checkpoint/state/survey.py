"""Looks over a state to size its slots, without running any of its code.

A restore that finds no checkpoint must change nothing. `state_dict`, its hooks and `__getstate__`
can all change a run, so this reads only attributes.
"""

import collections
import copyreg
import gc
import types
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import modules, optimizers, pickling, plain_data
from .objects import SCALARS, class_name, has_state_dict, is_array
from .shards import is_sharded
from .tensors import is_dense

# An object may refer to most of the process, through a logger or a callback.
_MOST_VISITS = 200_000
_PICKLED_ITEM_BYTES = 12
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_PICKLING_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")


class Survey:
    """What a save of the state is likely to hold. An error here affects only sizes and warnings.

    `classes` names the classes that a restore into this state would be allowed to unpickle.
    """

    def __init__(self, state: Any) -> None:
        self.tensors: dict[int, torch.Tensor] = {}  # The dense and the sharded, by identity.
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.value_bytes = 0
        self.classes = {class_name(vars(copyreg)["_reconstructor"])}
        seen: dict[int, Any] = {}
        pending = collections.deque([(state, True)])
        while pending and len(seen) < _MOST_VISITS:
            value, is_saved = pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                inner, is_saved = self._visit(value, is_saved)
                pending.extend((item, is_saved) for item in inner if type(item) not in SCALARS)

    def _visit(self, value: Any, is_saved: bool) -> tuple[list[Any], bool]:
        """Notes `value`, and returns what it holds and whether a save would hold that too."""
        cls = type(value)
        self.classes.add(class_name(value if issubclass(cls, type) else cls))
        if issubclass(cls, type | types.ModuleType | types.FunctionType | types.MethodType):
            return [], False
        if issubclass(cls, torch.Tensor):
            if is_saved and (is_dense(value) or is_sharded(value)):
                self.tensors[id(value)] = value
            return list(vars(value).values()), is_saved and not (
                is_dense(value) or is_sharded(value)
            )
        if issubclass(cls, nn.Module | Optimizer):
            others = []
            for item in self._tensors_of(value) if is_saved else ():
                if is_dense(item):
                    self.tensors[id(item)] = item
                else:
                    others.append(item)
            return others, True
        if str(cls.__module__).startswith("numpy"):
            self.value_bytes += value.nbytes if is_array(value) and is_saved else 0
            if not (is_array(value) and value.dtype.hasobject):
                self.classes.update(pickling.classes_in([value]))
            return [], False
        if has_state_dict(value):
            return [], False
        if cls in (bytes, bytearray) and is_saved:
            self.value_bytes += len(value)
        if (inner := plain_data.inner_containers(value)) is not None:
            items = len(value) + sum(map(len, inner.values()))
            self.value_bytes += _PICKLED_ITEM_BYTES * items if is_saved else 0
            return [], False
        picks_its_state = not issubclass(cls, _CONTAINERS) and any(
            getattr(cls, name, None) is not getattr(object, name, None)
            for name in _PICKLING_METHODS
        )
        return gc.get_referents(value), is_saved and (
            cls is types.SimpleNamespace or not picks_its_state
        )

    def _tensors_of(self, value: Any) -> list[Any]:
        if isinstance(value, nn.Module):
            self.modules.append(value)
            layers = [sub for _, sub in modules.submodules(value)]
            self.classes.update(map(class_name, set(map(type, layers))))
            return [
                tensor
                for sub in layers
                for table in (sub._parameters, sub._buffers)
                for name, tensor in table.items()
                if name not in sub._non_persistent_buffers_set
            ]
        optimizer = optimizers.innermost(value)
        if optimizers.is_zero_redundancy(optimizer):
            optimizer = vars(optimizer).get("optim", optimizer)
        if "param_groups" not in vars(optimizer):
            return []
        self.optimizers.append(optimizer)
        kept = vars(optimizer).get("state", {}).values()
        return [item for each in kept for item in (each.values() if type(each) is dict else [each])]
