"""The terms in which `matcher` and the `match_*` modules speak to each other.

A *template* is whatever the state that is being restored has at some path, or MISSING. Matching a
saved node with a template changes nothing. It gives a `Build`, which is called once all tensors
have been read, makes the changes that are left, and returns the restored value or MISSING.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

Build: TypeAlias = Callable[[], Any]


def constant(value: Any) -> Build:
    return lambda: value


class Owner(NamedTuple):
    """The parameter whose optimizer state is being matched, by which that state is placed."""

    param: torch.Tensor
    saved_dtype: str | None
    saved_device: str | None
    step_on_device: bool  # Whether its optimizer keeps the count of steps on the device.
    was_sharded: bool


class Scope(NamedTuple):
    """The rules that hold at one place in the state. The defaults are those of its top level."""

    in_place: bool = True  # The containers are the script's own, and not those of a state dict.
    strict: bool = True  # A tensor of another shape is a mismatch, and not just an older value.
    detached: bool = False  # New tensors need no gradient, as in a module's state dict.
    device: torch.device | None = None  # Where new tensors go, if not where they were saved from.
    owner: Owner | None = None
    private: bool = False  # The result goes to loading code, so no part of the template is reused.


# The rules for what is handed to `load_state_dict`: a copy of what was saved, whatever its form.
PRIVATE = Scope(in_place=False, strict=False, private=True)
