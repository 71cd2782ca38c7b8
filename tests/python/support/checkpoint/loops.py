"""Runs loops of `Checkpointer.steps` in processes of their own, since a signal ends them."""

import datetime
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from .jobs import _context


def committed(directory):
    manifests = Path(directory).glob("step-*/stoker.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)


def run_alone(function, *arguments, **options):
    """Returns the exit status of a process that calls `function`."""
    return _statuses([(_alone_main, function, arguments, options)])[0]


def run_ranks(size, function, *arguments):
    """Returns the exit status of each rank of a job that calls `function(rank, *arguments)`."""
    with tempfile.TemporaryDirectory() as folder:
        return _statuses([(_rank_main, r, size, folder, function, arguments) for r in range(size)])


def _statuses(calls):
    home = os.environ["STOKER_HOME"]
    processes = [_context.Process(target=_main, args=(home, *call)) for call in calls]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(90)
            assert process.exitcode is not None, "the job hung"
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _main(home, main, *arguments):
    os.environ |= {"STOKER_HOME": home, "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    main(*arguments)


def _alone_main(function, arguments, options):
    function(*arguments, **options)


def _rank_main(rank, size, folder, function, arguments):
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=300),
    )
    function(rank, *arguments)
