"""Measures Stoker's checkpoints beside PyTorch's own savers, and prints Markdown tables.

Each section has a private stager, and needs an otherwise idle machine with 20 GB of memory.
The summary goes to standard output, and each section's samples to standard error.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import report
from checkpointing import footprint, machine, one_file, restoring, scaling, training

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    parser.add_argument(
        "--directory", type=Path, default=Path(), help="on the disk to measure; default: here"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.directory.is_dir():
        parser.error(f"{arguments.directory} is not a directory")

    sections = []
    with tempfile.TemporaryDirectory() as home:
        os.environ["STOKER_HOME"] = home
        for name in arguments.sections:
            start = time.monotonic()
            with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.directory) as folder:
                try:
                    sections.append(SECTIONS[name](Path(folder).resolve(), arguments.rounds))
                finally:
                    machine.stoker("down")
            print(sections[-1].details, end="\n\n", file=sys.stderr)
            print(f"[{name} took {time.monotonic() - start:.0f} s]", file=sys.stderr)
    checks = [check for section in sections for check in section.checks]
    print(report.summary(checks))
    print(f"\nMedians of {arguments.rounds} rounds.")


if __name__ == "__main__":
    main()
