import os
import re
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import KILLED, die, run_job
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import stoker
from stoker.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_of(value):
    return {
        "model": {"w": torch.arange(12.0).reshape(4, 3).t() * value, "none": torch.empty(0, 2)},
        "half": torch.tensor(value, dtype=torch.bfloat16),
        "groups": [{"lr": value / 10, "betas": (value, 1)}],
    }


def loaded(path, reader=StorageReader, template=None):
    template = state_of(0) if template is None else template
    dcp.load(template, storage_reader=reader(path))
    return template


def test_stock_dcp_reads_what_was_saved_and_the_reverse(tmp_path):
    metadata = dcp.save(state_of(3), storage_writer=StorageWriter(tmp_path / "nous é"))
    assert "model.w" in metadata.state_dict_metadata
    assert_same(loaded(tmp_path / "nous é", dcp.FileSystemReader), state_of(3))
    assert_same(loaded(tmp_path / "nous é"), state_of(3))
    dcp_to_torch_save(tmp_path / "nous é", tmp_path / "all.pt")
    assert torch.load(tmp_path / "all.pt")["groups"] == state_of(3)["groups"]
    dcp.save(state_of(4), checkpoint_id=tmp_path / "stock")
    assert_same(loaded(tmp_path / "stock"), state_of(4))


def test_the_reader_takes_a_checkpointers_step_and_casts(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state_of(2))
    assert_same(loaded(tmp_path / "step-1"), state_of(2))
    wide = loaded(tmp_path / "step-1", template={"half": torch.tensor(0, dtype=torch.float64)})
    assert_same(wide["half"], torch.tensor(2, dtype=torch.float64))


def test_async_save_holds_the_values_at_the_call_and_ends_when_durable(tmp_path, storage):
    writer, state = StorageWriter(), state_of(1)
    for name in ("first", "second"):
        expected = state["model"]["w"].clone()
        storage.hold(name)
        future = dcp.async_save(state, storage_writer=writer, checkpoint_id=tmp_path / name)
        state["model"]["w"] += 1
        storage.await_fault()
        assert not future.done()
        storage.release()
        future.result()
        assert_same(loaded(tmp_path / name, dcp.FileSystemReader)["model"]["w"], expected)


def test_staging_waits_for_each_gpu_in_the_state_and_no_other(tmp_path, monkeypatch):
    with FakeTensorMode():
        first, second = (torch.empty(1, device=f"cuda:{i}") for i in (1, 3))
    state = {"a": first, "b": {"c": [second, first], "d": torch.ones(1)}, "step": 1}
    awaited = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: awaited.append(str(device)))
    StorageWriter(tmp_path).stage(state)
    assert sorted(awaited) == ["cuda:1", "cuda:3"]


def test_async_save_with_pytorchs_stager(tmp_path):
    stager = dcp.staging.BlockingAsyncStager()
    writer = StorageWriter(tmp_path)
    dcp.async_save(state_of(5), storage_writer=writer, async_stager=stager).result()
    assert_same(loaded(tmp_path), state_of(5))


class BrokenPlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        raise KeyError("no plan")


def test_a_failure_before_the_copy_reaches_the_future(tmp_path):
    writer = StorageWriter(tmp_path)
    future = dcp.async_save(state_of(1), storage_writer=writer, planner=BrokenPlanner())
    assert "no plan" in str(future.exception())
    future = dcp.async_save({"s": torch.eye(2).to_sparse()}, storage_writer=writer)
    assert "s (Tensor, sparse_coo)" in str(future.exception())
    dcp.async_save(state_of(2), storage_writer=writer).result()
    assert_same(loaded(tmp_path), state_of(2))


def test_a_failed_save_leaves_the_old_checkpoint_and_offers_no_half(tmp_path, storage):
    dcp.save(state_of(1), storage_writer=StorageWriter(tmp_path / "old"))
    storage.fail(".metadata")
    for name in ("old", "new"):
        with pytest.raises(CheckpointException, match="No space"):
            dcp.save(state_of(2), storage_writer=StorageWriter(tmp_path / name))
    assert_same(loaded(tmp_path / "old"), state_of(1))
    assert StorageReader(tmp_path / "old").exists()
    assert not StorageReader(tmp_path / "new").exists()
    with pytest.raises(CheckpointException, match="never completed"):
        loaded(tmp_path / "new")
    with pytest.raises(CheckpointException, match="overwrite is False"):
        dcp.save(state_of(2), storage_writer=StorageWriter(tmp_path / "old", overwrite=False))


@pytest.mark.parametrize("writer", [StorageWriter, dcp.FileSystemWriter])
def test_a_flipped_bit_is_named_with_its_file_and_key(tmp_path, writer):
    dcp.save({"weights": torch.zeros(10_000)}, storage_writer=writer(tmp_path / "a"))
    (data,) = shutil.copytree(tmp_path / "a", tmp_path / "moved").glob("*.distcp")
    with open(data, "r+b") as file:
        file.seek(20_000)
        file.write(b"\1")
    with pytest.raises(CheckpointException) as caught:
        loaded(tmp_path / "moved", template={"weights": torch.ones(10_000)})
    error = caught.value.failures[0][0]
    assert isinstance(error, stoker.Corrupt) and re.search("checksum|CRC", str(error))
    assert "weights" in str(error) and data.name in str(error)


class LendingPlanner(dcp.DefaultLoadPlanner):
    buffer = torch.empty(4)

    def resolve_tensor(self, read_item):
        return self.buffer

    def commit_tensor(self, read_item, tensor):
        super().resolve_tensor(read_item).copy_(-tensor)


def test_a_planner_may_transform_through_one_buffer(tmp_path):
    dcp.save(
        {"a": torch.ones(4), "b": torch.full((4,), 2.0)}, storage_writer=StorageWriter(tmp_path)
    )
    state = {"a": torch.zeros(4), "b": torch.zeros(4)}
    dcp.load(state, storage_reader=StorageReader(tmp_path), planner=LendingPlanner())
    assert (state["a"].tolist(), state["b"].tolist()) == ([-1] * 4, [-2] * 4)


def train(rank, folder, kill_at, storage=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    group = dist.new_group(backend="gloo")
    steps = [step for step in range(4) if StorageReader(folder / str(step)).exists()]
    if steps:
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, storage_reader=StorageReader(folder / str(steps[-1])))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    for step in range(len(steps), 4):
        torch.manual_seed(step * 10 + rank)
        model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == kill_at and rank == 0:
            storage.hold(f"killed/{step}/")
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        writer = StorageWriter(folder / str(step))
        future = dcp.async_save(state, storage_writer=writer, process_group=group)
        if step == kill_at:
            die()
    if len(steps) < 4:
        future.result()
    return len(steps), {name: p.full_tensor() for name, p in model.state_dict().items()}


def test_a_killed_fsdp_job_resumes_from_its_last_async_save_and_reshards(tmp_path, stack, storage):
    assert run_job(2, train, tmp_path / "killed", 1, storage) == [KILLED] * 2
    assert not (tmp_path / "killed/1/.metadata").exists()
    storage.release()
    first, resumed = run_job(2, train, tmp_path / "killed", None)[0]
    assert first == 2
    assert_same(resumed, run_job(2, train, tmp_path / "whole", None)[0][1])
    assert_same(resumed, run_job(3, train, tmp_path / "whole", None)[2][1])
    stack.cli("checkpoint", "verify", tmp_path / "whole/3")


class FailsOnRankOne(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item):
        if dist.get_rank() == 1:
            raise KeyError("no data")
        return super().resolve_data(write_item)


def save_in_many_ways(rank, folder):
    mesh = init_device_mesh("cpu", (2,))

    def save_and_load(value, extra=False, **options):
        state = {"w": distribute_tensor(torch.arange(6.0) + value, mesh, [Shard(0)]), "n": value}
        state |= {"extra": torch.ones(2)} if extra and rank == 1 else {}
        dcp.save(state, storage_writer=StorageWriter(folder / "same", timeout=30), **options)
        back = loaded(folder / "same", template={"w": torch.zeros(6), "n": None})
        assert (back["w"].tolist(), back["n"]) == ([at + value for at in range(6)], value)

    cached = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for value in range(3):
        save_and_load(value, planner=cached)
    with pytest.raises(CheckpointException, match="rank 1 gave it up: 'no data'"):
        save_and_load(3, planner=FailsOnRankOne())
    save_and_load(4, planner=cached)
    save_and_load(5, extra=True, planner=cached)
    save_and_load(6)
    with pytest.raises(stoker.Unsupported, match="use_collectives"):
        save_and_load(7, use_collectives=False)
    dcp.save({"rank": rank}, storage_writer=StorageWriter(folder / str(rank)), no_dist=True)
    return os.listdir(folder / "same")


def test_cached_plans_and_one_ranks_failure_on_two_stagers(tmp_path, stack, shared_stack):
    names = run_job(2, save_in_many_ways, tmp_path, homes=[stack.home, shared_stack.home])[0]
    assert len([name for name in names if name.endswith(".distcp")]) == 2
    assert loaded(tmp_path / "1", template={"rank": None}) == {"rank": 1}


def save_from_a_child(_rank, folder):
    os.environ |= {"MASTER_ADDR": "127.0.0.1"}
    state = state_of(1)
    kind = AsyncCheckpointerType.PROCESS
    future = dcp.async_save(
        state, storage_writer=StorageWriter(folder), async_checkpointer_type=kind
    )
    state["model"]["w"] += 1
    future.result()
    dcp._async_process_executor._CHECKPOINT_PROCESS.__del__()


@pytest.mark.full
def test_the_process_based_executor(tmp_path):
    run_job(1, save_from_a_child, tmp_path)
    assert_same(loaded(tmp_path), state_of(1))
