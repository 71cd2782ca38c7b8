"""Staged saves for accelerate: `stoker.accelerate.stage_saves(accelerator)`."""

from stoker._adapters.libraries.accelerator import stage_saves

__all__ = ["stage_saves"]
