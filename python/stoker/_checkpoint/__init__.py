"""Checkpoints of PyTorch state. `checkpointer` is the public class, and the place to start reading.

- `state/` knows what a state is made of: tensors, modules, optimizers and pickled values.
- `save/saver.py` makes one save: it walks the state (`capture`), decides what this rank writes
  (`layout`), and copies that into a slot of the stager's memory (`staging`).
- `restore/restoration.py` makes one restore: it opens a step (`sources/`), matches the saved tree
  with the state (`matcher`), reads the tensors (`destinations`), and then applies the rest.
- `accelerator/` has what both need of a GPU: pinned memory, and copies in stream order.
- `loop/steps.py` is the loop of `Checkpointer.steps`, which restores once and then saves.

A *stateful* object has `state_dict` and `load_state_dict`. A *live* value is a tensor or a stateful
object. A *path* is the keys and positions that lead from the top of a state to one of its values.
"""

from .checkpointer import Checkpointer
from .rng import RngState

__all__ = ["Checkpointer", "RngState"]
