"""A Hugging Face `Trainer` whose checkpoints go through the stager."""

from stoker._adapters.trainer import Trainer
from stoker._adapters.trainer_folders import get_last_checkpoint

__all__ = ["Trainer", "get_last_checkpoint"]
