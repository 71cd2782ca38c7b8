"""Controls the double of the CUDA runtime, from a process that runs on it."""

import contextlib
import ctypes
import functools
from collections import Counter


@functools.cache
def library():
    """The preloaded library. Its calls keep the GIL."""
    loaded = ctypes.PyDLL(None)
    loaded.double_counts.restype = ctypes.c_char_p
    loaded.double_pinned_bytes.restype = ctypes.c_size_t
    loaded.double_bytes_at.restype = ctypes.c_void_p
    loaded.double_bytes_at.argtypes = [ctypes.c_void_p]
    return loaded


def counts():
    """What has been asked of the runtime since `reset_counts`.

    The keys are the names of calls, "errors", "waits" of any kind, and "pinned uploads" or
    "pageable downloads" and the like. With "main " before it, a key counts only the main thread.
    "largest cudaMalloc" and "largest cudaHostRegister" are in bytes.
    """
    lines = (line.split(" ", 1) for line in library().double_counts().decode().splitlines())
    return Counter({name: int(number) for number, name in lines})


def reset_counts():
    library().double_reset_counts()


def pinned_bytes():
    return library().double_pinned_bytes()


@contextlib.contextmanager
def refusing(*calls, after=0):
    """Has cudaMalloc, cudaHostAlloc or cudaHostRegister fail, once `after` more have succeeded."""
    for call in calls:
        library().double_refuse(call.encode(), after)
    try:
        yield
    finally:
        for call in calls:
            library().double_refuse(call.encode(), -1)


@contextlib.contextmanager
def holding_other_threads():
    """Lets no wait end on any thread but the main one, so that the copies of others lag behind."""
    library().double_hold_other_threads(True)
    try:
        yield
    finally:
        release_other_threads()


def release_other_threads():
    library().double_hold_other_threads(False)


def held_threads():
    """How many threads `holding_other_threads` is holding now."""
    return library().double_held_threads()
