"""Lets Stoker's own threads use CUDA without disturbing the trainer's."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable

import torch

THREAD_NAME = "stoker-staging"
_CAPTURE_MODE_RELAXED = 2


def adopt(device: torch.device) -> None:
    """Prepares a new thread of Stoker's to use `device`.

    A new thread is on the first GPU, where it would make a context. And by default a wait or an
    allocation on any thread spoils a CUDA graph that another is capturing.
    """
    if device.type == "cuda" and torch.version.cuda:
        with contextlib.suppress(OSError):
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    torch.accelerator.set_device_index(device)


def start(work: Callable[[], object]) -> threading.Thread | None:
    """Returns None if Python is exiting, or the process may have no more threads."""
    if sys.is_finalizing():
        return None
    thread = threading.Thread(target=work, name=THREAD_NAME, daemon=False)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
