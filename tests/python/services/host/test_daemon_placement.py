"""A daemon that a pinned rank happens to start is not pinned with it."""

import os
import sys
from pathlib import Path

import pytest

# It binds itself to one CPU and one memory node, and then starts the stager.
PINNED_RANK = """
import ctypes, os, sys
from stoker._native import checkpoint

SET_MEMPOLICY, BIND, EVERY_NODE = 238, 2, ctypes.c_ulong(-1)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(ctypes.CDLL(None).syscall(SET_MEMPOLICY, BIND, ctypes.byref(EVERY_NODE), 2) == 0)
checkpoint.Writer(sys.argv[1]).restore(None, False, print, print)
print(len(os.sched_getaffinity(0)))
"""


def test_the_stager_takes_neither_the_cpus_nor_the_memory_policy_of_its_starter(stack, tmp_path):
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("this test needs two CPUs")
    was_bound, own_cpus = stack.run(sys.executable, "-c", PINNED_RANK, tmp_path).stdout.split()
    assert own_cpus == "1"
    stager = Path(f"/proc/{stack.pid('stager')}")
    assert os.sched_getaffinity(int(stager.name)) >= os.sched_getaffinity(0)
    if was_bound == "True":
        policies = {line.split()[1] for line in (stager / "numa_maps").read_text().splitlines()}
        assert policies == {"default"}
