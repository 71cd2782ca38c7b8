"""How restores fill a GPU's tensors, and where they put those that a job has yet to make."""

import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.checkpoint.exactness import assert_same, round_trip
from support.checkpoint.gpu_states import restored
from support.cuda_runtime import double
from support.cuda_runtime.launch import on_double, run_job_on_double
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import stoker
from stoker._checkpoint.accelerator import uploads
from stoker._checkpoint.restore.sources.snapshot import SnapshotSource

small_batches = mock.patch.object(uploads, "_BATCH_BYTES", 10 << 12)


def hundred_tensors():
    return {str(index): torch.rand(1 << 10).cuda() for index in range(100)}


@on_double
@small_batches
def test_uploads_are_from_pinned_memory_and_overlap_the_reads(tmp_path):
    saved, state, read = hundred_tensors(), hundred_tensors(), SnapshotSource.read
    round_trip(tmp_path, saved, {})
    torch.cuda.synchronize()
    double.reset_counts()
    seen = []

    def noting_read(source, reads):
        if reads:
            seen.append((double.counts()["pinned uploads"], double.counts()["waits"]))
        read(source, reads)

    with mock.patch.object(SnapshotSource, "read", noting_read):
        restored(tmp_path, nn.ParameterDict(state))
    # Each read begins with the two batches before it still on their way.
    assert seen == [(10 * batch, max(0, batch - 2)) for batch in range(10)]
    assert (double.counts()["pageable uploads"], double.pinned_bytes()) == (0, 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(state, saved)


@on_double
@small_batches
def test_a_restore_that_fails_half_way_leaves_no_upload_in_flight(tmp_path):
    def read(hosts):
        if 20 in hosts:
            raise stoker.Corrupt("a checksum is wrong")
        for host in hosts.values():
            host.fill_(7)

    targets = list(hundred_tensors().values())
    with pytest.raises(stoker.Corrupt):
        uploads.fill(targets, read)
    assert [bool(target.eq(7).all()) for target in targets] == [True] * 20 + [False] * 80


@on_double
def test_a_restore_comes_after_the_kernels_that_initialise_the_model(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        saved = {"a": torch.rand(9, device="cuda:0"), "b": torch.rand(9, device="cuda:1")}
        round_trip(tmp_path, saved, {})
        state = {key: torch.zeros_like(value) for key, value in saved.items()}
        restored(tmp_path, nn.ParameterDict(state))
        torch.cuda.synchronize(0)
        torch.cuda.synchronize(1)
        assert_same(state, saved)


@on_double
def test_the_generators_follow_a_rank_to_another_gpu(tmp_path):
    torch.cuda.set_device(1)
    torch.rand(4, device="cuda")
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"rng": stoker.RngState()})
    expected = torch.rand(4, device="cuda").cpu()
    torch.cuda.set_device(0)
    restored(tmp_path, {"rng": stoker.RngState()})
    assert torch.equal(torch.rand(4, device="cuda").cpu(), expected)


def test_the_generators_of_another_kind_of_accelerator_are_saved(tmp_path, monkeypatch):
    generators = {0: torch.tensor([10]), 1: torch.tensor([11])}
    module = types.SimpleNamespace(
        is_available=lambda: True,
        get_rng_state=lambda device: generators[device.index],
        set_rng_state=lambda state, device: generators.update({device.index: state}),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"rng": stoker.RngState()})
    generators.clear()
    restored(tmp_path, {"rng": stoker.RngState()})
    assert_same(generators, {1: torch.tensor([11]), 0: torch.tensor([10])})


def sharded_state(offload, seed):
    torch.manual_seed(seed)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 33), nn.Linear(33, 8))
    policy = CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy()
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, offload_policy=policy).to_empty(
        device="cpu" if offload else "cuda"
    )
    for weight in model.parameters():
        weight._local_tensor.detach().normal_()
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())}


def step_sharded(state):
    """Steps without a forward pass, whose collectives the double cannot run."""
    for weight in state["model"].parameters():
        weight.grad = weight.detach().sin()
    state["optim"].step()


def local_tensors(state):
    kept = state["optim"].state
    return [
        tensor._local_tensor.detach().clone()
        for weight in state["model"].parameters()
        for tensor in (weight, kept[weight]["exp_avg"], kept[weight]["exp_avg_sq"])
    ]


def resume_sharded(rank, directory, offload, overlap):
    torch.cuda.set_device(rank)
    step_sharded(state := sharded_state(offload, seed=rank))
    with stoker.Checkpointer(directory, overlap=state["optim"] if overlap else None) as checkpoints:
        checkpoints.save(0, state)
        step_sharded(state)
    fresh = restored(directory, sharded_state(offload, seed=9))
    devices = {str(tensor.device) for tensor in local_tensors(fresh)}
    assert devices == {"cpu" if offload else f"cuda:{rank}"}
    step_sharded(fresh)
    assert_same(local_tensors(fresh), local_tensors(state))
    return torch._C._cuda_hasPrimaryContext(1 - rank)


@pytest.mark.parametrize(("offload", "overlap"), [(False, False), (False, True), (True, False)])
def test_fsdp2_resumes_beside_an_nccl_group_with_moments_beside_their_parameters(
    tmp_path, offload, overlap
):
    job = resume_sharded, tmp_path, offload, overlap
    assert run_job_on_double(2, *job, backend="nccl") == [False, False]
