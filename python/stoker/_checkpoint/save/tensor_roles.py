"""Finds the tensors that may be equal on every rank, and those that may be copied late.

Both allow a faster save, so it is always safe to leave a tensor out. They are given by `id`.
"""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from stoker._checkpoint.state import modules, optimizers
from stoker._checkpoint.state.objects import SCALARS, contents


def replicas(models: Sequence[torch.nn.Module], optims: Sequence[Optimizer]) -> set[int]:
    """The tensors that should be equal on every rank. Each save checks whether they are."""
    params = [p for model in models for p in modules.replicated_parameters(model)]
    found = set(map(id, params))
    # Other optimizers, and those over a share of the parameters, may shard their state.
    stock = [o for o in optims if type(o).__module__.startswith("torch.optim.")]
    stepped = {id(p) for optimizer in stock for p in optimizers.parameters(optimizer)}
    if all(id(p) in stepped for p in params if p.requires_grad):
        for optimizer in stock:
            # L-BFGS keeps the history of all its parameters under the first.
            if not isinstance(optimizer, torch.optim.LBFGS):
                found |= _state_of(optimizer, found)
    return found


def deferrable(index: optimizers.ParameterIndex, overlap: Sequence[Optimizer]) -> set[int]:
    """The tensors that only the optimizers in `overlap` change."""
    stepped = {id(p) for optimizer in overlap for p in optimizers.parameters(optimizer)}
    found = stepped & index.held()
    for optimizer in overlap:
        found |= _state_of(optimizer, stepped)
    for _, module in index.modules:
        found -= modules.changed_by_forward(module)
    return found


def _state_of(optimizer: Optimizer, params: set[int]) -> set[int]:
    """The identities of the tensors that `optimizer` keeps for those parameters."""
    found: set[int] = set()
    for param, state in optimizer.state.items():
        if id(param) in params and isinstance(state, dict):
            for value in state.values():
                if isinstance(value, torch.Tensor):
                    found.add(id(value))
                elif type(value) not in SCALARS:
                    found.update(id(v) for _, v in contents(value) if isinstance(v, torch.Tensor))
    return found
