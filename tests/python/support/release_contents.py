"""What each folder of formats/releases/ holds. Add to it, but never change what was stored."""

import contextlib
import random
from typing import NamedTuple

import numpy as np
import pytest

import stoker
from support.private_stack import REPOSITORY
from support.stores.seaweed import FaultyProxy, Seaweed

RELEASES = REPOSITORY / "tests/python/formats/releases"
DAEMONS = ("cache", "compile", "stager", "agent")


class Entry(NamedTuple):
    value: bytes
    fields: tuple = ()
    cost: float = 0
    pinned: bool = False


NOISE = random.Random(1).randbytes(700)

#: The cache's entries, by namespace and key. They cover a value small enough to be kept in its
#: entry, a blob of each codec, and a blob that two entries share.
ENTRIES = {
    ("default", "embedded/empty"): Entry(b""),
    ("default", "embedded/é"): Entry(b"small", cost=0.25),
    ("default", "lz4/1"): Entry(b"0123456789abcdef" * (1 << 16)),
    ("default", "plain/1"): Entry(NOISE),
    ("default", "zstd/1"): Entry(b"text " * 1000, pinned=True),
    ("team", "fx/a"): Entry(NOISE, fields=(("torch", "2.13"), ("isa", "avx2")), cost=3),
}

#: A throwaway identity, which guards nothing. It is the first test vector of RFC 7748.
SECRET_KEY = "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"
PUBLIC_KEY = "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"

GRANTS = [
    {"key": "01" * 32, "name": "nœud-7", "rights": ["read", "write"], "namespaces": ["a", "b"]},
    {"key": PUBLIC_KEY, "name": "throwaway", "rights": ["read", "write", "build", "run"]},
]

KERNEL = "template <class T> __global__ void twice(T* x) { x[threadIdx.x] *= 2; }\n"


def saved_state():
    import torch

    return {"weight": torch.arange(6.0).view(2, 3).t(), "nested": [{"step": 7}, "é"]}


def tune():
    x = np.ones(1, np.float32)
    source = "void twice(float* x) { *x *= FACTOR; }"
    with contextlib.closing(stoker.device("cpu")) as cpu:
        return stoker.tune(
            cpu, source, "twice", space={"FACTOR": [2]}, arguments=[x], expected={0: 2 * x}
        )


@contextlib.contextmanager
def object_store(stack, folder):
    """Runs SeaweedFS as the last tier of the stack's cache, and yields the proxy before it."""
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.closing(Seaweed(folder)) as seaweed,
        FaultyProxy(seaweed) as proxy,
    ):
        proxy.use_as_only_store(patch, folder)
        stack.configure(f'[cache]\nobject_store = "{proxy.url}"\n')
        try:
            yield proxy
        finally:
            stack.cli("down")
