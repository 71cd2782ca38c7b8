"""Copies a state into the stager's memory. `saver` has one save from top to bottom."""
