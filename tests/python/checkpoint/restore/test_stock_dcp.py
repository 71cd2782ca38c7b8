"""Checkpoints pass between Stoker and stock PyTorch Distributed Checkpoint."""

import copy
import os
import pickle
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import assert_same, flip_byte_of, plain_dtypes, random_bits
from support.checkpoint.training import new_run, train
from support.faults.unsafe_pickle import MakesDirectory
from torch.distributed.checkpoint.state_dict import get_state_dict

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STOCK_READER = """
import sys
sys.modules["stoker"] = None
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

step, folder = sys.argv[1:]
state = torch.load(f"{folder}/template.pt")
dcp.load(state, checkpoint_id=step)
torch.save(state, f"{folder}/loaded.pt")
dcp_to_torch_save(step, f"{folder}/converted.pt")
"""


def as_stock_sees(run, extras):
    weights, moments = get_state_dict(run["model"], run["optim"])
    plain = {key: run[key].state_dict() for key in ("schedule", "scaler")}
    return {"model": dict(weights), "optim": moments, "losses": run["losses"], **plain, **extras}


def extras(seed):
    generator = torch.Generator().manual_seed(seed)
    dtypes = [d for d in plain_dtypes() if d.is_floating_point or d.is_complex or d is torch.bool]
    dtypes = [d for d in dtypes if d is not torch.float4_e2m1fn_x2 and "bcomplex" not in str(d)]
    return {
        "dtypes": {str(d): random_bits((2, 3), d, generator) for d in dtypes},
        "list": [torch.randn(3, 2, generator=generator).t(), {"n": seed}, f"text {seed}"],
        "empty": torch.empty(0, 2),
    }


def test_stock_dcp_loads_a_checkpoint_without_stoker(tmp_path, shared_stack):
    run = new_run(1)
    train(run, 2)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(2, run | extras(1))
    torch.save(as_stock_sees(new_run(2), extras(2)), tmp_path / "template.pt")
    uninstalled = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}  # Or torch finds the entry point.
    shared_stack.run(
        sys.executable, "-c", STOCK_READER, tmp_path / "step-2", tmp_path, env=uninstalled
    )

    expected = as_stock_sees(run, extras(1))
    loaded = torch.load(tmp_path / "loaded.pt")
    # DCP turns the keys of whatever it flattens into strings.
    for state in (loaded, expected):
        del state["schedule"]["milestones"]
    assert_same(loaded, expected)
    converted = torch.load(tmp_path / "converted.pt", weights_only=False)
    assert_same(converted["model"]["head.weight"], expected["model"]["head.weight"])
    assert converted["optim"]["param_groups"][0]["params"][0] == "embedding.weight"


@pytest.mark.parametrize("by_name", [True, False], ids=["get_state_dict", "state_dict"])
def test_a_run_continues_from_a_stock_checkpoint(tmp_path, by_name):
    run = new_run(1)
    train(run, 3)
    stock = run | extras(1)
    if by_name:
        stock["model"], stock["optim"] = get_state_dict(run["model"], run["optim"])
    dcp.save(stock, checkpoint_id=tmp_path / "step-3")
    expected = copy.copy(train(run, 4))

    with stoker.Checkpointer(tmp_path) as checkpoints:
        state = new_run(2) | extras(2)
        assert checkpoints.restore(state) == 3
        assert checkpoints.restored_from == "storage"
        assert_same({key: state[key] for key in extras(1)}, extras(1))
        assert train(state, 4) == expected
        checkpoints.save(7, state).wait()
        assert checkpoints.restore(state) == 7


@pytest.mark.parametrize(("name", "step"), [("checkpoint_12", 12), ("final", 0)])
def test_stock_directories_may_have_other_names(tmp_path, name, step):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / name)
    with stoker.Checkpointer(tmp_path if step else tmp_path / name) as checkpoints:
        state = {}
        assert checkpoints.restore(state) == step
    assert_same(state, {"w": torch.ones(2)})


def test_a_flipped_bit_that_stock_dcp_would_load_is_found(tmp_path):
    for step in (1, 2):
        dcp.save({"w": torch.arange(999.0) * step}, checkpoint_id=tmp_path / f"step-{step}")
    file = flip_byte_of(tmp_path / "step-2", torch.arange(999.0) * 2)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.warns(RuntimeWarning, match=f"{file.name} is damaged at w"):
            state = {"w": torch.zeros(999)}
            assert checkpoints.restore(state) == 1
        assert torch.equal(state["w"], torch.arange(999.0))
        os.truncate(file, 100)
        with pytest.raises(stoker.Corrupt, match=file.name):
            checkpoints.restore(state, step=2)


def test_code_in_a_stock_checkpoint_does_not_run(tmp_path):
    marker = tmp_path / "ran"
    dcp.save({"hook": MakesDirectory(marker)}, checkpoint_id=tmp_path / "step-1")
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(stoker.InvalidArgument, match="weights_only=False"):
            checkpoints.restore({"hook": None})
        (tmp_path / "step-1" / ".metadata").write_bytes(pickle.dumps(MakesDirectory(marker)))
        with pytest.raises(stoker.Corrupt, match=r"\.metadata is damaged"):
            checkpoints.restore({"hook": None})
    assert not marker.exists()
