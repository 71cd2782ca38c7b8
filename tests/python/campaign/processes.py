"""The enclosure's processes, as /proc shows them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

DAEMONS = ("cache", "compile", "stager", "agent")


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int


def describe(pid):
    name, rest = Path(f"/proc/{pid}/stat").read_text().split("(", 1)[1].rsplit(")", 1)
    state, parent = rest.split()[:2]
    return Process(pid, name, state, int(parent))


def living():
    found = []
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found.append(describe(pid))
    return [process for process in found if process.state not in "ZX"]


def daemon(name):
    """Its pid in a list, which has several while they race to start, and none while it is dead."""
    return [p.pid for p in living() if p.name == f"stoker-{name}" and p.parent == 1]


def executors():
    """Those at work, since the loss of an idle one tests little."""
    return [p.pid for p in living() if p.name == "stoker-executor" and _is_running(p.pid)]


def _is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return any(describe(int(task)).state == "R" for task in os.listdir(f"/proc/{pid}/task"))
    return False


def workers():
    """The pool's sandboxes, and the compilers in them."""
    pools, found = daemon("compile"), []
    for process in living():
        if process.parent in pools or process.parent in found:
            found.append(process.pid)
    return found
