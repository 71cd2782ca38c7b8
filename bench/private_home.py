"""A private stack in a temporary home, for as long as a benchmark needs it."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STOKER = Path(sys.executable).parent / "stoker"


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.environment = os.environ | {
            "STOKER_HOME": str(folder),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def stoker(self, *arguments: str) -> str:
        return subprocess.check_output([STOKER, *arguments], env=self.environment, text=True)

    def daemons(self) -> dict[str, Any]:
        # The exit status is ignored, since it is 1 unless all four daemons are running.
        command = [str(STOKER), "status", "--json"]
        status = subprocess.run(command, env=self.environment, stdout=subprocess.PIPE, check=False)
        daemons: dict[str, Any] = json.loads(status.stdout)["daemons"]
        return daemons


@contextlib.contextmanager
def private_home(config: str = "") -> Iterator[Home]:
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        (home.folder / "stoker.toml").write_text(config)
        try:
            yield home
        finally:
            home.stoker("down")


def memory_mib(pid: int, measure: str) -> float:
    """Returns one figure of /proc/PID/status, such as VmRSS, in MiB."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{measure}:")[1].split()[0]) / 1024
