"""Hands a new process's place to a standby, and stands in for it toward the launcher."""

import _signal  # type: ignore[import-not-found]
import contextlib
import marshal
import os
import resource
import socket
from typing import NoReturn

from stoker._job import SOCKET_VARIABLE, descriptors
from stoker._job.standby.launch import Launch

MOST_DESCRIPTORS = 200

# These stop or continue the stand-in itself, or tell of its own affairs.
_NOT_PASSED_ON = (
    *("SIGKILL", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGCHLD", "SIGPIPE"),
    *("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"),
)


def hand_over_if_possible(launch: Launch) -> None:
    """Returns only if no standby has taken this process's place."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as supervisor:
        try:
            supervisor.connect("\0" + os.environ.get(SOCKET_VARIABLE, ""))
            supervisor.send(f"claim {launch.key}".encode())
            _, offered, _, _ = socket.recv_fds(supervisor, 16, 1)
            if not offered:
                return
            with (
                socket.socket(fileno=offered[0]) as standby,
                open(descriptors.memfd_create("stoker-launch"), "wb") as file,
            ):
                file.write(marshal.dumps(tuple(launch)))
                file.flush()
                handed = [file.fileno(), *launch.descriptors[:MOST_DESCRIPTORS]]
                socket.send_fds(standby, [b"launch"], handed)
            if supervisor.recv(16) != b"promoted":
                return
        except OSError:
            return
        try:
            _stand_in(launch, supervisor)
        finally:  # The script is running in the standby, and must not run here too.
            os._exit(1)


def _stand_in(launch: Launch, supervisor: socket.socket) -> NoReturn:
    def pass_on(number: int, _frame: object) -> None:
        with contextlib.suppress(OSError):
            supervisor.send(b"signal %d" % number)

    # The standby has joined this process's group, so a signal to the group would reach it twice.
    supervisor_pid = supervisor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    if launch.session == os.getsid(supervisor_pid) and launch.group != launch.pid:
        os.setpgid(0, 0)
    for number in _signal.valid_signals() - {getattr(_signal, name) for name in _NOT_PASSED_ON}:
        _signal.signal(number, pass_on)
    # A reader must see the end of a pipe when the script closes it.
    for descriptor in launch.descriptors:
        os.close(descriptor)

    try:
        word, _, text = supervisor.recv(64).partition(b" ")
    except OSError:
        word = text = b""
    status = int(text) if word == b"ended" else -_signal.SIGKILL
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
