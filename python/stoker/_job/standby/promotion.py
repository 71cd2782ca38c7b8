"""Turns a warm standby into the process that has claimed it."""

import contextlib
import io
import marshal
import os
import socket
import sys
from typing import Any, NoReturn

from stoker._job import descriptors
from stoker._job.standby import recipe, script_checks
from stoker._job.standby.assumptions import Assumptions, set_variables
from stoker._job.standby.launch import Launch
from stoker._job.standby.stand_in import MOST_DESCRIPTORS
from stoker._patches.standby.parent_pid import adopt_parent


def await_claim(supervisor: socket.socket, assumptions: Assumptions) -> None:
    """Returns once this process has been promoted, and raises if it never will be."""
    _, (offered,), _, _ = socket.recv_fds(supervisor, 16, 1)
    with socket.socket(fileno=offered) as claimant:
        _, (described, *handed), _, _ = socket.recv_fds(claimant, 16, MOST_DESCRIPTORS + 1)
    launch = Launch(*marshal.loads(os.pread(described, os.fstat(described).st_size, 0)))
    os.close(described)
    handed = [descriptors.move_above(each, max(launch.descriptors)) for each in handed]

    if objection := assumptions.objection(launch) or _join_group(launch):
        refuse(supervisor, objection)
    for number in set(assumptions.recipe.launch.descriptors) - set(launch.descriptors):
        os.close(number)
    _take_descriptors(dict(zip(launch.descriptors, handed, strict=True)))
    for name, text in (("oom_score_adj", launch.oom_score), ("comm", launch.name)):
        with open(f"/proc/self/{name}", "w", errors="surrogateescape") as file:
            file.write(text)
    set_variables(launch.variables, assumptions.made_by_libraries)
    sys.path[:] = assumptions.search_path
    adopt_parent(launch.parent)

    # Until `stoker run` agrees, the claimant may still be told to run the script itself.
    supervisor.send(b"ready")
    if supervisor.recv(16) != b"promoted":
        raise SystemExit
    # From here on descriptors get the numbers that they would in a new process. Those of a child
    # that it spawns are in its command line, by which the child's own standby is found.
    supervisor.close()
    for descriptor, printed in assumptions.output.items():
        with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
            stream.write(printed)

    launch = launch._replace(pid=os.getpid())
    imported = assumptions.imported
    recipe.is_from_standby, recipe.has_tiny_graph = True, assumptions.has_compiled
    recipe.start_recording(
        launch, limit=len(imported) if assumptions.is_cut_short else None, imported=imported
    )
    if "torch" in sys.modules:
        from stoker._job import progress

        progress.watch_torch()
    script_checks.install(assumptions, launch)


def refuse(supervisor: socket.socket, why: str) -> NoReturn:
    supervisor.send(os.fsencode(f"refused {why}"))
    supervisor.recv(16)  # `stoker run` ends this process once it has read the reason.
    raise SystemExit


def _join_group(launch: Launch) -> str | None:
    """Puts this process where the claimant's signals and terminal are, or says why it cannot."""
    if launch.session != os.getsid(0):
        os.setpgid(0, os.getpgid(os.getppid()))  # The leader of a group cannot begin a session.
        os.setsid()
    elif launch.group != launch.pid:
        os.setpgid(0, launch.group)
    else:
        with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == launch.group:
                return "the process has the terminal to itself"
    return None


def _take_descriptors(sources: dict[int, int]) -> None:
    streams: list[Any] = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    for stream in filter(None, streams):
        stream.flush()
    for number, source in sources.items():
        os.dup2(source, number)
        os.close(source)
    for number, stream in enumerate(streams):
        _reopen(stream, number)


def _reopen(stream: Any, number: int) -> None:
    """Sets a standard stream up for its new file, as Python does when it starts.

    Libraries hold the stream already, in their log handlers, so it must stay the same object.
    """
    is_buffered = not isinstance(stream.buffer, io.FileIO)
    old: Any = stream.buffer.raw if is_buffered else stream.buffer
    encoding, errors, write_through = stream.encoding, stream.errors, stream.write_through
    # This one must be new, since it remembers for good whether its first file could seek.
    raw: Any = io.FileIO(number, old.mode, closefd=False)
    raw.name = old.name
    buffer = stream.buffer if is_buffered else raw
    if is_buffered:
        buffer.__init__(raw, max(os.fstat(number).st_blksize, 1024))
    by_line = not write_through and (number == 2 or raw.isatty())
    stream.__init__(buffer, encoding, errors, "\n", by_line, write_through)
