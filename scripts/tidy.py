"""Runs clang-tidy on the given sources, and checks that each compiles without its batch.

clang-tidy reads a source together with the rest of its batch (cmake/Sources.cmake), as the build
does, so it parses their headers once. A unit is skipped if the same inputs have passed before.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "release"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stoker-tidy"
PRELUDE = ROOT / "scripts" / "tidy_prelude.h"
TIDY = [
    "clang-tidy-22",
    "--quiet",
    f"-p={BUILD}",
    f"--config-file={ROOT / '.clang-tidy'}",
    "--extra-arg=-w",
    "--extra-arg=-Wno-unknown-warning-option",
    f"--extra-arg=-include{PRELUDE}",
]


@dataclass(frozen=True)
class Unit:
    """What one run of the compiler builds: a batch of sources, or a single one."""

    file: Path
    command: str

    def sources(self) -> list[Path]:
        if not self.file.name.endswith(".batch.cpp"):
            return [self.file]
        return [ROOT / name for name in re.findall(r'#include "(.+)"', self.file.read_text())]

    def checks(self) -> list[list[str]]:
        """The commands that must all succeed."""
        words = shlex.split(self.command)
        compiler = [*words[: words.index("-o")], "-fsyntax-only"]
        alone = [[*compiler, str(source)] for source in self.sources() if source != self.file]
        return [[*TIDY, str(self.file)], *alone]


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@cache
def digest_of(path: str) -> bytes:
    file = BUILD / path
    return hashlib.blake2b(file.read_bytes() if file.exists() else b"").digest()


def inputs_by_unit() -> dict[Path, list[str]]:
    """Every file that the last build read for each unit, its own file first."""
    inputs = {}
    for block in output_of("ninja", "-C", str(BUILD), "-t", "deps").split("\n\n"):
        if paths := [line.strip() for line in block.splitlines()[1:]]:
            inputs[(BUILD / paths[0]).resolve()] = paths
    return inputs


def units_with(files: list[str]) -> list[Unit]:
    """The units that build these files. Headers are checked through the sources that use them."""
    wanted = {Path(file).resolve() for file in files}
    database = json.loads((BUILD / "compile_commands.json").read_text())
    units = {
        entry["file"]: Unit(Path(entry["file"]).resolve(), entry["command"]) for entry in database
    }
    return [unit for unit in units.values() if wanted.intersection(unit.sources())]


def main(files: list[str]) -> int:
    inputs = inputs_by_unit()
    settings = output_of(TIDY[0], "--version") + (ROOT / ".clang-tidy").read_text()

    def stamp(unit: Unit) -> Path | None:
        """The file that records a pass, or None for a unit that has not been built yet."""
        if unit.file not in inputs:
            return None
        key = hashlib.blake2b(digest_size=20)
        key.update(f"{settings} {unit.checks()}".replace(str(ROOT), "").encode())
        for path in [str(PRELUDE), *inputs[unit.file]]:
            key.update(digest_of(path))
        return PASSED / key.hexdigest()

    def check(unit: Unit) -> bool:
        results = [
            subprocess.run(command, cwd=BUILD, check=False, capture_output=True, text=True)
            for command in unit.checks()
        ]
        failures = [result.stdout + result.stderr for result in results if result.returncode]
        print(f"  {unit.file.relative_to(ROOT)}\n{''.join(failures)}", end="", flush=True)
        if not failures and (passed := stamp(unit)):
            passed.touch()
        return not failures

    units = units_with(files)
    changed = [unit for unit in units if not ((passed := stamp(unit)) and passed.exists())]
    print(f"{len(changed)} of {len(units)} units have changed since they passed", flush=True)
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(check, changed))) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
