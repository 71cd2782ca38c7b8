"""For torchtitan: `config.checkpointer = stoker.torchtitan.CheckpointManager.Config(...)`."""

from stoker._adapters.libraries.titan_manager import CheckpointManager

__all__ = ["CheckpointManager"]
