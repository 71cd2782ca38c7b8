"""A job that does what each line of its input names, and answers with the seconds that it took."""

import os
import sys
import threading
import time

import torch

import stoker

SCALE = 'extern "C" void scale(float* x, float a, long n) { while (n--) x[n] *= a; }'


def compile_graph():
    x = torch.ones(100)
    torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1)(x), x.sin() + 1)


def launch():
    with stoker.device("cpu") as device:
        x = device.tensor(torch.ones(8))
        device.kernel(SCALE, "scale")(x, 2.0, 8)
        assert torch.from_dlpack(x).sum() == 16


def launch_in_thread():
    thread = threading.Thread(target=launch)
    thread.start()
    thread.join()


def step():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.sum().backward()
    torch.optim.SGD([weight], lr=0.1).step()


def save():
    saves.append(checkpoints.save(len(saves) + 1, state))


def commit():
    saves[-1].wait()


state, saves = {"weights": torch.ones(2**23)}, []
with stoker.Checkpointer(sys.argv[1], keep=1, storage_every=1000) as checkpoints:
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        start = time.monotonic()
        globals()[line.strip()]()
        print(time.monotonic() - start, flush=True)
