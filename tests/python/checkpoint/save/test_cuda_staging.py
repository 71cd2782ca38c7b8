"""CUDA tensors. These run on a GPU if there is one, and otherwise on the runtime's double."""

import copy
import threading
from unittest import mock

import pytest
import torch
from support.checkpoint.exactness import assert_same, plain_dtypes, random_bits, round_trip
from support.checkpoint.gpu_states import awkward_weights, restored
from support.cuda_runtime.launch import on_gpu_or_double
from torch import nn

import stoker
from stoker._checkpoint.accelerator import copies, pinning, uploads
from stoker._checkpoint.save import device_digest
from stoker._checkpoint.save.staging import Staging

SLOW = 2_000_000_000  # Cycles: about a second.


@pytest.mark.parametrize("side_stream", [False, True])
@on_gpu_or_double
def test_a_save_waits_for_the_kernel_that_fills_the_tensor(tmp_path, side_stream):
    tensor = torch.zeros(1 << 24, device="cuda")
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"w": tensor}).wait()
        with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
            torch.cuda._sleep(SLOW)
            tensor.fill_(7)
            checkpoints.save(1, {"w": tensor})
            tensor.fill_(8)
    assert restored(tmp_path, {})["w"].eq(7).all()


@on_gpu_or_double
def test_every_dtype_and_layout_returns_to_the_gpu(tmp_path):
    saved = {
        str(dtype): random_bits((3, 4 * dtype.itemsize), torch.uint8).cuda().view(dtype).t()
        for dtype in plain_dtypes()
        if dtype is not torch.bool
    }
    saved["conjugated"] = torch.randn(4, dtype=torch.complex64, device="cuda").conj()
    saved["empty"] = torch.empty(0, device="cuda")
    saved["sparse"] = torch.eye(3, device="cuda").to_sparse()
    assert_same(round_trip(tmp_path, saved, {}), saved)


@on_gpu_or_double
def test_restore_follows_the_template_to_either_device(tmp_path):
    saved = {"a": torch.randn(3, device="cuda"), "b": torch.randn(3)}
    state = round_trip(tmp_path, saved, {"a": torch.zeros(3), "b": torch.zeros(3, device="cuda")})
    assert_same(state, {"a": saved["a"].cpu(), "b": saved["b"].cuda()})


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@on_gpu_or_double
def test_gpu_weights_and_cpu_counters_are_from_one_step(tmp_path, overlap, fused):
    def build():
        model = nn.Sequential(nn.Linear(2048, 2048), nn.Dropout(), nn.BatchNorm1d(2048)).cuda()
        optim = torch.optim.Adam(model.parameters(), fused=fused)
        return {"model": model, "optim": optim, "rng": stoker.RngState()}

    def step(state):
        state["optim"].zero_grad()
        loss = state["model"](torch.randn(4, 2048, device="cuda")).pow(3).sum()
        loss.backward()
        state["optim"].step()
        return loss

    state = build()
    step(state)
    expected = copy.deepcopy([state[key].state_dict() for key in ("model", "optim")])
    with stoker.Checkpointer(tmp_path, overlap=state["optim"] if overlap else None) as checkpoints:
        addresses = [weight.data_ptr() for weight in state["model"].parameters()]
        checkpoints.save(0, state)
        loss = step(state)
    assert [weight.data_ptr() for weight in state["model"].parameters()] == addresses
    fresh = restored(tmp_path, build())
    assert_same([fresh[key].state_dict() for key in ("model", "optim")], expected)
    assert step(fresh) == loss


@on_gpu_or_double
def test_step_counters_go_where_the_saved_settings_need_them(tmp_path):
    weight = nn.Parameter(torch.ones(3, device="cuda"))
    weight.grad = torch.ones_like(weight)
    (saved := torch.optim.Adam([weight], capturable=True)).step()
    fresh = torch.optim.Adam([weight])
    round_trip(tmp_path, {"optim": saved.state_dict()}, {"optim": fresh})
    fresh.step()
    assert fresh.state[weight]["step"].is_cuda


@on_gpu_or_double
def test_slots_are_pinned_until_close(tmp_path):
    for attempt in range(3):
        with stoker.Checkpointer(tmp_path / str(attempt)) as checkpoints:
            checkpoints.save(0, {"w": torch.ones(1 << 20, device="cuda")})
            slots = checkpoints._saver.writer.slots()
            views = [torch.frombuffer(slot.view(), dtype=torch.uint8) for slot in slots]
            assert any(view.is_pinned() for view in views)
        assert not any(view.is_pinned() for view in views)


@on_gpu_or_double
def test_a_refusal_to_pin_is_reported_and_later_kernels_run(tmp_path):
    tensor = torch.randn(1000, device="cuda")
    refusing = mock.patch.object(pinning, "_PORTABLE", 0xFFFF)
    with refusing, pytest.warns(RuntimeWarning, match="could not pin"):
        state = round_trip(tmp_path, {"w": tensor}, {})
    assert torch.equal(state["w"] + 1, tensor + 1)


@pytest.mark.parametrize("with_source", [False, True])
@on_gpu_or_double
def test_a_pinned_tensor_is_saved_after_the_copy_that_fills_it(tmp_path, with_source):
    source, host = torch.full([1 << 16], 7.0, device="cuda"), torch.zeros(1 << 16).pin_memory()
    state = {"host": host, "source": source} if with_source else {"host": host}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, state).wait()
        torch.cuda._sleep(SLOW)
        host.copy_(source, non_blocking=True)
        checkpoints.save(1, state)
    assert restored(tmp_path, {})["host"].eq(7).all()


@on_gpu_or_double
def test_a_pinned_tensor_is_restored_after_the_copy_that_reads_it(tmp_path):
    round_trip(tmp_path, {"host": torch.ones(1 << 16)}, {})
    host = torch.zeros(1 << 16).pin_memory()
    torch.cuda._sleep(SLOW)
    uploaded = host.to("cuda", non_blocking=True)
    restored(tmp_path, nn.ParameterDict({"host": host}))
    assert host.eq(1).all()
    assert uploaded.eq(0).all()


@pytest.mark.parametrize("overlap", [False, True])
@on_gpu_or_double
@mock.patch.object(pinning, "PIECE_BYTES", 64 << 10)
@mock.patch.object(copies, "SLICE_BYTES", 40_000)
@mock.patch.object(device_digest, "PIECE_BYTES", 100_000)
@mock.patch.object(uploads, "_BATCH_BYTES", 150_000)
def test_tensors_larger_than_a_piece_a_slice_or_a_batch_come_back(tmp_path, overlap):
    saved = awkward_weights()
    optim = torch.optim.SGD(saved.parameters())
    with stoker.Checkpointer(tmp_path, overlap=optim if overlap else None) as checkpoints:
        checkpoints.save(0, saved)
    assert_same(restored(tmp_path, awkward_weights()).state_dict(), saved.state_dict())


WRITES = {
    "the first element": lambda weight: weight[0].add_(1),
    "one in the middle": lambda weight: weight[50_000].add_(1),
    "the last element": lambda weight: weight[-1].add_(1),
    "every sign": lambda weight: weight.neg_(),
    "two words swapped": lambda weight: weight[:8].copy_(weight[:8].roll(4)),
}


def held_back(may_copy):
    finish = Staging._finish
    return mock.patch.object(Staging, "_finish", lambda *given: may_copy.wait() and finish(*given))


@pytest.mark.parametrize("write", [*WRITES, "a graph's replay"])
@on_gpu_or_double
def test_a_write_before_an_overlapped_copy_fails_the_save(tmp_path, write):
    weight = torch.arange(100_004, device="cuda").to(torch.bfloat16).sin()[1:]
    model = nn.ParameterDict({"w": weight})
    model["w"].grad = torch.ones_like(weight)
    optim = torch.optim.SGD(model.parameters(), lr=1)
    if write not in WRITES:
        optim.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optim.step()
    with stoker.Checkpointer(tmp_path, overlap=optim) as checkpoints:
        checkpoints.save(0, model).wait()
        with held_back(may_copy := threading.Event()):
            handle = checkpoints.save(1, model)
        try:
            WRITES[write](weight) if write in WRITES else graph.replay()
            torch.cuda.synchronize()
        finally:
            may_copy.set()
        with pytest.raises(stoker.InvalidArgument, match="w changed while it was being copied"):
            handle.wait()
        assert checkpoints.restore({}) == 0


@on_gpu_or_double
def test_an_overlapped_copy_follows_the_step_that_is_still_queued(tmp_path):
    model = nn.ParameterDict({"w": torch.zeros(1 << 16, device="cuda")})
    with stoker.Checkpointer(tmp_path, overlap=torch.optim.SGD(model.parameters())) as checkpoints:
        checkpoints.save(0, model).wait()
        torch.cuda._sleep(SLOW)
        model["w"].data.fill_(7)
        checkpoints.save(1, model)
    assert restored(tmp_path, {})["w"].eq(7).all()
