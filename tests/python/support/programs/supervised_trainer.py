"""Trains a tiny model on any number of ranks, and runs into the troubles that it is given.

Usage: supervised_trainer.py STEPS [ATTEMPT:STEP:RANK:TROUBLE]...

Each trouble is a function below, and `*` stands for any attempt or rank. It keeps its checkpoints
in the current folder. Nothing in it knows of `stoker run`, but for the number of the attempt.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import stoker

PAUSE = float(os.environ.get("PAUSE_SECONDS", "0"))


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def wait_for_go():
    say("waiting", os.getpid())
    while not Path("go").exists():
        time.sleep(0.05)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    ctypes.string_at(0)


def fail():
    raise ValueError("bad batch")


def grow():
    kept = []
    while True:
        kept.append(torch.ones(16 << 20))


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def deadlock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


def deadlock_holding_python():
    # Unlike `pause`, a mutex is not woken by the signal that asks for the stacks.
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def loop_for_ever():
    while True:
        pass


class _Data(torch.utils.data.Dataset):
    def __init__(self, fetch):
        self.fetch = fetch

    def __len__(self):
        return 1

    def __getitem__(self, _):
        self.fetch()
        return 0


def stuck_data():
    list(torch.utils.data.DataLoader(_Data(deadlock), num_workers=1))


def sleep():
    time.sleep(PAUSE)


def slow_data():
    list(torch.utils.data.DataLoader(_Data(sleep), num_workers=1))


def evaluate():
    end = time.monotonic() + PAUSE
    with torch.no_grad():
        while time.monotonic() < end:
            model(torch.ones(1, 8))


def run_compiler():
    subprocess.run(["timeout", str(PAUSE), "sh", "-c", "while :; do :; done"], check=False)


def upload():
    """Sends in one call, which holds Python up, to a server that the test has made slow."""
    with socket.create_connection(("127.0.0.1", int(os.environ["UPLOAD_PORT"]))) as server:
        server.sendall(bytes(int(os.environ["UPLOAD_BYTES"])))
        server.shutdown(socket.SHUT_WR)
        server.recv(1)


def beat():
    for _ in range(int(PAUSE * 5)):
        time.sleep(0.2)
        stoker.heartbeat()


rank = int(os.environ.get("RANK", "0"))
attempt = os.environ["STOKER_ATTEMPT"]
say("began", attempt, rank, os.getpid())
torch.manual_seed(0)
model = trained = torch.nn.Linear(8, 1)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    trained = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer, "rng": stoker.RngState()}
troubles = [each.split(":") for each in sys.argv[2:]]
for step in stoker.Checkpointer("checkpoints").steps(state, int(sys.argv[1]), every=2):
    for on_attempt, at_step, on_rank, trouble in troubles:
        if on_attempt in ("*", attempt) and int(at_step) == step and on_rank in ("*", str(rank)):
            say("trouble", trouble)
            globals()[trouble]()
    optimizer.zero_grad()
    trained(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
say("weights", rank, model.weight.sum().item())
if dist.is_initialized():
    dist.destroy_process_group()
