"""The command line of a checkpoint benchmark, which runs its sections and prints their tables."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import report

from . import machine


def main(
    description: str, known: Mapping[str, Callable[[Path, int], report.Section]], rounds: int
) -> None:
    """Each section is given an empty folder and the number of rounds, and has a private stager."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sections", nargs="+", choices=known, default=list(known))
    parser.add_argument("--rounds", type=int, default=rounds, help="default: %(default)s")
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
        os.environ |= {"STOKER_HOME": home, "AWS_EC2_METADATA_DISABLED": "true"}
        for name in arguments.sections:
            start = time.monotonic()
            with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.directory) as folder:
                try:
                    sections.append(known[name](Path(folder).resolve(), arguments.rounds))
                finally:
                    machine.stoker("down")
            print(sections[-1].details, end="\n\n", file=sys.stderr)
            print(f"[{name} took {time.monotonic() - start:.0f} s]", file=sys.stderr)
    checks = [check for section in sections for check in section.checks]
    print(report.summary(checks))
    print(f"\nMedians of {arguments.rounds} rounds.")
