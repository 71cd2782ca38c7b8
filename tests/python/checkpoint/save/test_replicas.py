"""Real gloo jobs whose replicas may not be equal, and whose optimizers or modules are sharded."""

import threading

import pytest
import torch
import torch.distributed as dist
from support.checkpoint.exactness import assert_same, round_trip
from support.checkpoint.jobs import run_job
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import stoker
from stoker._checkpoint.save import replicas
from stoker._checkpoint.save.save_order import SaveOrder


def replicated(seed, rows=8):
    torch.manual_seed(seed)
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(rows, 256), nn.Linear(256, 256)))
    return {"model": model, "optim": torch.optim.Adam(model.parameters())}


def take_step(state, token):
    state["optim"].zero_grad()
    state["model"](torch.tensor([token])).square().sum().backward()
    state["optim"].step()


def contents(state):
    return {key: value.state_dict() for key, value in state.items()}


def stored_bytes(step):
    return sum(file.stat().st_size for file in step.glob("*.distcp"))


def save_in_turn(rank, checkpoints, step, state, order):
    """Each rank's save returns before the next one's begins."""
    replicas.WAIT_SECONDS = 0.01
    for turn in order:
        if turn == rank:
            checkpoints.save(step, state)
        dist.barrier()


def come_apart(rank, directory):
    replicas.STORE_SECONDS = replicas.WAIT_SECONDS = 100
    state = replicated(1)
    with stoker.Checkpointer(directory) as checkpoints:
        for step, order in enumerate([None, (2, 0, 1), None, (0, 1, 2), (2, 1, 0)]):
            if step < 2:
                take_step(state, rank)
            else:
                with state["model"].no_sync():
                    take_step(state, rank // 2)
            if order is None:
                checkpoints.save(step, state)
            else:
                save_in_turn(rank, checkpoints, step, state, order)
            fresh = replicated(2)
            assert checkpoints.restore(fresh) == step
            assert_same(contents(fresh), contents(state))
    return state["model"].module[1].weight.tolist()


def test_replicas_are_written_once_while_equal_and_resume_exactly_once_apart(tmp_path):
    weights = run_job(3, come_apart, tmp_path)
    assert weights[0] == weights[1] != weights[2]
    sizes = [stored_bytes(tmp_path / f"step-{step}") for step in range(5)]
    copies = [round(size / sizes[0]) for size in sizes]
    assert copies[:2] + copies[3:] == [1, 1, 2, 3]

    with stoker.Checkpointer(tmp_path) as checkpoints:
        model = nn.Sequential(nn.Embedding(8, 256), nn.Linear(256, 256))
        with pytest.raises(stoker.InvalidArgument, match=r"1\.weight: differs among the 3 ranks"):
            checkpoints.restore({"model": model}, partial=True)
        checkpoints.restore({"model": model}, partial=True, per_rank="first")
    assert model[1].weight.tolist() == weights[0]


def differ_in_one_row(rank, directory):
    state = replicated(1, rows=20_000)
    store = dist.distributed_c10d._get_default_store()
    with stoker.Checkpointer(directory) as checkpoints:
        for step, row in enumerate([0, 12_345, 19_999]):
            weight = state["model"].module[0].weight.detach()
            before = weight[row].clone()
            weight[row] += rank
            checkpoints.save(step, state).wait()
            checkpoints.restore(fresh := replicated(2, rows=20_000))
            assert torch.equal(fresh["model"].module[0].weight, weight)
            weight[row] = before
    dist.barrier()
    return [key for key in store.list_keys() if "replicas" in key]


def test_one_row_that_differs_is_noticed_and_the_store_is_left_clean(tmp_path):
    assert run_job(2, differ_in_one_row, tmp_path) == [[], []]


def differ_in_one_element(rank, directory):
    def wide():
        model = nn.Linear(4096, 64)
        model.strided = nn.Parameter(torch.ones(64, 8192)[:, ::2])
        return {"model": DistributedDataParallel(model)}

    with stoker.Checkpointer(directory) as checkpoints:
        for step, name in enumerate(["weight", "strided"]):
            state, fresh = wide(), wide()
            getattr(state["model"].module, name).data[7, 1777] += rank
            checkpoints.save(step, state)
            assert checkpoints.restore(fresh) == step
            assert_same(contents(fresh), contents(state))


def test_one_element_that_differs_returns_to_its_rank(tmp_path):
    run_job(2, differ_in_one_element, tmp_path)


def unequal_dtensors(rank, directory):
    mesh = init_device_mesh("cpu", (2, 2))

    def build(base):
        local = torch.arange(6.0).view(2, 3) + base + 10 * rank
        return {
            "hybrid": DTensor.from_local(local, mesh, [Replicate(), Shard(0)]),
            "copied": DTensor.from_local(local + 1, mesh, [Replicate(), Replicate()]),
        }

    assert_same(round_trip(directory, build(100), build(200)), build(100))


def test_dtensors_that_only_claim_to_be_replicated_return_to_their_ranks(tmp_path):
    run_job(4, unequal_dtensors, tmp_path)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(stoker.InvalidArgument, match="hybrid: differs among the 4 ranks"):
            checkpoints.restore({})
        checkpoints.restore(state := {}, per_rank="first")
    assert state["copied"].flatten().tolist() == [101, 102, 103, 104, 105, 106]


def zero_run(seed, **options):
    state = replicated(seed)
    params = state["model"].parameters()
    return state | {"optim": ZeroRedundancyOptimizer(params, torch.optim.Adam, lr=0.1, **options)}


def go_on(state):
    for token in range(3):
        take_step(state, token)
    return state["model"].module[1].weight.tolist()


def save_zero(rank, directory):
    state = zero_run(1)
    take_step(state, 0)
    state["optim"].consolidate_state_dict(to=0)  # It is stale by the time of the save.
    take_step(state, 1)
    fresh = round_trip(directory, state, zero_run(2))
    expected = go_on(state)
    assert go_on(fresh) == expected
    with pytest.raises(stoker.InvalidArgument, match=r"optim .* overlap_with_ddp"):
        round_trip(directory / "other", zero_run(1, overlap_with_ddp=True), {})
    return expected


def load_zero(rank, directory, make):
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.restore(state := make(3))
    return go_on(state)


def test_a_zero_redundancy_optimizer_resumes_unconsolidated_at_any_world_size(tmp_path):
    expected = run_job(2, save_zero, tmp_path)[0]
    for make in (zero_run, replicated):
        assert run_job(1, load_zero, tmp_path, make) == [expected]


class Average:
    """It has no tensors until its first update."""

    def __init__(self, weights=None):
        self.weights = weights

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def sharded_state(rank, directory):
    mesh = init_device_mesh("cpu", (2,))

    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), mesh=mesh)
        shard = sharded_tensor.Shard.from_tensor_and_offsets(torch.rand(2), [2 * rank], rank)
        return {
            "optim": torch.optim.Adam(model.parameters()),
            "model": model,
            "average": Average(),
            "table": Average(sharded_tensor.init_from_local_shards([shard], 4)),
        }

    saved, fresh = build(1), build(2)
    saved["model"](torch.ones(4)).sum().backward()
    saved["optim"].step()
    weight = saved["model"][0].weight
    saved["optim"].state[weight]["local"] = weight.to_local().detach() + rank
    saved["average"].weights = weight.detach() / 2
    with torch.no_grad():  # Both models are left with their parameters gathered.
        saved["model"](torch.ones(4))
        fresh["model"](torch.ones(4))
    round_trip(directory, saved, fresh)
    for key in ("model", "optim", "average"):
        assert_same(fresh[key].state_dict(), saved[key].state_dict())
    assert_same(*(state["table"].weights.local_tensor() for state in (fresh, saved)))


def test_sharded_state_saved_after_validation_comes_back_sharded_as_it_was(tmp_path):
    run_job(2, sharded_state, tmp_path)


def interrupted_once(rank, directory):
    def interrupt(*_):
        raise KeyboardInterrupt

    state = replicated(1)
    with stoker.Checkpointer(directory) as checkpoints:
        if rank == 1:
            # As if a signal's handler had raised while this rank waited for a slot.
            with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(SaveOrder, "run", interrupt)
                checkpoints.save(0, state)
        for step in range(2):
            checkpoints.save(step, state).wait()
            checkpoints.restore(fresh := replicated(2))
            assert_same(contents(fresh), contents(state))
            take_step(state, rank)


def test_a_save_that_one_rank_makes_again_after_an_interruption_commits(tmp_path):
    run_job(2, interrupted_once, tmp_path)


class LostStore:
    def __init__(self, how):
        self.how = how

    def compare_set(self, *_):
        if self.how == "silent":
            threading.Event().wait()
        raise dist.DistNetworkError("connection reset")


def hybrid(rank, base):
    mesh = init_device_mesh("cpu", (2, 2))
    local = torch.arange(3.0) + 3 * (rank % 2) + base
    return {"w": DTensor.from_local(local, mesh, [Replicate(), Shard(0)])}


def save_without_a_store(rank, directory, how, losers):
    replicas.STORE_SECONDS = 0.1 if how == "silent" and rank in losers else 100
    state = replicated(1) | hybrid(rank, 0)
    with stoker.Checkpointer(directory) as checkpoints:
        if rank in losers:
            checkpoints._saver._replicas._store = LostStore(how)
        for step in range(2):
            take_step(state, rank)
            checkpoints.save(step, state).wait()
        checkpoints.restore(fresh := replicated(2) | hybrid(rank, 9))
    assert_same(fresh.pop("w"), state.pop("w"))
    assert_same(contents(fresh), contents(state))
    return state["model"].module[1].weight.tolist()


@pytest.mark.parametrize(("how", "losers"), [("reset", range(4)), ("silent", [0])])
def test_saves_go_on_when_the_store_is_gone(tmp_path, how, losers):
    weight = run_job(4, save_without_a_store, tmp_path, how, losers)[0]
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state := {})
    assert state["model"]["1.weight"].tolist() == weight
    assert state["w"].tolist() == list(range(6))
