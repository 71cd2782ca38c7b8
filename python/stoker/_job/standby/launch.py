"""Describes how a process was started: all that its launcher can have set."""

import _signal  # type: ignore[import-not-found]
import contextlib
import hashlib
import os
import resource
import sys
from typing import NamedTuple

Variables = dict[bytes, bytes]

_RESOURCES = range(16)
_STATUS_LINES = (
    *("Umask", "Uid", "Gid", "Groups", "SigBlk", "SigIgn", "CapEff", "NoNewPrivs", "Seccomp"),
    *("Cpus_allowed", "Mems_allowed", "THP_enabled"),
)
_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "user", "uts")


class Launch(NamedTuple):
    executable: str
    arguments: list[str]
    variables: Variables
    directory: str
    descriptors: list[int]
    # A standby must have all of these as they are here. Each is named as a message would name it.
    traits: dict[str, object]
    # A standby takes these on when it is promoted.
    pid: int
    parent: int
    group: int
    session: int
    name: str
    oom_score: str
    scheduling: int

    @property
    def key(self) -> str:
        """What a process shares with its successor in the next attempt, and with no other."""
        ranks = [self.variables.get(name) for name in (b"RANK", b"LOCAL_RANK")]
        return hashlib.sha256(ascii((self.executable, self.arguments, ranks)).encode()).hexdigest()


def _read(name: str) -> str:
    with open(f"/proc/self/{name}", errors="surrogateescape") as file:
        return file.readline() if name == "numa_maps" else file.read()


def current() -> Launch:
    descriptors = []
    for number in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):  # One of them was the listing's own.
            if os.get_inheritable(number):
                descriptors.append(number)
    return Launch(
        executable=sys.executable,
        arguments=sys.orig_argv,
        variables=dict(os.environb),
        directory=os.getcwd(),
        descriptors=descriptors,
        traits=_traits(),
        pid=os.getpid(),
        parent=os.getppid(),
        group=os.getpgrp(),
        session=os.getsid(0),
        name=_read("comm").rstrip("\n"),
        oom_score=_read("oom_score_adj"),
        scheduling=os.sched_getscheduler(0),
    )


def _traits() -> dict[str, object]:
    status = dict(line.split(":", 1) for line in _read("status").split("\n") if ":" in line)
    traits: dict[str, object] = {name: status.get(name, "").strip() for name in _STATUS_LINES}
    traits |= {
        "working directory": (os.getcwd(), *os.stat(".")[1:3]),
        "root directory": os.stat("/")[1:3],
        "resource limits": [resource.getrlimit(each) for each in _RESOURCES],
        "niceness": os.getpriority(os.PRIO_PROCESS, 0),
        "cgroup": _read("cgroup"),
    }
    for name in _NAMESPACES:
        with contextlib.suppress(FileNotFoundError):
            traits[f"{name} namespace"] = os.readlink(f"/proc/self/ns/{name}")
    with contextlib.suppress(FileNotFoundError):
        traits["memory policy"] = _read("numa_maps").split()[1]
    return traits


def imitate(launch: Launch) -> None:
    """Gives this process what it can of the traits. It must then call exec, for all to hold."""
    traits = launch.traits

    def members(mask: object) -> list[int]:
        bits = int(str(mask).replace(",", ""), 16)
        return [at for at in range(bits.bit_length()) if bits >> at & 1]

    os.chdir(launch.directory)
    os.umask(int(str(traits["Umask"]), 8))
    os.sched_setaffinity(0, members(traits["Cpus_allowed"]))
    os.setpriority(os.PRIO_PROCESS, 0, int(str(traits["niceness"])))
    limits = traits["resource limits"]
    assert isinstance(limits, list)
    for each, limit in zip(_RESOURCES, limits, strict=True):
        resource.setrlimit(each, limit)
    ignored = {bit + 1 for bit in members(traits["SigIgn"])}
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_IGN if number in ignored else _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [bit + 1 for bit in members(traits["SigBlk"])])
