"""A checkpoint plugin for Lightning: `plugins=[stoker.lightning.CheckpointIO()]`."""

from lightning.fabric.plugins import TorchCheckpointIO as _TorchCheckpointIO

from stoker._adapters.libraries.lightning_plugin import StagedIO as _StagedIO
from stoker._patches.checkpoints.lightning_methods import PATCH as _PATCH

__all__ = ["CheckpointIO"]

_PATCH.is_on()


class CheckpointIO(_StagedIO, _TorchCheckpointIO):
    """Writes ordinary `.ckpt` files through the stager, and checks them when they are loaded."""
