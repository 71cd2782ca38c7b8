"""Measures Stoker's checkpoints beside PyTorch's own savers, and prints Markdown tables.

Each section has a private stager, and needs an otherwise idle machine with 20 GB of memory.
The summary goes to standard output, and each section's samples to standard error.
"""

from checkpointing import footprint, one_file, restoring, runner, scaling, training

SECTIONS = {
    "one-thread": training.one_thread,
    "all-core": training.all_core,
    "one-file": one_file.durable_file,
    "restore": restoring.restores,
    "small": scaling.small_tensors,
    "memory": footprint.over_many_saves,
    "more-tensors": scaling.more_tensors,
    "more-bytes": scaling.more_bytes,
}

if __name__ == "__main__":
    runner.main(__doc__, SECTIONS, rounds=9)
