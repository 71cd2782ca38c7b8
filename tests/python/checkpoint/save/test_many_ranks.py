"""Real gloo jobs: replicas, shards, per-rank values, and agreement on a step."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import assert_same, flip_byte_of
from support.checkpoint.jobs import KILLED, die, run_job
from support.private_stack import PrivateStack
from support.programs import PROGRAMS, WITH_SUPPORT
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

import stoker
from stoker._checkpoint.save import replicas


def parallel_run(how, seed):
    torch.manual_seed(seed)
    size = dist.get_world_size()
    model = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 7), nn.Linear(7, 2))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if how == "ddp":
        model = DistributedDataParallel(model)
    elif how == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif how == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))
    elif how == "tp":
        parallelize_module(model, init_device_mesh("cpu", (size,)), plan)
    elif how == "fsdp+tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.01), "epoch": seed}


def take_step(state, step):
    state["optim"].zero_grad()
    batch = torch.randn(4, 7, generator=torch.Generator().manual_seed(step))
    loss = state["model"](batch).square().sum()
    loss.backward()
    state["optim"].step()
    return loss.item()


def gathered(state):
    params = list(state["model"].parameters())
    tensors = params + [t for p in params for _, t in sorted(state["optim"].state[p].items())]
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().tolist() for t in tensors]


def save_and_resume(rank, directory, how):
    state = parallel_run(how, 1)
    with stoker.Checkpointer(directory, overlap=state["optim"]) as checkpoints:
        for step in range(2):
            take_step(state, step)
            checkpoints.save(step, state)
        saved = gathered(state)
        expected = [take_step(state, step) for step in range(2, 5)]
    with stoker.Checkpointer(directory) as checkpoints:
        fresh = parallel_run(how, 2)
        assert checkpoints.restore(fresh) == 1
    assert [take_step(fresh, step) for step in range(2, 5)] == expected
    return saved


def load_and_step(rank, directory, how):
    with stoker.Checkpointer(directory) as checkpoints:
        state = parallel_run(how, 3)
        assert checkpoints.restore(state) == 1
    loaded = gathered(state)
    take_step(state, 0)
    assert state["epoch"] == 1
    return loaded


@pytest.mark.parametrize(
    ("saver", "loaders"),
    [
        (("ddp", 2), [("fsdp", 3), ("plain", 1)]),
        (("fsdp", 3), [("ddp", 2), ("fsdp+tp", 4)]),
        (("fsdp+tp", 4), [("tp", 2), ("fsdp", 1)]),
        (("hsdp", 4), [("fsdp", 2)]),
        (("tp", 2), [("tp", 3)]),
        (("plain", 1), [("hsdp", 4)]),
    ],
    ids=str,
)
def test_a_job_resumes_exactly_and_reshards(tmp_path, saver, loaders):
    saved = run_job(saver[1], save_and_resume, tmp_path, saver[0])[0]
    for how, size in loaders:
        assert run_job(size, load_and_step, tmp_path, how) == [saved] * size


def factored_state(rank, directory):
    mesh = init_device_mesh("cpu", (2,))
    saved, fresh = parallel_run("fsdp", 1), parallel_run("fsdp", 2)
    kept = {
        "rows": distribute_tensor(torch.randn(12, 1), mesh, [Shard(0)]),
        "columns": distribute_tensor(torch.randn(1, 7), mesh, [Replicate()]),
        "step": torch.tensor(1.0),
    }
    saved["optim"].state[saved["model"][0].weight] = kept
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.save(0, saved).wait()
        checkpoints.restore(fresh)
    assert_same(fresh["optim"].state[fresh["model"][0].weight], kept)


def test_state_shaped_unlike_its_sharded_parameter_keeps_its_placement(tmp_path):
    run_job(2, factored_state, tmp_path)


def save_wide_ddp(rank, directory):
    replicas.WAIT_SECONDS = 100  # However slow a rank is, it takes its share.
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))))
    optim = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 256)).sum().backward()
    optim.step()
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.save(0, {"model": model, "optim": optim})
    return 3 * sum(param.nbytes for param in model.parameters())


def test_replicas_are_written_once_with_the_work_spread(tmp_path):
    size = run_job(4, save_wide_ddp, tmp_path)[0]
    files = [file.stat().st_size for file in (tmp_path / "step-0").glob("*.distcp")]
    assert len(files) == 4
    assert all(0.2 * size < length < 0.3 * size for length in files)


FUSED = torch.arange(16.0 * 3).view(16, 3)


def fused_matrices(rank, values):
    """Two halves, each split among the ranks, so that a rank holds two separate pieces."""
    size = dist.get_world_size()
    rows = 8 // size
    pieces = [(at, values[at : at + rows].clone()) for at in (rank * rows, 8 + rank * rows)]
    shards = [sharded_tensor.Shard.from_tensor_and_offsets(t, [at, 0], rank) for at, t in pieces]
    return {
        "sharded": sharded_tensor.init_from_local_shards(shards, 16, 3),
        "strided": DTensor.from_local(
            torch.cat([tensor for _, tensor in pieces]),
            init_device_mesh("cpu", (size,)),
            [_StridedShard(0, split_factor=2)],
            shape=values.shape,
            stride=values.stride(),
        ),
    }


def save_fused(rank, directory):
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.save(0, fused_matrices(rank, FUSED))


def load_fused(rank, directory):
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.restore(state := fused_matrices(rank, torch.zeros(16, 3)))
        checkpoints.restore(whole := {})
    expected = fused_matrices(rank, FUSED)
    assert_same(state["strided"], expected["strided"])
    assert_same(*([s.tensor for s in x["sharded"].local_shards()] for x in (state, expected)))
    assert_same(whole, {"sharded": FUSED, "strided": FUSED})


def test_a_fused_matrix_with_two_pieces_per_rank_reshards(tmp_path):
    run_job(4, save_fused, tmp_path)
    run_job(1, load_fused, tmp_path)
    run_job(2, load_fused, tmp_path)


def odd_placements(rank, directory):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "tp"))

    def build(base):
        stage = torch.arange(6.0) + base + 100 * (rank // 2)
        return {
            "per stage": distribute_tensor(stage, mesh["tp"], [Shard(0)]),
            "copied in a stage": distribute_tensor(stage + 1, mesh["tp"], [Replicate()]),
            "fewer rows than ranks": distribute_tensor(
                torch.full((1, 2), base), mesh, [Shard(0)] * 2
            ),
            "empty": distribute_tensor(torch.ones(0, 2), mesh, [Shard(0), Replicate()]),
            "scalar": distribute_tensor(torch.tensor(base), mesh, [Replicate()] * 2),
        }

    with stoker.Checkpointer(directory) as checkpoints:
        summed = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
        with pytest.raises(stoker.InvalidArgument, match=r"sum is a DTensor placed as P"):
            checkpoints.save(0, {"sum": summed})
        checkpoints.save(1, build(1.0)).wait()
        checkpoints.restore(state := build(2.0))
    assert_same(state, build(1.0))


def test_sub_meshes_and_empty_shards_come_back(tmp_path):
    run_job(4, odd_placements, tmp_path)


def positions(rank, base):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        "w": distribute_tensor(torch.arange(10.0) * base, mesh, [Shard(0)]),
        "same": {"tags": {"a", "b", str(base)}, "t": torch.full((2,), base)},
        "position": 100 * base + rank,
        "noise": torch.full((2,), 100 * base + rank),
    }


def save_positions(rank, directory):
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.save(0, positions(rank, 1)).wait()
        checkpoints.restore(state := positions(rank, 2))
    assert_same(state, positions(rank, 1))


def load_positions(rank, directory):
    with stoker.Checkpointer(directory) as checkpoints:
        with pytest.raises(stoker.InvalidArgument, match="per_rank=") as raised:
            checkpoints.restore(state := positions(rank, 2))
        named = [line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:]]
        assert named == ["position", "noise"]
        assert_same(state, positions(rank, 2))
        for policy, value in (("skip", 200 + rank), ("first", 100)):
            checkpoints.restore(state := positions(rank, 2), per_rank=policy)
            own = {"position": value, "noise": torch.full((2,), value)}
            assert_same(state, positions(rank, 1) | own)


@pytest.mark.parametrize("sizes", [[2], pytest.param([1, 8], marks=pytest.mark.full)], ids=str)
def test_per_rank_values_return_to_their_rank_or_need_a_policy(tmp_path, sizes):
    run_job(4, save_positions, tmp_path)
    for size in sizes:
        run_job(size, load_positions, tmp_path)


def pipeline(layers, rates):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in layers})
    groups = [{"params": model[name].parameters(), "lr": rates[name]} for name in layers]
    return {"model": model, "optim": torch.optim.Adam(groups)}


def save_pipeline(rank, directory):
    name = "ab"[rank]
    state = pipeline(name, {"a": 0.1, "b": 0.2})
    state["model"][name](torch.randn(2)).sum().backward()
    state["optim"].step()
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.save(0, state).wait()
        checkpoints.restore(fresh := pipeline(name, {name: 1.0}))
    assert_same(fresh["optim"].state_dict(), state["optim"].state_dict())
    weight = state["model"][name].weight
    return weight.tolist(), state["optim"].state[weight]["exp_avg"].tolist()


def test_ranks_that_own_different_layers_keep_their_own_settings(tmp_path):
    saved = run_job(2, save_pipeline, tmp_path)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state := pipeline("ab", {"a": 1.0, "b": 1.0}))
        model, optim = state["model"], state["optim"]
        assert [group["lr"] for group in optim.param_groups] == [0.1, 0.2]
        weights = [model[name].weight for name in "ab"]
        assert [(w.tolist(), optim.state[w]["exp_avg"].tolist()) for w in weights] == saved
        with pytest.raises(stoker.InvalidArgument, match=r"lr: differed among these parameters"):
            checkpoints.restore({"model": model, "optim": torch.optim.Adam(model.parameters())})


def own(rank, step):
    return {"w": torch.arange(1000.0) + 10_000 * step + 1000 * rank}


def save_between_collectives(rank, directory):
    with stoker.Checkpointer(directory, keep=2) as checkpoints:
        for step in range(20):
            # The ranks disagree on the order, which would hang a save that used a collective.
            if rank == 0:
                dist.barrier()
            checkpoints.save(step, own(rank, step))
            if rank == 1:
                dist.barrier()
        pending = dist.barrier(async_op=True) if rank == 0 else None
        step = checkpoints.restore(own(rank, 0))
        (pending or dist.barrier(async_op=True)).wait()
    return step


def test_checkpoints_do_not_interleave_with_the_trainers_collectives(tmp_path):
    assert run_job(2, save_between_collectives, tmp_path) == [19, 19]


def die_out_of_step(rank, directory, options):
    checkpoints = stoker.Checkpointer(directory, **options)
    for step in range(8, 12 - rank):
        checkpoints.save(step, own(rank, step))
    dist.barrier()
    die()


def resume(rank, directory, then_save=None):
    with stoker.Checkpointer(directory) as checkpoints:
        step = checkpoints.restore(state := own(rank, 0))
        assert_same(state, own(rank, step))
        if then_save is not None:
            checkpoints.save(then_save, own(rank, then_save))
        return step, checkpoints.restored_from


@pytest.fixture(params=["one stager", "two stagers"])
def homes(request, shared_stack, tmp_path_factory):
    if request.param == "one stager":
        yield [shared_stack.home] * 2
        return
    with PrivateStack(tmp_path_factory.mktemp("other node")) as other:
        yield [shared_stack.home, other.home]


@pytest.mark.parametrize("options", [{}, {"storage_every": 100}], ids=["durable", "memory only"])
def test_ranks_resume_the_newest_step_that_all_of_them_staged(tmp_path, homes, options):
    assert run_job(2, die_out_of_step, tmp_path, options, homes=homes) == [KILLED] * 2
    assert run_job(2, resume, tmp_path, 11, homes=homes) == [(10, "memory")] * 2
    assert run_job(2, resume, tmp_path, homes=homes[::-1]) == [(11, "storage")] * 2


def test_shards_cross_between_two_stagers(tmp_path, homes):
    saved = run_job(4, save_and_resume, tmp_path, "fsdp", homes=sorted(homes * 2))[0]
    assert run_job(2, load_and_step, tmp_path, "ddp", homes=homes) == [saved] * 2


def save_two_steps(rank, directory):
    with stoker.Checkpointer(directory) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, own(rank, step))


def test_damage_that_one_rank_finds_sends_all_to_the_older_step(tmp_path):
    run_job(2, save_two_steps, tmp_path)
    flip_byte_of(tmp_path / "step-2", own(1, 2)["w"])
    assert run_job(2, resume, tmp_path) == [(1, "storage")] * 2


def mismatch_on_one_rank(rank, directory):
    save_two_steps(rank, directory)
    with stoker.Checkpointer(directory) as checkpoints:
        state = {"w": torch.zeros(1000 + rank)}
        with pytest.raises(stoker.InvalidArgument, match=r"shape \[1000\] .* \[1001\]") as raised:
            checkpoints.restore(state)
    assert not state["w"].any()
    return str(raised.value)


def test_a_mismatch_on_one_rank_stops_all_before_anything_is_overwritten(tmp_path):
    assert run_job(2, mismatch_on_one_rank, tmp_path)[0].startswith("on rank 1: ")


def fail_on_one_rank(rank, directory):
    with stoker.Checkpointer(directory) as checkpoints:
        # Rank 1 fails before anything has been written in the directory.
        if rank == 0:
            dist.barrier()
        with pytest.raises(stoker.Error) as raised:
            checkpoints.save(1, {"w": (lambda: 0) if rank == 1 else 0}).wait()
        if rank == 1:
            dist.barrier()
        assert not (directory / "step-1" / ".metadata").exists()
        checkpoints.save(2, own(rank, 2)).wait()
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(stoker.Error, match="rank 1"):
            checkpoints.save(3, own(rank, 3)).wait()
    return str(raised.value)


def test_a_rank_that_fails_or_dies_is_named_to_the_others(tmp_path, homes):
    message, killed = run_job(2, fail_on_one_rank, tmp_path, homes=homes)
    assert "rank 1" in message
    assert "cannot be pickled" in message
    assert killed == KILLED
    assert [step for step, _ in run_job(2, resume, tmp_path, homes=homes)] == [2, 2]


def exchange_with_stock(rank, directory):
    saved = parallel_run("fsdp", 1)
    take_step(saved, 0)
    with stoker.Checkpointer(directory / "ours") as checkpoints:
        checkpoints.save(0, saved | {"rank": rank})
    weights, moments = get_state_dict(saved["model"], saved["optim"])
    dcp.save({"model": weights, "optim": moments, "epoch": 1}, checkpoint_id=directory / "step-1")

    other = parallel_run("tp", 2)
    weights, moments = get_state_dict(other["model"], other["optim"])
    loaded = {"model": weights, "optim": moments, "rank": None}
    dcp.load(loaded, checkpoint_id=directory / "ours" / "step-0")
    set_state_dict(
        other["model"], other["optim"], model_state_dict=weights, optim_state_dict=moments
    )
    assert gathered(other) == gathered(saved)
    assert loaded["rank"] == 0
    return gathered(saved)


def test_sharded_checkpoints_pass_to_and_from_stock_dcp(tmp_path):
    saved = run_job(2, exchange_with_stock, tmp_path)[0]
    assert run_job(3, load_and_step, tmp_path, "fsdp") == [saved] * 3


def test_a_job_that_torchrun_restarts_continues_exactly(tmp_path, shared_stack):
    script = PROGRAMS / "torchrun_trainer.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    shared_stack.run(
        *launch,
        "--max-restarts=1",
        script,
        tmp_path,
        env=WITH_SUPPORT | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    for rank in range(2):
        assert (tmp_path / f"report-{rank}").read_text() == "resumed 2 from memory: same losses"
