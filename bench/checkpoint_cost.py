"""Measures how the cost of checkpoints follows the state and the job, and prints Markdown tables.

The summary goes to standard output, and each section's samples to standard error.
"""

from checkpointing import kept_steps, many_ranks, runner, unchanged, values

SECTIONS = {
    "lora": unchanged.lora,
    "dense": unchanged.dense,
    "values": values.other_values,
    "many-ranks": many_ranks.many_ranks,
    "kept-steps": kept_steps.kept_steps,
}

if __name__ == "__main__":
    runner.main(__doc__, SECTIONS, rounds=5)
