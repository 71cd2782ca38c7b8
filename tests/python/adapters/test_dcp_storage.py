import os
import re
import shutil
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import KILLED, die, run_job
from support.checkpoint.no_collectives import forbid_collectives
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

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
    monkeypatch.setattr(
        torch.accelerator, "synchronize", lambda device: awaited.append(str(device))
    )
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


def mixed_state(rank, mesh, value):
    """Has shards, values that every rank has, and a tensor of each rank's own."""
    whole = torch.arange(6.0) + value
    shard = DTensor.from_local(whole.chunk(2)[rank].clone(), mesh, [Shard(0)])
    return state_of(value) | {"w": shard, f"only{rank}": torch.tensor(rank + value)}


def assert_holds_mixed_state(path, value):
    def whole(value):
        own = {f"only{rank}": torch.tensor(rank + value) for rank in range(2)}
        return state_of(value) | {"w": torch.arange(6.0) + value, **own}

    assert_same(loaded(path, dcp.FileSystemReader, whole(0)), whole(value))


def save_while_planning_stalls(rank, folder, is_killed):
    mesh, group = init_device_mesh("cpu", (2,)), dist.new_group(backend="gloo")
    may_plan = threading.Semaphore(0)
    plan = dcp.DefaultSavePlanner.create_global_plan
    dcp.DefaultSavePlanner.create_global_plan = lambda *given: may_plan.acquire() and plan(*given)
    writer = StorageWriter(overwrite=False)
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for value in (1, 2):
        state = mixed_state(rank, mesh, value)
        future = dcp.async_save(
            state,
            checkpoint_id=folder / str(value),
            storage_writer=writer,
            planner=planner,
            process_group=group,
        )
        state["w"].to_local().zero_()
        state.pop("model")["w"].zero_()
        assert not future.done()
        dist.barrier()
        if is_killed:
            die()
        may_plan.release()
        assert "model.w" in future.result().state_dict_metadata
    refused = dcp.async_save(state, storage_writer=writer, process_group=group)
    return str(refused.exception())


def test_async_save_returns_after_the_copy_while_dcp_is_still_planning(tmp_path):
    for refusal in run_job(2, save_while_planning_stalls, tmp_path, False):
        assert "overwrite is False" in refusal
    for value in (1, 2):
        assert_holds_mixed_state(tmp_path / str(value), value)
    attempts = {file.name.partition("-")[0] for file in tmp_path.glob("*/*.distcp")}
    assert len(attempts) == 1, "the second save did not keep the first one's slots"


def test_a_save_survives_a_job_that_is_killed_while_dcp_is_planning(tmp_path):
    assert run_job(2, save_while_planning_stalls, tmp_path, True) == [KILLED] * 2
    assert StorageReader(tmp_path / "1").exists()
    assert_holds_mixed_state(tmp_path / "1", 1)


def save_in_turn_with_and_without_planning(rank, folder):
    mesh = init_device_mesh("cpu", (2,))

    def failure(value, planner=None, **extra):
        state, writer = mixed_state(rank, mesh, value) | extra, StorageWriter(folder / str(value))
        return dcp.async_save(state, storage_writer=writer, planner=planner).exception()

    assert failure(1) is None
    assert "no plan" in str(failure(2, BrokenPlanner() if rank == 1 else None))
    assert "sparse_coo" in str(failure(3, sparse=torch.eye(2).to_sparse()))
    assert failure(4, type("Own", (dcp.DefaultSavePlanner,), {})()) is None
    lowest = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    assert failure(5, lowest, a=torch.full([99], rank), b=torch.full([99], rank)) is None


def test_other_planners_and_one_ranks_failure_still_reach_the_future(tmp_path):
    run_job(2, save_in_turn_with_and_without_planning, tmp_path)
    assert [StorageReader(tmp_path / name).exists() for name in "23"] == [False, False]
    for value in (1, 4, 5):
        assert_holds_mixed_state(tmp_path / str(value), value)
    differing = loaded(tmp_path / "5", template={key: torch.ones(99) for key in "ab"})
    assert not any(tensor.any() for tensor in differing.values())


def save_without_collectives(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    states = {value: mixed_state(rank, mesh, value) for value in (1, 2)}
    forbid_collectives()
    for value, state in states.items():
        future = stoker.dcp.async_save(state, folder / str(value))
        state["w"].to_local().zero_()
    future.result()
    with pytest.raises(stoker.AlreadyExists, match="on rank 1"):
        stoker.dcp.async_save(state, folder / "1", overwrite=rank == 0)
    own = {f"own{rank}": torch.eye(2).to_sparse() if rank == 1 else 0}
    assert "sparse_coo" in str(stoker.dcp.async_save(own, folder / "3").exception())


def test_stokers_async_save_needs_no_process_group_that_works(tmp_path, stack, shared_stack):
    run_job(2, save_without_collectives, tmp_path, homes=[stack.home, shared_stack.home])
    for value in (1, 2):
        assert_holds_mixed_state(tmp_path / str(value), value)
    assert not StorageReader(tmp_path / "3").exists()


def test_stokers_async_save_on_one_rank_ends_when_durable(tmp_path, storage):
    model = torch.nn.Linear(2, 2)
    storage.hold(".metadata")
    future = stoker.dcp.async_save({"model": model}, tmp_path)
    storage.await_fault()
    assert not future.done()
    storage.release()
    future.result()
    back = loaded(tmp_path, dcp.FileSystemReader, {"model": torch.nn.Linear(2, 2)})
    assert_same(back["model"].state_dict(), model.state_dict())


def test_the_writer_takes_stocks_arguments_in_stocks_order(tmp_path):
    writer = StorageWriter(tmp_path, False, False, 2, 0, True, False)
    assert (writer.path, writer.save_id) == (tmp_path, None)
    dcp.save({"w": torch.ones(2)}, storage_writer=writer)
    assert StorageReader(tmp_path).read_metadata().storage_meta.save_id == writer.save_id
    assert writer.save_id is not None
    with pytest.raises(dcp.CheckpointException, match="overwrite is False"):
        dcp.save({"w": torch.ones(2)}, storage_writer=writer)


class Unchanged(StreamTransformExtension):
    registry_name = staticmethod(lambda: "stream.unchanged")
    from_descriptor = staticmethod(lambda _: Unchanged())

    def get_descriptor(self):
        return "stream.unchanged/1"

    def transform_to(self, output):
        return output

    def transform_from(self, input):
        return input


def test_a_writer_with_an_extension_saves_as_stock_does(tmp_path):
    dcp.save({"w": torch.ones(2)}, storage_writer=StorageWriter(tmp_path))
    writer = StorageWriter(path=tmp_path, _extensions=[Unchanged()], timeout=5)
    dcp.save({"w": torch.arange(2.0)}, storage_writer=writer)
    (registry := ExtensionRegistry()).register(Unchanged)
    state = {"w": torch.zeros(2)}
    dcp.load(state, storage_reader=StorageReader(tmp_path, registry))
    assert state["w"].tolist() == [0, 1]
