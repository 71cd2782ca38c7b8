"""Patches that make the first result of autotuning a kernel the result for every process."""
