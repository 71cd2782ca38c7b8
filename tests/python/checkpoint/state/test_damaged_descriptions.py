"""Whatever a state tree or stock DCP's metadata says, a restore ends or raises Stoker's error."""

import collections
import contextlib
import pickle
import types

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import assert_same
from support.faults.fuzzing import EXAMPLES, damaged_json, damaged_pickle, fuzz
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
import stoker.dcp
from stoker._checkpoint.restore.sources import snapshot

pytestmark = pytest.mark.filterwarnings("ignore")


class Keeper:
    def __init__(self, best):
        self.best = best

    def state_dict(self):
        return {"best": self.best}

    def load_state_dict(self, state):
        self.best = state["best"]


def every_kind_of_node(best=None):
    model = nn.Sequential(nn.Linear(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 1)))
    optim = torch.optim.Adam(model[0].parameters())
    model(torch.ones(2)).backward()
    optim.step()
    base, shared = torch.arange(6.0).view(2, 3), {"n": 1}
    base.scale = 2
    return {
        "model": model,
        "optim": optim,
        "keeper": Keeper(best),
        "loader": StatefulDataLoader(range(4), shuffle=True),
        "views": (base, base.t(), collections.deque([base[1]], 2)),
        "same": [shared, shared, {(1, 2): 3}],
        "bulk": [shared, *({"n": n} for n in range(100))],
        "buffer": np.zeros(32 << 10),
        "object": types.SimpleNamespace(weight=torch.ones(1)),
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
        "subclass": TwoTensor(torch.ones(1), torch.ones(1)),
    }


@pytest.mark.parametrize("examples", EXAMPLES)
def test_a_damaged_state_tree_gives_stokers_own_error(tmp_path, monkeypatch, examples):
    parse, trees = snapshot.parse, []

    def parse_instead(stored, *rest):
        trees[:] = trees or [stored]
        return parse(trees[0], *rest)

    def check(tree):
        trees[0] = tree
        for state in (every_kind_of_node(), {}):
            with contextlib.suppress(stoker.Error):
                checkpoints.restore(state, partial=len(tree) % 3 == 0)

    monkeypatch.setattr(snapshot, "parse", parse_instead)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, every_kind_of_node(nn.Linear(1, 1))).wait()
        with torch.serialization.safe_globals([TwoTensor, nn.Linear]):
            assert checkpoints.restore(every_kind_of_node()) == 0
            fuzz(examples, damaged_json(trees[0]), check)


def stock_state():
    model = nn.Linear(2, 2)
    return {"model": model, "optim": torch.optim.SGD(model.parameters()), "all": [torch.ones(3), 1]}


@pytest.mark.parametrize("examples", EXAMPLES)
def test_damaged_stock_metadata_gives_stokers_own_error(tmp_path, examples):
    dcp.save(stock_state(), checkpoint_id=tmp_path / "step-1")
    file = tmp_path / "step-1/.metadata"

    def check(data):
        file.write_bytes(data)
        for state in (stock_state(), {}):
            with contextlib.suppress(stoker.Error):
                checkpoints.restore(state)
        with contextlib.suppress(stoker.Error):
            stoker.dcp.StorageReader(file.parent).read_metadata()

    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(stock_state()) == 1
        fuzz(examples, damaged_pickle(file.read_bytes()), check)


def test_stock_shards_that_overlap_do_not_hide_a_gap(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "step-1")
    file = tmp_path / "step-1/.metadata"
    metadata = pickle.loads(file.read_bytes())
    tensor = metadata.state_dict_metadata["w"]
    tensor.size, tensor.chunks = torch.Size([4]), tensor.chunks * 2
    file.write_bytes(pickle.dumps(metadata))
    state = {"w": torch.zeros(4)}
    with (
        stoker.Checkpointer(tmp_path) as checkpoints,
        pytest.raises(stoker.Corrupt, match=r"shards of w .* do not cover it"),
    ):
        checkpoints.restore(state)
    assert_same(state, {"w": torch.zeros(4)})
