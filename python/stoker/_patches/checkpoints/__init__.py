"""Patches that send a training library's checkpoints through the stager."""
