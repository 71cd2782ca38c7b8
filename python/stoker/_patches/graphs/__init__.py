"""Patches of the caches that hold traced graphs and generated code."""
