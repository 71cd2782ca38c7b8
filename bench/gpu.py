"""Runs one benchmark of the GPU suite. docs/gpu.md says how to run them all, and what each is.

Each line that it prints starts with passed, failed, met, missed, measured, rehearsed or skipped.
It uses the stack of STOKER_HOME, and leaves its files in TMPDIR.
"""

import argparse
import importlib
import time
from pathlib import Path

from on_gpu.setting import Setting

# A part's module is imported only when it runs, since some take seconds.
PARTS = {
    "resume": "restarts.resume",
    "overlap": "checkpoints.overlap",
    "restore": "checkpoints.restore",
    "compile": "restarts.compiling",
    "restart": "restarts.restart",
    "launches": "kernels.launches",
    "products": "kernels.products",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--device", required=True, choices=["cpu", "cuda"])
    parser.add_argument("--gigabytes", type=float, required=True, help="0 for a rehearsal")
    parser.add_argument("--notes", type=Path, required=True, help="a folder that all parts share")
    parser.add_argument("--seconds", type=float, required=True, help="the time that it has")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    module, function = PARTS[options.part].split(".")
    part = getattr(importlib.import_module(f"on_gpu.{module}"), function)
    part(Setting(options.device, options.gigabytes, options.notes, deadline))


if __name__ == "__main__":
    main()
