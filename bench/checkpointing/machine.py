"""Controls what a measurement runs in: new processes, the stager, malloc and the page cache."""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

_T = TypeVar("_T")

# No measurement includes imports, so they are made once, in the process that forks the others.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "stoker._checkpoint"]
)


def in_new_process(function: Callable[..., _T], *arguments: Any, then_kill: bool = False) -> _T:
    """Calls the function in a new process, and returns its result.

    With `then_kill` the process ends by SIGKILL, as a crashed trainer would, so nothing is closed.
    """
    reader, writer = _context.Pipe(duplex=False)
    process = _context.Process(target=_call_and_send, args=(writer, function, arguments, then_kill))
    process.start()
    writer.close()
    try:
        result: _T = reader.recv()
    except EOFError:
        raise SystemExit(f"{function.__name__} failed") from None
    finally:
        process.join()
    return result


# Objects are put here so that garbage collection does not close them before the kill.
kept_until_killed: list[object] = []


def _call_and_send(writer: Connection, function: Any, arguments: Any, then_kill: bool) -> None:
    writer.send(function(*arguments))
    if then_kill:
        os.kill(os.getpid(), signal.SIGKILL)


def keep_freed_memory() -> None:
    """Has malloc keep freed memory. Page faults on new memory would swamp the timing of a step."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def stoker(*arguments: str) -> str:
    program = Path(sys.executable).with_name("stoker")
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False).stdout


def stager_pid() -> int:
    return int(json.loads(stoker("status", "--json"))["daemons"]["stager"]["pid"])


def await_idle(pid: int) -> None:
    """Waits until the process stops computing, so that it does not slow the next measurement."""

    def ticks() -> list[str]:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]

    before = None
    while before != (before := ticks()):
        time.sleep(0.04)


def sizes(path: str) -> dict[str, int]:
    """The sizes in a file such as /proc/meminfo, in bytes."""
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) << 10 for words in lines if words[-1] == "kB"}


def evict(folder: Path) -> None:
    """Drops a folder's files, which must be synced, from the page cache."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cores() -> int:
    return len(os.sched_getaffinity(0))
