"""Makes and moves descriptors.

`os` lacks the two system calls here in a Python built against an old C library, as conda's is.
"""

import fcntl
import os

# The calls' numbers on x86-64, and the flag that closes a file in memory at `exec`.
_MEMFD_CREATE, _PIDFD_OPEN = 319, 434
_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _system_call(_MEMFD_CREATE, name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _system_call(_PIDFD_OPEN, pid, 0)


def _system_call(number: int, *arguments: bytes | int) -> int:
    import ctypes  # Every process of a job imports this module as it starts, and few need this.

    result: int = ctypes.CDLL(None, use_errno=True).syscall(number, *arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def move_above(descriptor: int, floor: int) -> int:
    """Gives a descriptor a number above `floor`, and returns that."""
    moved: int = fcntl.fcntl(descriptor, fcntl.F_DUPFD, floor + 1)
    os.close(descriptor)
    return moved
