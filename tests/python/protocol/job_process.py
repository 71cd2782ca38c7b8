"""The inside of a job: a training script that makes whichever call it is told to.

Run as a program, it imports PyTorch once, and then forks a job for each socket that it is sent.
"""

import contextlib
import gc
import itertools
import os
import signal
import socket
import sys
import warnings
from multiprocessing.connection import Connection

import torch

import stoker
from stoker import Checkpointer

from . import contents


class Script:
    def __init__(self):
        model = torch.nn.ParameterDict(
            {key: torch.zeros(contents.ELEMENTS) for key in contents.PARAMETERS}
        )
        others = {
            "statistics": torch.zeros(contents.ELEMENTS),
            "mark": torch.zeros(len(contents.mark(0)), dtype=torch.uint8),
        }
        self._state = {"model": model, "optim": torch.optim.SGD(model.parameters()), **others}
        self._bytes = {
            key: memoryview(tensor.detach().numpy()).cast("B")
            for key, tensor in {**model, **others}.items()
        }
        self._checkpoints = self._handle = None

    def _fill(self, tensors):
        for key, data in tensors.items():
            self._bytes[key][:] = data

    def open(self, directory, umask, variables, options):
        os.umask(umask)
        self.set_variables(variables)
        self._checkpoints, self._handle = Checkpointer(directory, **options), None

    def set_variables(self, variables):
        os.environ.update(variables)

    def save(self, step, tensors):
        self._handle = None
        self._fill(tensors)
        try:
            self._handle = self._checkpoints.save(step, self._state)
        finally:
            self._fill(contents.tensors(0))  # On return, the state may change.

    def interrupted_save(self, step, tensors, calls, handler_saves):
        """A signal lands so many calls into `save`. Its handler saves too, or acts as Ctrl-C."""

        def handler(*_):
            if not handler_saves:
                raise KeyboardInterrupt
            self._checkpoints.save(step, self._state)

        counted = itertools.count()

        def count(_frame, event, _argument):
            if event in ("call", "c_return") and next(counted) == calls:
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, handler)
        self._handle = None
        self._fill(tensors)
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(count)
                self._handle = self._checkpoints.save(step, self._state)
            finally:
                sys.setprofile(None)
        if self._handle is None:
            self.save(step, tensors)

    def wait(self, timeout):
        self._handle.wait(timeout)

    def restore(self, **options):
        self._fill(contents.tensors(0))
        step = self._checkpoints.restore(self._state, **options)
        return step, {key: bytes(data) for key, data in self._bytes.items()}

    def close(self):
        self._checkpoints.close()

    def exit(self):
        sys.exit(0)


def obey(script, connection):
    """Answers each call with its result, the name and text of its error, and its warnings."""
    while True:
        name, arguments = connection.recv()
        result, error, message = None, None, ""
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                result = getattr(script, name)(**arguments)
            except Exception as raised:
                ours = isinstance(raised, stoker.Error)
                error, message = type(raised).__name__ if ours else repr(raised), str(raised)
        connection.send((result, error, message, [str(warning.message) for warning in warned]))


def main():
    torch.set_num_threads(1)
    script = Script()
    gc.freeze()  # A collection in a job would otherwise copy most of this process's pages.
    requests = socket.socket(fileno=sys.stdin.fileno())
    while True:
        request, sockets, *_ = socket.recv_fds(requests, 64, 1)
        if not request:
            os._exit(0)
        if not sockets:
            answer = os.waitstatus_to_exitcode(os.waitpid(int(request), 0)[1])
        elif answer := os.fork():
            os.close(sockets[0])
        else:
            with contextlib.suppress(EOFError):
                obey(script, Connection(sockets[0]))
            os._exit(0)
        requests.send(b"%d" % answer)


if __name__ == "__main__":
    main()
