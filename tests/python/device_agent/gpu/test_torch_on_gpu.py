"""The agent with PyTorch's CUDA tensors, which need real hardware."""

import runpy
import sys

import pytest
import torch
from support.device.cuda_library import KERNELS
from support.private_stack import REPOSITORY

import stoker

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SLOW = 500_000_000  # Cycles: about a quarter of a second.


def test_pytorch_and_a_kernel_take_turns_on_the_same_memory(gpu):
    scale, x = gpu.kernel(KERNELS, "scale"), gpu.zeros(1000)
    view = torch.from_dlpack(x)
    assert view.is_cuda
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        view.fill_(3)
    scale(x, 2.0, 1000, grid=4, block=256)
    gpu.synchronize()
    assert view.eq(6).all()


@pytest.mark.parametrize("name", ["cuda:0", "cpu"])
def test_a_copy_waits_for_a_slow_fill_on_a_side_stream(name):
    source = torch.zeros(64, 64, device="cuda")
    torch.cuda.synchronize()
    with stoker.device(name) as device, torch.cuda.stream(torch.cuda.Stream()):
        for value, view in ((7, source), (8, source.t()[4:])):
            torch.cuda._sleep(SLOW)
            source.fill_(value)
            assert torch.from_dlpack(device.tensor(view)).eq(value).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_saves_from_the_second_gpu_make_no_context_on_the_first(shared_stack, tmp_path):
    script = (
        "import stoker, sys, torch, torch.distributed.checkpoint as dcp\n"
        "from stoker.dcp import StorageWriter\n"
        "torch.cuda.set_device(1)\n"
        "model = torch.nn.Linear(8, 8, device='cuda')\n"
        "optim = torch.optim.Adam(model.parameters())\n"
        "with stoker.Checkpointer(sys.argv[1] + '/own', overlap=optim) as checkpoints:\n"
        "    checkpoints.save(0, {'model': model, 'optim': optim}).wait()\n"
        "writer = StorageWriter(sys.argv[1] + '/dcp')\n"
        "dcp.async_save(model.state_dict(), storage_writer=writer).result()\n"
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    shared_stack.run(sys.executable, "-c", script, tmp_path)


def test_a_tensor_in_expandable_segments_reaches_another_process(gpu, shared_stack):
    script = (
        "import stoker, torch\n"
        "stoker.device('cuda').publish('grown', torch.arange(1 << 24, device='cuda'))"
    )
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    shared_stack.run(sys.executable, "-c", script, env=expandable)
    assert torch.equal(torch.from_dlpack(gpu.attach("grown")).cpu(), torch.arange(1 << 24))
    gpu.unpublish("grown")


def test_most_of_the_gpu_can_be_allocated_again_as_soon_as_it_is_dropped(gpu):
    free, _ = torch.cuda.mem_get_info()
    for tenths in (6, 7, 6):
        assert gpu.empty(free * tenths // 10, "uint8").nbytes > free // 2


def test_a_custom_op_passes_opcheck_and_compiles_whole(gpu):
    kernel = gpu.kernel(KERNELS, "scale")
    scale = stoker.custom_op("gpu::scale", kernel, grid=lambda x, a, n: -(-n // 256), block=256)
    x = torch.ones(1000, device="cuda")
    torch.library.opcheck(scale, (x.clone(), 2.0, 1000))

    @torch.compile(fullgraph=True)
    def triple_successor(x):
        y = x + 1
        scale(y, 3.0, 1000)
        return y

    assert triple_successor(x).eq(6).all()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_custom_op_follows_the_current_stream(gpu, in_place):
    scale = stoker.custom_op("gpu::ordered", gpu.kernel(KERNELS, "scale"), grid=4, block=256)
    x = torch.from_dlpack(gpu.zeros(1000)) if in_place else torch.zeros(1000, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        x.fill_(3)
        scale(x, 2.0, 1000)
        assert x.eq(6).all()


def test_a_checkpoint_holds_an_agents_buffer(gpu, tmp_path):
    x = gpu.tensor(torch.ones(1000))
    gpu.kernel(KERNELS, "scale")(x, 5.0, 1000, grid=4, block=256)
    state = {"x": torch.zeros(1000)}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"x": torch.from_dlpack(x)}).wait()
        checkpoints.restore(state)
    assert state["x"].eq(5).all()


@pytest.mark.parametrize(
    ("tune", "sizes"), [("tune_matmul", (130, 257, 100)), ("tune_int4_matmul", (3, 101, 384))]
)
def test_every_variant_of_an_example_is_right(gpu, tune, sizes):
    tuning = runpy.run_path(str(REPOSITORY / "examples/kernels/tune.py"))[tune](gpu, *sizes)
    assert {trial.outcome for trial in tuning.trials} == {"ok"}, tuning
