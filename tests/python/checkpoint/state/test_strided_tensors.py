"""Tensors that are not row-major are rearranged a tile at a time, in both directions."""

import itertools

import pytest
import torch
from support.checkpoint.exactness import assert_same, random_bits, round_trip

import stoker

# The sizes leave remainders beside whole tiles, and the large tensors span several reads.
LAYOUTS = [
    ((1237, 1861), (1, 0)),
    ((41, 530, 9, 11), (0, 2, 3, 1)),
    ((70, 130, 3, 3), (0, 2, 3, 1)),
    *(((3, 37, 5, 18), order) for order in itertools.permutations(range(4))),
]


def laid_out(shape, order, dtype):
    """A random tensor whose axes lie in memory in that order."""
    memory = random_bits([shape[axis] for axis in order], dtype)
    return memory.permute([order.index(axis) for axis in range(len(shape))])


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128], ids=str
)
def test_any_order_of_axes_is_saved_and_filled(tmp_path, dtype):
    saved, held = ({str(each): laid_out(*each, dtype) for each in LAYOUTS} for _ in range(2))
    whole = laid_out((40, 50), (1, 0), dtype)
    saved["gaps"], held["gaps"] = laid_out((40, 50), (1, 0), dtype)[::2, 1::2], whole[1:21, :25]
    expected = whole.clone()
    expected[1:21, :25] = saved["gaps"]

    dense = {key: torch.empty(value.shape, dtype=dtype) for key, value in saved.items()}
    assert_same(round_trip(tmp_path, saved, dense), saved)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(dict(held))
    assert_same(held, saved)
    assert_same(whole, expected)
