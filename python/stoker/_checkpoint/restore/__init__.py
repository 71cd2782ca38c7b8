"""Fills a state from a checkpoint. `restoration` has one restore from top to bottom."""
