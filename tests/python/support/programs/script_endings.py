"""Runs each way for a script to end, and prints its exit status and standard error as JSON.

Each runs in a fork of this process, so that PyTorch is imported only once. A failure is *heard* if
some call has raised it to the script.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import stoker
from stoker.dcp import StorageWriter

STATE = {"w": torch.ones(4)}
kept = []


def failing_checkpointer():
    """A checkpointer whose step 1 fails in the stager, where a file is in its way."""
    os.mkdir("run")
    Path("run/step-1").touch()
    return stoker.Checkpointer("run")


def no_close():
    kept.append(checkpoints := failing_checkpointer())
    checkpoints.save(1, STATE)


def exit_in_block(*status):
    with failing_checkpointer() as checkpoints:
        checkpoints.save(1, STATE)
        sys.exit(*status)


def exit_without_close(status):
    no_close()
    sys.exit(status)


def caught_exception_in_block():
    with contextlib.suppress(ZeroDivisionError), failing_checkpointer() as checkpoints:
        checkpoints.save(1, STATE)
        raise ZeroDivisionError


def dropped():
    return failing_checkpointer().save(1, STATE)


def heard_from_wait():
    kept.append(checkpoints := failing_checkpointer())
    with contextlib.suppress(stoker.Error):
        checkpoints.save(1, STATE).wait()


def heard_from_close():
    with contextlib.suppress(stoker.Error), failing_checkpointer() as checkpoints:
        checkpoints.save(1, STATE)


def heard_after_the_drop():
    handle = dropped()
    gc.collect()
    with contextlib.suppress(stoker.Error):
        handle.wait()


def all_is_well():
    kept.append(checkpoints := stoker.Checkpointer("run"))
    checkpoints.save(1, STATE)


def in_child(method, function, *arguments):
    child = multiprocessing.get_context(method).Process(target=function, args=arguments)
    child.start()
    child.join()
    sys.exit(child.exitcode)


def file():
    return stoker.save(STATE, "bad.pt", wait=False)


def file_heard():
    with contextlib.suppress(stoker.Error):
        stoker.save(STATE, "bad.pt")


def async_save(**options):
    return dcp.async_save(STATE, storage_writer=StorageWriter("bad"), **options)


def save_heard():
    with contextlib.suppress(dcp.CheckpointException):
        dcp.save(STATE, storage_writer=StorageWriter("bad"))


# Each row has the expected exit status, and then the function to call and its arguments.
ENDINGS = {
    "no close": (1, no_close),
    "exit() in the block": (1, exit_in_block),
    "exit(0) in the block": (1, exit_in_block, 0),
    "exit(3) in the block": (3, exit_in_block, 3),
    "exit(0) without close": (1, exit_without_close, 0),
    "exit(3) without close": (3, exit_without_close, 3),
    "a caught exception in the block": (1, caught_exception_in_block),
    "dropped": (1, dropped),
    "heard from wait": (0, heard_from_wait),
    "heard from close": (0, heard_from_close),
    "heard after the drop": (0, heard_after_the_drop),
    "all is well": (0, all_is_well),
    "in a forked child": (1, in_child, "fork", no_close),
    "exit(3) in a forked child": (3, in_child, "fork", exit_without_close, 3),
    "all is well in a forked child": (0, in_child, "fork", all_is_well),
    "a file": (1, file),
    "a file in a forked child": (1, in_child, "fork", file),
    "a file, heard": (0, file_heard),
    "async_save": (1, async_save),
    "async_save with a stager": (
        1,
        lambda: async_save(async_stager=dcp.staging.BlockingAsyncStager()),
    ),
    "async_save, heard": (0, lambda: async_save().exception()),
    "dcp.save, heard": (0, save_heard),
}


def main():
    results = {}
    for number, (name, (_, function, *arguments)) in enumerate(ENDINGS.items()):
        (folder := Path(sys.argv[1], str(number))).mkdir()
        if (child := os.fork()) == 0:
            os.chdir(folder)
            os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
            # Without this, most of the time would go on collecting torch's objects at exit.
            gc.freeze()
            function(*arguments)
            return
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        results[name] = status, (folder / "errors").read_text()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
