"""Caps on memory, under which a program would crash if it read a huge input before refusing it."""

import contextlib
import os
import resource
from pathlib import Path

from support.private_stack import BIN

MIB = 1 << 20


@contextlib.contextmanager
def capped(pid=None, spare=512 * MIB):
    """Lets a process, by default this one, take only `spare` bytes more than it has."""
    pid = pid or os.getpid()
    status = Path(f"/proc/{pid}/status").read_text()
    held = int(status.partition("VmData:")[2].split()[0]) << 10
    soft, hard = resource.prlimit(pid, resource.RLIMIT_DATA)
    resource.prlimit(pid, resource.RLIMIT_DATA, (held + spare, hard))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_DATA, (soft, hard))


def run_capped(stack, program, *arguments, cap=256 * MIB, **options):
    return stack.run("prlimit", f"--data={cap}", BIN / program, *arguments, **options)


def refusal(stack, program, *arguments, **options):
    """Runs a command under the cap, checks that it exits with 1, and returns what it printed."""
    result = run_capped(stack, program, *arguments, check=False, **options)
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stdout + result.stderr


def write_sparse_file(path, size):
    """Writes a file of zeros that takes no space on disk."""
    with open(path, "wb") as file:
        file.truncate(size)
    return path
