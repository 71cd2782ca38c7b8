"""torchtitan's checkpoint manager, with Stoker's Distributed Checkpoint writer and reader."""

import dataclasses
from typing import Any

from torch.distributed.checkpoint import state_dict_loader
from torchtitan.components.checkpointer import dcp as titan
from torchtitan.tools.filesystem import is_remote

from stoker._adapters.dcp_direct import async_save
from stoker._adapters.dcp_reader import StorageReader
from stoker._adapters.folders import choice, slots
from stoker._adapters.folders.ranks import Ranks
from stoker._job import progress
from stoker._patches.checkpoints import titan_methods


class CheckpointManager(titan.CheckpointManager):  # type: ignore[misc]
    """Stands in for torchtitan's, and writes the same folders.

    Whatever `async_mode` says, a save returns once it survives the processes. The last step's
    returns once it is durable. Remote folders and Hugging Face exports are left to torchtitan.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(titan.CheckpointManager.Config):  # type: ignore[misc]
        pass

    def __init__(self, config: Any, *, base_folder: str = "", **options: Any) -> None:
        is_local = not (is_remote(config.folder) or is_remote(base_folder))
        self._is_staged = is_local and titan_methods.PATCH.is_on()
        if self._is_staged:  # In any other mode, it would make a gloo group that nothing uses.
            config = dataclasses.replace(config, async_mode="disabled")
        super().__init__(config, base_folder=base_folder, **options)
        if self._is_staged:
            self.async_mode = titan.AsyncMode.ASYNC
            slots.reserve([0])  # This starts the stager ahead of the first save.

    def dcp_save(
        self, state_dict: dict[str, Any], checkpoint_id: str, async_mode: Any, **options: Any
    ) -> Any:
        if not self._is_staged or options.get("to_hf"):
            return super().dcp_save(state_dict, checkpoint_id, async_mode, **options)
        with progress.Saving():
            future = async_save(state_dict, checkpoint_id)
            return future.result() if async_mode == titan.AsyncMode.DISABLED else future

    def load(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_staged:
            self.maybe_wait_for_saving()
            # A dead job's last step may still be with the stagers.
            choice.await_stagers(self.folder, Ranks(together=True))
        return super().load(*args, **kwargs)

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, **options: Any) -> None:
        if not self._is_staged or options["from_hf"] or is_remote(checkpoint_id):
            super()._load_checkpoint(states, checkpoint_id, **options)
            return
        state_dict = self._flattened_model_states_sd(states)
        # torchtitan itself loads any pickle, such as a data loader's state.
        reader = StorageReader(checkpoint_id, weights_only=False)
        state_dict_loader.load(state_dict, storage_reader=reader)
        if titan.MODEL in states:
            states[titan.MODEL].load_state_dict(state_dict)
