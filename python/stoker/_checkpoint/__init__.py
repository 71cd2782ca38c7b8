"""Checkpoints of PyTorch state.

Saving is `capture` (walk the state), `layout` (plan, once) and `staging` (copy), driven by
`saver`. Restoring is `candidates` (agree on a step), a source (`snapshot` or `stock`) and
`restoration`, which matches its `tree` against the state before `destinations` reads into it.
"""

from .checkpointer import Checkpointer
from .rng import RngState

__all__ = ["Checkpointer", "RngState"]
