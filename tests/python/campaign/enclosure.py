"""Namespaces of the campaign's own, and the small volumes in them.

Inside, the driver is process 1. It can signal no process but its own, it hears how each daemon
ends, and nothing outlives it.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.faults import failing_disk

_UNSHARE = "unshare --user --map-root-user --mount --pid --fork --kill-child --mount-proc".split()  # noqa: SIM905
_FOLDER = "STOKER_CAMPAIGN_FOLDER"
_PR_SET_PDEATHSIG = 1
_VOLUMES = {"checkpoints": "32m", "cache": "96m", "home": "256m", "work": "256m"}


def refusal():
    """Why there can be no enclosure here, or None."""
    tried = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True, check=False)
    return None if tried.returncode == 0 else f"namespaces are refused here: {tried.stderr}"


def enter(module):
    """Runs this command again inside, where this returns a folder that has the volumes."""
    if os.getpid() == 1 and _FOLDER in os.environ:
        return _furnish(Path(os.environ[_FOLDER]))
    if reason := refusal():
        sys.exit(reason)
    folder = Path(tempfile.mkdtemp(prefix="stoker-campaign-"))
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("STOKER_")},
        _FOLDER: str(folder),
        "STOKER_HOME": str(folder / "home"),
        "TMPDIR": str(folder / "work"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **failing_disk.environment(
            failing_disk.build_library(folder), folder / "checkpoints", folder / "orders"
        ),
    }
    inside = subprocess.run(
        [*_UNSHARE, sys.executable, "-m", module, *sys.argv[1:]],
        env=environment,
        preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        check=False,
    )
    if inside.returncode == 0:
        shutil.rmtree(folder)
    else:
        print(f"The record and the logs are in {folder}", file=sys.stderr)
    sys.exit(1 if inside.returncode else 0)


def _furnish(folder):
    for name, size in _VOLUMES.items():
        (folder / name).mkdir()
        options = f"size={size},mode=700"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, name, folder / name], check=True)
    # A small cap keeps eviction and compaction at work.
    config = f'[cache]\ndirectory = "{folder}/cache/store"\nsize_cap = "16 MiB"\n'
    (folder / "home/stoker.toml").write_text(config)
    return folder


def keep_evidence(folder):
    """Copies out what would go with the volumes."""
    for logs in folder.glob("home/hosts/*/log"):
        shutil.copytree(logs, folder / "log")
    shutil.copytree(folder / "checkpoints", folder / "last-checkpoints")
