"""Describes values as text that is the same in every process, for the key of a graph."""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import hashlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from stoker._compile import code_identity

_PLAIN = frozenset([bool, int, float, complex, str, bytes, range, type(None), type(...)])
_NAMED = (torch.dtype, torch.device, torch.layout, torch.memory_format, enum.Enum)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DEEPEST = 16


class Describer:
    """Describes the values of one key. Call it with each value in turn.

    Two values that tracing could tell apart get different text. Where that cannot be promised, the
    value is noted in `unknown` or `foreign_code`, and the graph must skip the cache.
    """

    def __init__(self) -> None:
        self.unknown: list[str] = []
        """The types of the values that could not be described."""
        self.foreign_code: list[str] = []
        """The functions and classes from outside torch, of which the text has only names."""
        self.symbols: set[Any] = set()
        """Every symbol in a size, a stride, an offset or a number."""
        self.names_ranks = False
        """Whether any value was a mesh or a process group."""
        # Tensors and storages are numbered as they come, so that the text shows which inputs share
        # memory. Each is held here, which keeps its id from being reused.
        self._seen: dict[int, tuple[int, object]] = {}
        self._depth = 0

    def __call__(self, value: Any) -> str:
        if type(value) in _PLAIN or isinstance(value, _NAMED):
            return repr(value)
        if self._depth == _DEEPEST:  # A value that is this deep most likely contains itself.
            return self._give_up(value)
        self._depth += 1
        try:
            if isinstance(value, torch.Tensor):
                return self._tensor(value)
            return self._container(value) or self._distributed(value) or self._object(value)
        except Exception:  # An unusual object may refuse any question, in any way.
            return self._give_up(value)
        finally:
            self._depth -= 1

    def _list(self, values: Iterable[object]) -> str:
        return f"[{', '.join(map(self, values))}]"

    def _container(self, value: Any) -> str | None:
        if isinstance(value, list | tuple):
            return self._list(value)
        if isinstance(value, set | frozenset):
            return f"{{{', '.join(sorted(map(self, value)))}}}"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{self(key)}: {self(item)}' for key, item in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self._list([value.start, value.stop, value.step])}"
        return None

    def _earlier(self, value: object) -> int | None:
        """Returns its number if it has been described before, and otherwise gives it one."""
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return None

    def _tensor(self, tensor: Any) -> str:
        if (number := self._earlier(tensor)) is not None:
            return f"tensor {number} again"
        words = [] if type(tensor) in (torch.Tensor, FakeTensor) else [self(type(tensor))]
        words += [str(tensor.dtype), self(tensor.shape), f"on {tensor.device}"]
        marks = {
            "with grad": tensor.requires_grad,
            "computed": not tensor.is_leaf,
            "conjugate": tensor.is_conj(),
            "negated": tensor.is_neg(),
            "for inference": tensor.is_inference(),
        }
        words += [mark for mark, applies in marks.items() if applies]
        if hasattr(tensor, "__tensor_flatten__"):
            names, context = tensor.__tensor_flatten__()
            parts = {name: getattr(tensor, name) for name in names}
            words.append(f"strides {self(tensor.stride())} of {self(parts)} {self(context)}")
        elif tensor.layout == torch.strided:
            words.append(self._memory(tensor))
        else:
            words.append(self._give_up(tensor))
        # A fake tensor of one element may know its value, or have a symbol for it.
        if (item := vars(tensor).get("_item_memo")) is not None:
            words.append(f"holding {self(item)}")
        if (constant := vars(tensor).get("constant")) is not None:
            words.append(f"holding {self.contents(constant)}")
        return " ".join(words)

    def _memory(self, tensor: torch.Tensor) -> str:
        storage = tensor.untyped_storage()
        number = self._earlier(storage)
        memory = f"{self(storage.nbytes())} bytes" if number is None else f"memory {number}"
        words = f"strides {self(tensor.stride())} at {self(tensor.storage_offset())} in {memory}"
        return words if tensor._base is None else f"{words}, a view of ({self(tensor._base)})"

    def contents(self, tensor: torch.Tensor) -> str:
        """Returns a digest of a real tensor's elements, even while a graph is being traced."""
        with torch.utils._python_dispatch._disable_current_modes():
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            if not is_plain or tensor.is_quantized or tensor.layout != torch.strided:
                return code_identity.digest(repr(tensor.tolist()))
            # A model's weights are too many to list, so their memory is read as it is.
            dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
            memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
            return hashlib.sha256(memory).hexdigest()

    def _distributed(self, value: Any) -> str | None:
        distributed = torch.distributed
        if not distributed.is_available():
            return None
        if isinstance(value, distributed.ProcessGroup):
            self.names_ranks = True
            return f"group {value.group_name} of {distributed.get_process_group_ranks(value)}"
        if isinstance(value, distributed.device_mesh.DeviceMesh):
            self.names_ranks = True
            with torch.utils._python_dispatch._disable_current_modes():
                ranks = value.mesh.tolist()
            groups = getattr(value, "_dim_group_names", None)
            place = f"{value.mesh_dim_names} {groups} at {value.get_coordinate()}"
            return f"{value.device_type} mesh {ranks} {place}"
        placements = sys.modules.get("torch.distributed.tensor.placement_types")
        if placements and isinstance(value, placements.Placement):
            return f"{self(type(value))} {value!r} {self(vars(value))}"
        return None

    def _object(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, _SYMBOLIC):
            self.symbols |= value.node.expr.free_symbols if hasattr(value.node, "expr") else set()
            return str(value)
        if isinstance(value, torch._library.fake_class_registry.FakeScriptObject):
            return self(value.real_obj)
        if isinstance(value, torch.Generator):  # Its state is read only when the graph runs.
            return f"generator on {value.device}"
        is_native_enum = hasattr(kind, "__members__")  # pybind11's enums are no `enum.Enum`.
        if is_native_enum or isinstance(value, code_identity.OPERATORS):
            return str(value)
        if callable(getattr(kind, "uuid", None)):  # A custom pass identifies itself by this.
            return self._give_up(value) if (uuid := value.uuid()) is None else self(uuid)
        if callable(value):
            self.foreign_code += code_identity.foreign_parts(value)
            return code_identity.signature(value)
        return self._state(value)

    def _state(self, value: Any) -> str:
        kind = type(value)
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            return f"{self(kind)}{self({name: getattr(value, name) for name in names})}"
        return f"{self(kind)}{self(vars(value))}" if _is_its_dict(kind) else self._give_up(value)

    def _give_up(self, value: object) -> str:
        self.unknown.append(type(value).__qualname__)
        return self.unknown[-1]


def _is_its_dict(kind: type) -> bool:
    """Whether all of an instance's state is in its `__dict__`, with none in slots or in C."""
    return kind.__basicsize__ == _Ordinary.__basicsize__ and kind.__dictoffset__ != 0


class _Ordinary:
    pass
