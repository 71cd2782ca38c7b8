"""Kernels that several tests use, and what the system can tell of the agent."""

import ctypes
import gc
import os
import sys
from pathlib import Path

SCALE = 'extern "C" void scale(float* x, float a, long n) { while (n--) x[n] *= a; }'
STORE = "void store(volatile int* x, int value) { *x = value; }"
# This kernel sets x[1] to show that it has started, and then runs until the test sets x[0].
GATED = "void gated(volatile int* x) { x[1] = 1; while (!x[0]) {} }"


def children(pid):
    listed = (task / "children" for task in Path(f"/proc/{pid}/task").iterdir())
    return [int(child) for file in listed for child in file.read_text().split()]


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def own_heap_kib():
    """Returns this process's allocated heap. Resident size would also count touched free space."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    counts = mallinfo().counts
    mapped, in_arenas, largest_python_block = counts[4], counts[7], 512
    return (mapped + in_arenas + sys.getallocatedblocks() * largest_python_block) >> 10


def footprint(pid):
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(status["Threads"]),
        "mappings": Path(f"/proc/{pid}/maps").read_text().count("memfd:stoker"),
        "heap_kib": int(status["RssAnon"].split()[0]),
    }
