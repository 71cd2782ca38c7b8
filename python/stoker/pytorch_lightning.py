"""For `pytorch_lightning`: `plugins=[stoker.pytorch_lightning.CheckpointIO()]`."""

from lightning_fabric.plugins import TorchCheckpointIO as _TorchCheckpointIO

from stoker._adapters.libraries.lightning_plugin import StagedIO as _StagedIO
from stoker._patches.checkpoints.pytorch_lightning_methods import PATCH as _PATCH

__all__ = ["CheckpointIO"]

_PATCH.is_on()


class CheckpointIO(_StagedIO, _TorchCheckpointIO):
    """Writes ordinary `.ckpt` files through the stager, and checks them when they are loaded."""
