"""A checkpoint plugin for Lightning: `Trainer(plugins=[stoker.lightning.CheckpointIO()])`."""

from stoker._adapters.lightning_plugin import CheckpointIO

__all__ = ["CheckpointIO"]
