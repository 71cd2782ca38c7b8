"""This process's connection to `stoker run`, and the thread that answers its questions.

services/contracts/job/job_socket.h lists the packets, and services/cli/supervisor/member.h the
facts.
"""

import _thread
import atexit
import contextlib
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable

from stoker._job import descriptors, endings, ranks, whereabouts
from stoker._job.standby import recipe
from stoker._native import job as native

_LARGEST_PACKET = 16384


class _Connection:
    def __init__(self, descriptor: int) -> None:
        self.pid = os.getpid()
        self.training_thread = threading.main_thread().ident or 0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, os.dup(descriptor))
        self._socket.setblocking(True)  # The script may have set a default timeout.
        self._stack_file = descriptors.memfd_create("stoker-stacks")
        self._answering = threading.Lock()
        # The signal is for when a stuck thread holds Python's lock, so that ours cannot run.
        faulthandler.register(signal.SIGRTMIN + native.STACK_SIGNAL_OFFSET, self._stack_file)
        self.tell(
            executable=sys.executable,
            from_standby=recipe.is_from_standby,
            stack_file=self._stack_file,
            python_thread=self.training_thread,
            **ranks.describe(),
        )
        # The script neither sees such a thread among its own, nor waits for it at exit.
        _thread.start_new_thread(self._answer_questions, ())

    def tell(self, **facts: object) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(
                b"facts " + json.dumps(facts).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
            )

    def note_exit(self) -> None:
        self.tell(is_exiting=True)
        # A thread that is inside PyTorch when Python finalizes aborts the process.
        self._answering.acquire(timeout=2)

    def _answer_questions(self) -> None:
        # The script's signals must go to its own threads, to interrupt what those wait for.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(OSError):
            while packet := self._socket.recv(_LARGEST_PACKET):
                word, _, text = os.fsdecode(packet).partition(" ")
                # The job may be changing what is asked about, and a failed answer must not end it.
                with self._answering, contextlib.suppress(Exception):
                    self._answer(word, text)

    def _answer(self, word: str, text: str) -> None:
        if word == "probe":
            try:
                for check in on_probe:
                    check()
                native.watch_for_python()
                self.tell(place=whereabouts.place_of(self.training_thread), **ranks.describe())
            finally:
                self.tell(probe=int(text))
        elif word == "count":
            self.tell(collectives=ranks.count_collectives())
        elif word == "report":
            faulthandler.dump_traceback(self._stack_file)
            self.tell(wrote_stacks=True)
            try:
                ranks.save_flight_recorder(text)
            finally:
                self.tell(finished_report=True)
        elif word == "recipe" and (text != "if-worker" or ranks.is_loader_worker()):
            self.tell(is_loader_worker=ranks.is_loader_worker())
            recipe.send(self._socket)


on_probe: list[Callable[[], None]] = []
"""These are called about once a second while the process takes no steps."""

_connection: _Connection | None = None


def _own() -> _Connection | None:
    return _connection if _connection and _connection.pid == os.getpid() else None


def attach() -> bool:
    """Connects this process if it is not yet, and says whether it is under `stoker run`."""
    global _connection  # noqa: PLW0603
    if not _own() and (descriptor := native.attach()) >= 0:
        if _connection is None:  # A forked child has inherited these.
            endings.report_uncaught_exceptions(tell)
            atexit.register(_note_exit)
        _connection = _Connection(descriptor)
    return _own() is not None


def tell(**facts: object) -> None:
    if connection := _own():
        connection.tell(**facts)


def note_training_thread() -> None:
    """Takes the calling thread for the one that trains, and tells where its rank stands."""
    if attach() and (connection := _own()):
        connection.training_thread = threading.get_ident()
        connection.tell(python_thread=connection.training_thread, **ranks.describe())


def _note_exit() -> None:
    if connection := _own():
        endings.report_last_exception(tell)
        connection.note_exit()
