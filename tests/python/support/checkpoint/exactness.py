"""Compares restored values with saved ones bit for bit, and makes or damages such values."""

import collections
import dataclasses
import math

import numpy as np
import torch

import stoker


def round_trip(directory, saved, template, **options):
    """Saves `saved`, restores it into `template` with a new Checkpointer, and returns that."""
    with stoker.Checkpointer(directory, overwrite=True) as checkpoints:
        checkpoints.save(0, saved)
    with stoker.Checkpointer(directory) as checkpoints:
        assert checkpoints.restore(template, **options) == 0
    return template


def bits(tensor):
    """Views a tensor as integers, so that NaNs and signed zeros are compared exactly."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(same_size[tensor.itemsize]).cpu()


def assert_same(actual, expected, path="state"):
    assert type(actual) is type(expected), path
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual, expected, path)
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"{path} keys")
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(actual) == len(expected), path
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}.{at}")
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            name = field.name
            assert_same(getattr(actual, name), getattr(expected, name), f"{path}.{name}")
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.tobytes() == expected.tobytes(), path
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(actual), path
    else:
        assert actual == expected, path


def _assert_same_tensor(actual, expected, path):
    assert (actual.dtype, actual.layout) == (expected.dtype, expected.layout), path
    assert actual.device == expected.device, path
    if expected.is_nested:
        assert_same(actual.unbind(), expected.unbind(), path)
        return
    assert actual.shape == expected.shape, path
    if expected.is_quantized:
        assert actual.qscheme() == expected.qscheme(), path
        assert torch.equal(actual.int_repr(), expected.int_repr()), path
        assert torch.equal(actual.dequantize(), expected.dequantize()), path
    elif expected.layout is not torch.strided:
        assert torch.equal(actual.to_dense(), expected.to_dense()), path
    elif hasattr(expected, "full_tensor"):
        assert actual.placements == expected.placements, path
        assert torch.equal(bits(actual.to_local()), bits(expected.to_local())), path
    elif not expected.is_meta:
        assert torch.equal(bits(actual), bits(expected)), path


def random_bits(shape, dtype, generator=None):
    """Returns a tensor of random bit patterns, which may include NaNs with payloads."""
    count = math.prod(shape) * dtype.itemsize
    high = 2 if dtype is torch.bool else 256
    raw = torch.randint(high, (count + 16,), dtype=torch.uint8, generator=generator)
    return raw[:count].view(dtype).view(shape) if count else torch.empty(shape, dtype=dtype)


def plain_dtypes():
    every = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return sorted((d for d in every if not str(d).startswith("torch.q")), key=str)


def flip_byte_of(step_directory, tensor):
    """Damages `tensor` where it is stored, and returns the file."""
    needle = tensor.numpy().tobytes()
    for file in sorted(step_directory.glob("*.distcp")):
        data = bytearray(file.read_bytes())
        if (at := data.find(needle)) >= 0:
            data[at + len(needle) // 2] ^= 1
            file.write_bytes(data)
            return file
    raise AssertionError("the tensor is in no file")
