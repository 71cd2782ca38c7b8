"""Random nested states come back exactly. A failure names its seed."""

import collections
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from support.checkpoint.exactness import assert_same, plain_dtypes, random_bits

import stoker

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object
    label: object


class Maker:
    """`form` decides the structure and `content` the values, so two states can differ in one."""

    def __init__(self, form, content):
        self.form = random.Random(form)
        self.content = random.Random(content)
        self.bits = torch.Generator().manual_seed(content)
        self.tensors = []

    def state(self):
        return {f"key {at}": self.value(4) for at in range(self.form.randint(1, 5))}

    def tensor(self):
        choose = self.form
        if self.tensors and choose.random() < 0.3:
            tensor = choose.choice(self.tensors)
        else:
            shape = [choose.choice([0, 1, 2, 3, 5, 17]) for _ in range(choose.randint(0, 3))]
            tensor = random_bits(shape, choose.choice(plain_dtypes()), self.bits)
        if tensor.ndim and choose.random() < 0.4:
            tensor = tensor.permute(choose.sample(range(tensor.ndim), tensor.ndim))
        if tensor.ndim and choose.random() < 0.3:
            tensor = tensor[choose.randint(0, 1) :: choose.randint(1, 2)]
        self.tensors.append(tensor)
        return tensor

    def scalar(self):
        number = self.content.random()
        return self.content.choice(
            [None, True, int(number * 2**70), number, str(number), b"\0", np.float32(number), {1}]
        )

    def value(self, depth):
        kind = self.form.randrange(9 if depth else 3)
        if kind < 3:
            return self.scalar() if kind == 0 else self.tensor()
        if kind < 5:
            return (Pair, Box)[kind - 3](self.value(depth - 1), self.value(depth - 1))
        items = [self.value(depth - 1) for _ in range(self.form.randint(0, 4))]
        if kind < 7:
            return self.form.choice([list, tuple, collections.deque])(items)
        keys = self.form.sample(["a", "b", "a.b", "", "é", "0", 0, 1, None, (1, "x")], len(items))
        return self.form.choice([dict, collections.OrderedDict])(zip(keys, items, strict=True))


def sharing(value, groups):
    """Each tensor's storage, numbered in order of appearance."""
    if isinstance(value, torch.Tensor):
        key = value.untyped_storage().data_ptr()
        return groups.setdefault(key, len(groups)) if value.numel() else None
    value = vars(value) if isinstance(value, Box) else value
    value = list(value.values()) if isinstance(value, dict) else value
    is_sequence = isinstance(value, list | tuple | collections.deque)
    return [sharing(item, groups) for item in value] if is_sequence else None


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_states_round_trip(tmp_path, first):
    with stoker.Checkpointer(tmp_path, keep=1) as checkpoints:
        for seed in range(first, first + 50):
            saved = Maker(seed, 1).state()
            checkpoints.save(seed, copy.copy(saved)).wait()
            for template, trusted in (({}, True), (Maker(seed, 2).state(), False)):
                assert checkpoints.restore(template, weights_only=not trusted) == seed
                assert_same(template, saved, f"seed {seed}")
                assert sharing(template, {}) == sharing(saved, {}), f"seed {seed}"
