"""Plays another CUDA library in the client's process, by calling the driver through ctypes.

It needs no PyTorch, so it works on the driver's test double as well as on a real GPU.
"""

import ctypes
import os
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import pytest

KERNELS = Path(__file__).parent / "kernels.cu"
ONE = {"grid": 1, "block": 1}

needs_double = pytest.mark.skipif(
    "CUDA_DOUBLE_FOLDER" not in os.environ, reason="needs the driver double"
)


@cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def call(function, *arguments):
    assert getattr(driver(), function)(*arguments) == 0, function


def call_for_handle(function, *arguments):
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


@cache
def gpu_count():
    try:
        if driver().cuInit(0) != 0:
            return 0
    except OSError:
        return 0
    count = c_int()
    call("cuDeviceGetCount", byref(count))
    return count.value


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int * 2),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


def tensor_in_capsule(capsule):
    pointer = ctypes.PYFUNCTYPE(POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)
    return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents


class SideStream:
    """A stream that CUDA's default stream does not wait for. `with` makes its context current."""

    def __init__(self, ordinal=0):
        self.ordinal = ordinal
        self._context = call_for_handle("cuDevicePrimaryCtxRetain", ordinal)
        with self:
            self.handle = call_for_handle("cuStreamCreate", 1)

    def __enter__(self):
        call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_):
        call_for_handle("cuCtxPopCurrent_v2")

    def fill(self, address, size, byte):
        """Queues a fill behind other fills, so that a reader that does not wait is caught."""
        with self:
            for value in [byte ^ 0xFF] * 200 + [byte]:
                call("cuMemsetD8Async", c_void_p(address), value, c_size_t(size), self.handle)

    def read(self, address):
        """Returns one byte, without waiting for any other stream."""
        byte = c_uint8()
        with self:
            call("cuMemcpyDtoHAsync_v2", byref(byte), c_void_p(address), c_size_t(1), self.handle)
            call("cuStreamSynchronize", self.handle)
        return byte.value


class Producer:
    """Bytes on a GPU that are still being written, offered through DLPack."""

    def __init__(self, size, ordinal=0):
        self.stream = SideStream(ordinal)
        with self.stream:
            self.address = call_for_handle("cuMemAlloc_v2", c_size_t(size)).value
        self.view(size)

    def view(self, count, offset=0, stride=1):
        shape, strides = (c_int64 * 1)(count), (c_int64 * 1)(stride)
        device = self.__dlpack_device__()
        self._tensor = DLTensor(self.address, device, 1, 1, 8, 1, shape, strides, offset)
        return self

    def __dlpack_device__(self):
        return 2, self.stream.ordinal

    def __dlpack__(self, *, stream):
        with self.stream:
            written = call_for_handle("cuEventCreate", 2)
            call("cuEventRecord", written, self.stream.handle)
            call("cuStreamWaitEvent", c_void_p(stream), written, 0)
        return self.capsule()

    def capsule(self):
        wrap = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
        return wrap(("PyCapsule_New", ctypes.pythonapi))(byref(self._tensor), b"dltensor", None)


def values(tensor):
    return np.from_dlpack(tensor, device="cpu").tolist()
