"""For DeepSpeed: `engine.checkpoint_engine = stoker.deepspeed.CheckpointEngine(engine)`."""

from stoker._adapters.libraries.deepspeed_engine import CheckpointEngine

__all__ = ["CheckpointEngine"]
