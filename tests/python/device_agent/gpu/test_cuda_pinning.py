"""The checkpointer's pinning against the double, which aborts if it is undone out of order.

PyTorch's CUDA runtime cannot run on the double, so its three calls are passed to the driver here.
On hardware, test_cuda_staging.py makes the same checks through the real runtime.
"""

import gc
from ctypes import c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.device.cuda_library import KERNELS, ONE, SideStream, driver, needs_double, values

import stoker
from stoker._checkpoint.save import cuda

pytestmark = needs_double

GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def runtime(gpus, monkeypatch):
    calls = SimpleNamespace(
        cudaHostRegister=lambda at, size, flags: driver().cuMemHostRegister_v2(
            c_void_p(at), c_size_t(size), flags
        ),
        cudaHostUnregister=lambda at: driver().cuMemHostUnregister(c_void_p(at)),
        cudaGetErrorString=lambda error: f"error {error}",
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: calls)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: SideStream().__enter__())


def pin_a_slot(copier, folder):
    with stoker.Checkpointer(folder) as checkpoints:
        checkpoints.save(0, {"w": torch.ones(1 << 18)})
        slot = checkpoints._saver.writer.slots()[0]
        copier.pin(slot, GPU)
        copier.unpin_all_but(())
        copier.pin(slot, GPU)


@pytest.mark.filterwarnings("error:CUDA could not pin")
def test_a_slot_is_unpinned_before_it_is_unmapped_and_its_address_pins_again(double_folder):
    copier = cuda.CudaCopier()
    for attempt in range(2):
        pin_a_slot(copier, double_folder / str(attempt))
        gc.collect()
        copier.unpin_all_but(())
    calls = (double_folder / "calls").read_text().split()
    assert calls == ["cuMemHostRegister", "cuMemHostUnregister"] * 4


def test_a_refusal_to_pin_is_reported_and_a_kernel_then_runs(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "_PORTABLE", 0xFFFF)
    with pytest.warns(RuntimeWarning, match="could not pin"):
        pin_a_slot(cuda.CudaCopier(), tmp_path)
    x = gpu.tensor(np.ones(1, np.float32))
    gpu.kernel(KERNELS, "scale")(x, 2.0, 1, **ONE)
    assert values(x) == [2]
