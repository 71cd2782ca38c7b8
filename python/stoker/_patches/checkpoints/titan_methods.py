"""Checks the private methods of torchtitan's checkpoint manager on which Stoker's subclass relies.

The manager takes no storage reader, so the subclass overrides the method that loads.
"""

from typing import Any

from stoker._patches.patch import Mismatch, Patch, expect

PATCH = Patch(
    __name__,
    tested_with="torchtitan 0.5",
    without_it="leaves torchtitan to save by itself",
)


@PATCH.installer("torchtitan.components.checkpointer.dcp")
def check(module: Any) -> None:
    manager = module.CheckpointManager
    expect(manager.dcp_save, "self", "state_dict", "checkpoint_id", "async_mode")
    expect(manager._load_checkpoint, "self", "states", "checkpoint_id", "from_hf")
    expect(manager._flattened_model_states_sd, "self", "state_dict")
    if not {"dcp_save", "async_mode", "save_future"}.issubset(manager._save.__code__.co_names):
        raise Mismatch("the manager starts or awaits its saves in another way")
