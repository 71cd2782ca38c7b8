"""Runs clang-tidy on the given sources, skipping each whose inputs have passed before."""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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
    "--extra-arg=-w",
    "--extra-arg=-Wno-unknown-warning-option",
    f"--extra-arg=-include{PRELUDE}",
]


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@cache
def digest_of(path: str) -> bytes:
    file = BUILD / path
    return hashlib.blake2b(file.read_bytes() if file.exists() else b"").digest()


def inputs_by_source() -> dict[Path, list[str]]:
    """Every file that the last build read for each source, the source first."""
    inputs = {}
    for block in output_of("ninja", "-C", str(BUILD), "-t", "deps").split("\n\n"):
        if paths := [line.strip() for line in block.splitlines()[1:]]:
            inputs[(BUILD / paths[0]).resolve()] = paths
    return inputs


def main(files: list[str]) -> int:
    database = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    inputs = inputs_by_source()
    settings = output_of(TIDY[0], "--version") + (ROOT / ".clang-tidy").read_text()

    def stamp(source: Path) -> Path:
        key = hashlib.blake2b(digest_size=20)
        key.update(f"{settings} {TIDY} {commands[source]}".replace(str(ROOT), "").encode())
        for path in [str(PRELUDE), *inputs[source]]:
            key.update(digest_of(path))
        return PASSED / key.hexdigest()

    def check(source: Path) -> bool:
        passed = stamp(source) if source in inputs else None
        result = subprocess.run([*TIDY, source], check=False, capture_output=True, text=True)
        report = result.stdout + result.stderr if result.returncode else ""
        print(f"  {source.relative_to(ROOT)}\n{report}", end="", flush=True)
        if passed and result.returncode == 0:
            passed.touch()
        return result.returncode == 0

    # Headers are checked through the sources that include them.
    sources = [path for file in files if (path := Path(file).resolve()) in commands]
    changed = [source for source in sources if source not in inputs or not stamp(source).exists()]
    print(f"{len(changed)} of {len(sources)} sources have changed since they passed", flush=True)
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(check, changed))) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
