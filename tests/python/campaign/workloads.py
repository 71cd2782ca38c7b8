"""The clients. Each lives a short life in a forked process, and records every call that it makes.

They judge nothing: an error is recorded, and then they carry on as a user's program would.
`pace` stands for the work that such a program does between calls.
"""

import _ctypes
import contextlib
import ctypes
import json
import os
import subprocess
import time
import warnings

import numpy
import torch
import torch.distributed as dist

import stoker
from stoker import Checkpointer, device
from stoker._native import cache

from . import contents


def train(record, random, pace, *, directory, job, rank, rendezvous, storage_every, steps, delay):
    """`random` is the same on all ranks. `delay` passes between the restore and the first save."""
    warnings.simplefilter("ignore")
    who = {"run": directory.name, "job": job, "rank": rank}
    # Gloo raises RuntimeError once the other rank has gone.
    with contextlib.suppress(stoker.Error, RuntimeError):
        with record.call("join", **who):
            dist.init_process_group(
                "gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=contents.RANKS
            )
        with record.call("open", **who):
            checkpoints = Checkpointer(
                directory, keep=contents.KEEP, storage_every=storage_every, overwrite=True
            )
        first = _restore(record, checkpoints, who) + 1
        time.sleep(delay)
        newest = None
        for step in range(first, first + steps):
            pace()
            try:
                with record.call("meet", **who):
                    dist.barrier()
            except RuntimeError as error:
                with record.call("close", **who, step=None):
                    checkpoints.__exit__(type(error), error, None)
                raise
            newest, waits = None, random.random() < 0.2
            try:
                state = _state(job, step, rank)
                with record.call("save", **who, step=step):
                    handle = checkpoints.save(step, state)
                for name in contents.tensors(step, rank):
                    state[name].zero_()  # On return, the state may change.
                if waits:
                    with record.call("wait", **who, step=step):
                        handle.wait()
                newest = step
            except stoker.AlreadyExists:
                break  # Another job has the directory.
            except stoker.Error:
                continue
        with record.call("close", **who, step=newest):
            checkpoints.close()


def _state(job, step, rank):
    tensors = {
        name: torch.frombuffer(bytearray(data), dtype=torch.int32)
        for name, data in contents.tensors(step, rank).items()
    }
    return {**tensors, "step": step, "job": job}


def _restore(record, checkpoints, who):
    """The step, or -1 to start afresh."""
    state = _state(-1, -1, -1)
    with contextlib.suppress(stoker.Corrupt), record.call("restore", **who) as result:
        step = checkpoints.restore(state)
        data = [value.numpy().tobytes() for value in state.values() if torch.is_tensor(value)]
        result.update(
            step=step,
            job=state["job"],
            digest=contents.digest(*data, b"%d" % state["step"]),
            origin=checkpoints.restored_from,
        )
    return -1 if result.get("step") is None else result["step"]


def _recent_key(random, per_second, window):
    """From a window that all clients share, and that slides, so that there are always misses."""
    return int(time.monotonic() * per_second) + random.randrange(window)


def look_up(record, random, pace):
    client = cache.Client()
    for _ in range(random.randint(100, 400)):
        pace()
        key = _recent_key(random, 20, 120)
        with record.call("lookup", key=key) as result:
            found, lease = client.get_or_lease(f"campaign/{key}")
            result["outcome"] = found.outcome.name.lower()
            result["digest"] = contents.digest(found.value or b"")
        if found.value is None:
            with (
                contextlib.suppress(stoker.Error),
                lease or contextlib.nullcontext(),
                record.call("put", key=key) as result,
            ):
                kept = client.put(f"campaign/{key}", contents.value(key))
                result["digest"] = contents.digest(kept)


def build(record, random, pace, *, folder, kernels_a_second):
    source = folder / "add.cpp"
    for number in range(random.randint(10, 40)):
        pace()
        key, salt = _recent_key(random, kernels_a_second, 4), random.randrange(1000)
        text, option = contents.kernel(key)
        source.write_text(text)
        product = folder / f"{number}.so"
        command = ["stoker", "build", source, "--target", "cpu", option, "-o", product, "--json"]
        with (
            contextlib.suppress(stoker.CompileError),
            record.call("build", key=key, salts=[salt]) as result,
        ):
            built = subprocess.run(command, capture_output=True, text=True, check=False)
            if built.returncode != 0:
                raise stoker.CompileError(f"{built.returncode}: {built.stdout}{built.stderr}")
            result.update(origin=json.loads(built.stdout)["origin"], digest=_run(product, salt))
            os.unlink(product)


def _run(product, salt):
    library, buffer = ctypes.CDLL(str(product)), (ctypes.c_long * contents.ELEMENTS)()
    library.add(buffer, ctypes.c_long(salt))
    _ctypes.dlclose(library._handle)
    return contents.digest(bytes(buffer))


def launch(record, random, pace):
    # Only a kernel's fault leaves the device usable.
    with contextlib.suppress(stoker.Error):
        pace()
        with record.call("device"):
            cpu = device("cpu")
        for _ in range(random.randint(2, 6)):
            with contextlib.suppress(stoker.KernelFault):
                key = _recent_key(random, 0.5, 4)
                text, option = contents.kernel(key)
                with record.call("kernel", key=key):
                    add = cpu.kernel(text, "add", options=[option])
                for _ in range(20):
                    pace()
                    _launch_some(record, random, cpu, add, key)


def _launch_some(record, random, cpu, add, key):
    """The launches add up, so one that is lost or repeated shows."""
    salts = [random.randrange(1000) for _ in range(random.randint(1, 6))]
    with (
        contextlib.suppress(stoker.KernelFault),
        record.call("launch", key=key, salts=salts) as result,
    ):
        x = cpu.zeros(contents.ELEMENTS, "int64")
        for salt in salts:
            add(x, salt)
        result["digest"] = contents.digest(numpy.from_dlpack(x).tobytes())
