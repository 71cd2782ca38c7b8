"""CUDA tensors. These need a GPU, and are skipped without one."""

import copy

import pytest
import torch
from support.checkpoint.exactness import assert_same, plain_dtypes, random_bits, round_trip
from torch import nn

import stoker
from stoker._checkpoint.save import cuda

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SLOW = 2_000_000_000  # Cycles: about a second.


def restored(directory, template, **options):
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.restore(template, **options)
    return template


@pytest.mark.parametrize("side_stream", [False, True])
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


def test_restore_follows_the_template_to_either_device(tmp_path):
    saved = {"a": torch.randn(3, device="cuda"), "b": torch.randn(3)}
    state = round_trip(tmp_path, saved, {"a": torch.zeros(3), "b": torch.zeros(3, device="cuda")})
    assert_same(state, {"a": saved["a"].cpu(), "b": saved["b"].cuda()})


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fused", [False, True])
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


def test_step_counters_go_where_the_saved_settings_need_them(tmp_path):
    weight = nn.Parameter(torch.ones(3, device="cuda"))
    weight.grad = torch.ones_like(weight)
    (saved := torch.optim.Adam([weight], capturable=True)).step()
    fresh = torch.optim.Adam([weight])
    round_trip(tmp_path, {"optim": saved.state_dict()}, {"optim": fresh})
    fresh.step()
    assert fresh.state[weight]["step"].is_cuda


def test_slots_are_pinned_until_close(tmp_path):
    for attempt in range(3):
        with stoker.Checkpointer(tmp_path / str(attempt)) as checkpoints:
            checkpoints.save(0, {"w": torch.ones(1 << 20, device="cuda")})
            slots = checkpoints._saver.writer.slots()
            views = [torch.frombuffer(slot.view(), dtype=torch.uint8) for slot in slots]
            assert any(view.is_pinned() for view in views)
        assert not any(view.is_pinned() for view in views)


def test_a_refusal_to_pin_is_reported_and_later_kernels_run(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "_PORTABLE", 0xFFFF)
    tensor = torch.randn(1000, device="cuda")
    with pytest.warns(RuntimeWarning, match="could not pin"):
        state = round_trip(tmp_path, {"w": tensor}, {})
    assert torch.equal(state["w"] + 1, tensor + 1)
