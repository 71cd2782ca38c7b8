"""Measures how the cost of checkpoints follows the state and the job, and prints Markdown tables.

The summary goes to standard output, and each section's samples to standard error.
"""

from checkpointing import runner, unchanged

SECTIONS = {
    "lora": unchanged.lora,
    "dense": unchanged.dense,
}

if __name__ == "__main__":
    runner.main(__doc__, SECTIONS, rounds=5)
