"""Patches that a standby needs, to wait in the place of a process and then to pass for it."""
