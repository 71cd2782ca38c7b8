"""Real gloo jobs, forked from one process that has already imported torch."""

import datetime
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

KILLED = "killed"
PRELOADED = ["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_job(size, function, *arguments, homes=None, backend="gloo", context=_context):
    """Runs `function(rank, *arguments)` on each rank, and returns what each returned, or KILLED.

    `homes` gives each rank's stack, and so its stager. With no `backend` there is no group.
    """
    homes = homes or [os.environ["STOKER_HOME"]] * size
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(
                target=_rank_main,
                args=(rank, size, folder, str(homes[rank]), backend, function, arguments),
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            running = {process.sentinel: process for process in ranks}
            while running:
                ended = wait(list(running), timeout=120)
                assert ended, "the job hung"
                for sentinel in ended:
                    (process := running.pop(sentinel)).join()
                    if process.exitcode not in (0, -signal.SIGKILL):
                        report = _result(folder, ranks.index(process))
                        raise AssertionError(f"exit status {process.exitcode}: {report}")
            return [_result(folder, rank) for rank in range(size)]
        finally:
            for process in ranks:
                process.kill()
                process.join()


def _result(folder, rank):
    if not os.path.exists(path := f"{folder}/result-{rank}"):
        return KILLED
    with open(path, "rb") as file:
        return pickle.load(file)


def _rank_main(rank, size, folder, home, backend, function, arguments):
    os.environ |= {"STOKER_HOME": home, "GLOO_SOCKET_IFNAME": "lo"}
    if size > 1:
        torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    status = 0
    try:
        if backend is not None:
            dist.init_process_group(
                backend,
                init_method=f"file://{folder}/rendezvous",
                rank=rank,
                world_size=size,
                timeout=datetime.timedelta(seconds=100),
            )
        result = function(rank, *arguments)
    except BaseException:
        result, status = f"rank {rank}: {traceback.format_exc()}", 1
    with open(f"{folder}/result-{rank}", "wb") as file:
        pickle.dump(result, file)
    os._exit(status)
