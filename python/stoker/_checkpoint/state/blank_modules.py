"""Pickles a module without its weights, so that a restore can make one where the state has none.

A run may add a module to its state, or an object may put one in its state dict, such as a copy of
the best model so far. The pickle is called a *blank*. The weights are saved as ordinary tensors.
"""

import io
import pickle
from typing import Any

import torch
from torch import nn

from .module_code import registered
from .modules import submodules
from .pickling import Pickler
from .tensors import is_dense

# Tensors that are not in the state dict are pickled with their values at every save, which is slow.
# A module with more of them than this gets no blank.
_MOST_BYTES = 16 << 20


class _BlankPickler(Pickler):
    def __init__(self, stream: io.BytesIO, weights: set[int]) -> None:
        super().__init__(stream)
        self._weights = weights
        self._room = _MOST_BYTES

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        if not (is_dense(value) or value.is_meta):
            raise pickle.PicklingError("only a dense tensor has a blank")
        if id(value) in self._weights:
            blank = torch.empty_like(value, device="meta")
            if isinstance(value, nn.Parameter):
                blank = nn.Parameter(blank, value.requires_grad)
            return blank.__reduce_ex__(4)
        self._room -= 0 if value.is_meta else value.untyped_storage().nbytes()
        if self._room < 0:
            raise pickle.PicklingError("the module holds too much beside its weights")
        return NotImplemented


def dumps(module: nn.Module, state: Any) -> tuple[bytes, dict[str, Any]]:
    """As `pickling.dumps`, with the weights that are in `state` on the meta device."""
    stream = io.BytesIO()
    weights = set(map(id, registered(module).values())) & set(map(id, state.values()))
    pickler = _BlankPickler(stream, weights)
    pickler.dump(module)
    return stream.getvalue(), pickler.named


def allocate(module: nn.Module, device: torch.device) -> None:
    """Gives memory to the weights of an unpickled blank. Tied weights stay tied."""
    for _, sub in submodules(module):
        for tensor in (*sub._parameters.values(), *sub._buffers.values()):
            if tensor is not None and tensor.is_meta:
                memory = torch.empty_like(tensor, device=device)
                if isinstance(tensor, nn.Parameter):
                    memory = nn.Parameter(memory, tensor.requires_grad)
                torch.utils.swap_tensors(tensor, memory)
