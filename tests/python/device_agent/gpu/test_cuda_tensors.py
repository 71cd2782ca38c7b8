"""A GPU's memory between the agent, the client, and other libraries in the client."""

import os
import sys

import numpy as np
import pytest
import torch
from support.device.cuda_library import (
    KERNELS,
    Producer,
    SideStream,
    needs_double,
    tensor_in_capsule,
    values,
)

import stoker

pytestmark = pytest.mark.usefixtures("gpus")

SIZE = 1 << 20
ONES = np.frombuffer(b"\x01" * 4, np.float32)[0]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("ordinal", [0, 1])
def test_a_copy_waits_for_the_stream_that_is_filling_its_source(gpu, gpus, ordinal, bare):
    if ordinal >= gpus:
        pytest.skip("needs two GPUs")
    source = Producer(SIZE, ordinal)
    source.stream.fill(source.address, SIZE, 7)
    assert set(values(gpu.tensor(source.capsule() if bare else source))) == {7}


def test_views_on_the_gpu_start_at_their_offset_and_survive_export(gpu):
    source = Producer(64)
    for i in range(4):
        source.stream.fill(source.address + 16 + i, 1, i)
    x = gpu.tensor(source.view(4, offset=16))
    assert values(gpu.tensor(x.view(3, byte_offset=1))) == [1, 2, 3]
    assert values(gpu.tensor(source.view(2, offset=19, stride=-2))) == [3, 1]
    x.view(3, byte_offset=1).copy_from(x.view(3))
    assert values(x) == [0, 0, 1, 2]


def test_strided_arrays_on_the_host_arrive_dense(gpu):
    array = np.arange(24, dtype=np.int16).reshape(4, 6)[::-1, 1::2].T
    assert values(gpu.tensor(array)) == array.tolist()


@pytest.mark.parametrize("keeps_the_view", [True, False])
def test_a_launch_waits_for_what_a_borrower_has_queued(gpu, keeps_the_view):
    scale, x = gpu.kernel(KERNELS, "scale"), gpu.zeros(SIZE // 4)
    capsule = x.__dlpack__()
    view = tensor_in_capsule(capsule)
    assert tuple(view.device) == (2, 0)
    SideStream().fill(view.data, SIZE, 1)
    if not keeps_the_view:
        del view, capsule
    scale(x, 2.0, SIZE // 4, grid=SIZE // 1024, block=256)
    assert set(values(x)) == {ONES * 2}


@needs_double
def test_a_custom_op_leaves_other_streams_alone_and_a_launch_still_waits(gpu):
    """The double starts a stream's work only when something waits for it."""
    kernel, borrowed = gpu.kernel(KERNELS, "scale"), gpu.zeros(1)
    scale = stoker.custom_op("double::scale", kernel, grid=1, block=32)
    capsule = borrowed.__dlpack__()
    address = tensor_in_capsule(capsule).data
    SideStream().fill(address, 4, 1)
    x = torch.ones(4)
    scale(x, 2.0, 4)
    assert x.tolist() == [2] * 4
    assert SideStream().read(address) == 0
    kernel(borrowed, 2.0, 1, grid=1, block=32)
    assert values(borrowed) == [ONES * 2]


def test_memory_is_not_unmapped_under_a_borrowers_queued_work(gpu):
    stream = SideStream()
    for byte in range(3):
        capsule = gpu.empty(4 * SIZE, "uint8").__dlpack__()
        stream.fill(tensor_in_capsule(capsule).data, 4 * SIZE, byte)
        del capsule
        gpu.empty_cache()
        assert gpu.memory_stats()["reserved_bytes"] == 0
    assert values(gpu.zeros(1)) == [0]


def test_new_memory_does_not_hold_another_clients_values(gpu):
    secret = np.full(4 * SIZE, 0x1234567, np.int32)
    with stoker.device("cuda:0") as other:
        other.tensor(secret)
    for fresh in [gpu.empty(len(secret), "int32") for _ in range(4)]:
        assert secret[0] not in np.from_dlpack(fresh, device="cpu")


def test_published_memory_passes_by_descriptor_after_its_process_has_gone(gpu, shared_stack):
    script = "import numpy, stoker; stoker.device('cuda').publish('w', numpy.arange(3.0))"
    shared_stack.run(sys.executable, "-c", script)
    weights = gpu.attach("w")
    gpu.unpublish("w")
    assert weights.read_only
    assert values(weights) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_drops_gpu_tensors_without_touching_the_driver(gpus):
    device = stoker.device("cuda:0")
    x = device.zeros(1)
    capsule = x.__dlpack__()
    if (child := os.fork()) == 0:
        del capsule, x, device
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert values(x) == [0]
