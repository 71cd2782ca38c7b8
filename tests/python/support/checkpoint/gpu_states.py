"""States on a GPU, for the tests that run on one or on the double of its runtime."""

import torch
from torch import nn

import stoker


def restored(directory, template, **options):
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.restore(template, **options)
    return template


def awkward_weights():
    """New random parameters of up to 400 KB, in each layout that takes a path of its own."""

    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device="cuda")

    return nn.ParameterDict(
        {
            "plain": random(100_003),
            "scalar": random(),
            "unaligned": random(60_002, dtype=torch.bfloat16)[1:],
            "transposed": random(300, 301).t(),
            "long_rows": random(30_001, 2).t(),
            "gaps": random(200, 300)[:, 1::3],
            "channels_last": random(40, 50, 3, 3).to(memory_format=torch.channels_last),
            "conjugated": random(10_001, dtype=torch.complex64).conj(),
            "negated": random(10_001, dtype=torch.complex64).conj().imag,
        }
        | {f"small{index}": random(20_000 + index) for index in range(8)}
    )
