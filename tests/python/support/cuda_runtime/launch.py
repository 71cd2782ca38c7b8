"""Starts tests, jobs and scripts on the double of the CUDA runtime.

Tests and jobs are forked from one server, which has imported torch and made no CUDA call.
"""

import atexit
import functools
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from support.checkpoint import jobs
from support.private_stack import REPOSITORY

from . import kernels

LIBRARY = REPOSITORY / "build/release/cuda-runtime-double/libcuda.so.1"


def environment():
    """What to add to a process's variables. A script that computes calls `kernels.install`."""
    assert LIBRARY.exists(), f"{LIBRARY} is missing; run ./scripts/setup --tests"
    return {"LD_PRELOAD": str(LIBRARY), "PYTHONPATH": str(Path(__file__).parents[2])}


def run_job_on_double(size, function, *arguments, backend="gloo", homes=None):
    """As `jobs.run_job`. A `backend` of "nccl" works until the first collective on a GPU."""
    _, connection = _server()
    job = pickle.dumps((function, arguments))
    try:
        connection.send((dict(os.environ), sys.path, size, job, backend, homes))
        outcome = connection.recv()
    except BaseException:  # The next job would get this one's answer.
        _stop_server()
        raise
    if isinstance(outcome, AssertionError):
        raise outcome
    return outcome


def on_double(test):
    """Has a test's body run in a new process on the double. Its arguments must pickle."""

    @functools.wraps(test)
    def run(**arguments):
        where = test.__module__, test.__name__
        assert run_job_on_double(1, _run_test, *where, arguments, backend=None) == [None]

    run.body = test
    return run


def on_gpu_or_double(test):
    """As `on_double`, but on a host with a GPU the test runs on that."""
    return test if torch.cuda.is_available() else on_double(test)


def _run_test(_, module, name, arguments):
    test = getattr(importlib.import_module(module), name)
    getattr(test, "body", test)(**arguments)


@functools.cache
def _server():
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-c", f"import {__name__} as m; m._serve({theirs.fileno()})"]
        variables = os.environ | environment()
        server = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()])
    atexit.register(_stop_server)
    return server, ours


def _stop_server():
    atexit.unregister(_stop_server)
    server, connection = _server()
    _server.cache_clear()
    connection.close()
    server.terminate()
    server.wait()


def _serve(descriptor):
    for module in jobs.PRELOADED:
        importlib.import_module(module)
    kernels.install()
    # On a host with real GPUs, torch would otherwise count those.
    torch.cuda._device_count_nvml = lambda: -1
    connection = Connection(descriptor)
    fork = multiprocessing.get_context("fork")
    while True:
        try:
            variables, sys.path[:], size, job, backend, homes = connection.recv()
        except EOFError:
            return
        os.environ.clear()
        os.environ |= variables
        try:
            outcome = jobs.run_job(size, _run_rank, job, homes=homes, backend=backend, context=fork)
        except AssertionError as failure:
            outcome = failure
        connection.send(outcome)


def _run_rank(rank, job):
    # Only now is the test's module imported, since that may make a CUDA call.
    function, arguments = pickle.loads(job)
    return function(rank, *arguments)
