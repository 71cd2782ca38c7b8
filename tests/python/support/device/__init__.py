"""Kernels and models to run on the agent, and ways to observe it."""
