"""What saves ask of the CUDA runtime, and what they do when it refuses."""

import copy
import ctypes
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.checkpoint.exactness import assert_same
from support.checkpoint.gpu_states import awkward_weights, restored
from support.cuda_runtime import double
from support.cuda_runtime.launch import on_double, run_job_on_double
from support.private_stack import eventually
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import stoker
from stoker._checkpoint.accelerator import copies, numa, pinning, threads
from stoker._checkpoint.save import device_digest
from stoker._checkpoint.save.staging import Staging

PIECE = 256 << 10
small_pieces = mock.patch.object(pinning, "PIECE_BYTES", PIECE)


def slots_of(checkpoints):
    return checkpoints._saver.writer.slots()


def await_pinned(checkpoints):
    def is_pinned():
        sizes = [slot.size for slot in slots_of(checkpoints)]
        return len(sizes) == 2 and double.pinned_bytes() == sum(sizes)

    eventually(is_pinned)


def overlapping(directory, model):
    return stoker.Checkpointer(directory, overlap=torch.optim.SGD(model.parameters()))


@on_double
@small_pieces
def test_slots_are_pinned_in_pieces_before_the_first_save(tmp_path):
    model = awkward_weights()
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(model)
        await_pinned(checkpoints)
        assert double.counts()["largest cudaHostRegister"] == PIECE
        double.reset_counts()
        for step in range(3):
            checkpoints.save(step, model).wait()
        counts = double.counts()
    assert (counts["cudaHostRegister"], counts["pageable downloads"], counts["waits"]) == (0, 0, 3)
    assert double.pinned_bytes() == 0


@on_double
def test_later_slots_are_pinned_between_saves_and_replaced_ones_are_unpinned(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"w": torch.ones(1 << 16, device="cuda")}).wait()
        await_pinned(checkpoints)
        for step in (1, 2):
            checkpoints.save(step, {"w": torch.ones(1 << 20, device="cuda")}).wait()
        await_pinned(checkpoints)


@on_double
def test_a_state_on_the_host_costs_no_pinning_and_no_wait(tmp_path):
    for is_initialized in (False, True):
        double.reset_counts()
        with stoker.Checkpointer(tmp_path) as checkpoints:
            state = {"w": torch.ones(4), "rng": stoker.RngState()}
            checkpoints.restore(state)
            checkpoints.save(int(is_initialized), state)
        counts = double.counts()
        assert not (counts["waits"] + counts["cudaHostRegister"] if is_initialized else counts)
        torch.ones(1, device="cuda")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("pieces", [0, 3])
@on_double
@small_pieces
def test_a_refusal_to_pin_costs_no_step_even_as_an_error(tmp_path, overlap, pieces):
    model = awkward_weights()
    checkpoints = overlapping(tmp_path, model) if overlap else stoker.Checkpointer(tmp_path)
    with double.refusing("cudaHostRegister", after=pieces), checkpoints:
        warnings.filterwarnings("error", "CUDA could not pin")
        with pytest.raises(RuntimeWarning, match="out of memory"):
            checkpoints.save(0, model)
        checkpoints.restore(other := awkward_weights())
        checkpoints.save(1, model)
    assert bool(double.counts()["pinned downloads"]) == bool(pieces)
    assert double.library().cudaGetLastError() == 0
    assert_same(other.state_dict(), model.state_dict())


def use_up_the_gpu():
    """Takes what PyTorch has cached. Call it while cudaMalloc is refused."""
    torch.cuda.synchronize()
    taken = []
    for size in (2 << 20, 1 << 20, 1 << 15, 512):
        try:
            while True:
                taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            pass
    return taken


@pytest.mark.parametrize("how", ["at once", "overlap", "overlap after the fingerprints", "no slot"])
@on_double
def test_a_full_gpu_costs_no_step(stack, tmp_path, how):
    model, other = awkward_weights(), awkward_weights()
    if how == "no slot":
        stack.configure('[stager]\nmemory_budget = "64KiB"\n')
    checkpoints = (
        overlapping(tmp_path, model) if "overlap" in how else stoker.Checkpointer(tmp_path)
    )
    may_copy, finish = threading.Event(), Staging._finish
    with mock.patch.object(Staging, "_finish", lambda *given: may_copy.wait() and finish(*given)):
        if "after" in how:
            checkpoints.save(0, model)
        with double.refusing("cudaMalloc"), checkpoints:
            taken = use_up_the_gpu()
            double.reset_counts()
            may_copy.set()
            if "after" not in how:
                checkpoints.save(0, model)
            checkpoints.restore(other)
            assert (how == "no slot") == (not slots_of(checkpoints))
    assert double.counts()["errors"]
    del taken
    assert_same(other.state_dict(), model.state_dict())


def save_replicas(rank, directory, differ):
    torch.cuda.set_device(rank)
    torch.manual_seed(rank if differ else 0)
    own = torch.rand(300, 301).cuda().t()
    mesh = init_device_mesh("cuda", (2,))
    state = {"w": DTensor.from_local(own.clone(), mesh, [Replicate()])}
    with stoker.Checkpointer(directory) as checkpoints:
        with double.refusing(*["cudaMalloc"] * rank):
            taken = use_up_the_gpu() if rank else []
            checkpoints.save(0, state).wait()
        taken.clear()
        state["w"].to_local().zero_()
        checkpoints.restore(state)
    return torch.equal(state["w"].to_local(), own)


@pytest.mark.parametrize("differ", [False, True])
def test_replicas_are_compared_although_one_ranks_gpu_is_full(tmp_path, differ):
    assert run_job_on_double(2, save_replicas, tmp_path, differ, backend="nccl") == [True, True]
    stored = sum(file.stat().st_size for file in tmp_path.glob("step-*/*"))
    assert stored // (300 * 301 * 4) == 1 + differ


@pytest.mark.parametrize("overlap", [False, True])
@on_double
@mock.patch.object(copies, "SLICE_BYTES", 1 << 20)
def test_a_strided_tensor_moves_in_bounded_slices(tmp_path, overlap):
    model = nn.ParameterDict({"w": torch.rand(2048, 2048).cuda().t()})
    expected, before = model["w"].cpu(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with overlapping(tmp_path, model) if overlap else stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, model).wait()
        model["w"].data.zero_()
        checkpoints.restore(model)
    assert torch.cuda.max_memory_allocated() - before < 3 << 20
    assert torch.equal(model["w"].cpu(), expected)


@on_double
def test_with_overlap_a_save_waits_for_nothing_and_the_next_step_for_the_copy(tmp_path):
    model = awkward_weights()
    optim = torch.optim.SGD([model["plain"]], lr=1)
    model["plain"].grad = torch.ones_like(model["plain"])
    state = nn.ParameterDict({"plain": model["plain"]})
    expected = copy.deepcopy(state.state_dict())
    with stoker.Checkpointer(tmp_path, overlap=optim) as checkpoints:
        checkpoints.save(0, state).wait()
        double.reset_counts()
        with double.holding_other_threads():
            checkpoints.save(1, state)
            assert double.counts()["main waits"] == 0
            eventually(double.held_threads)
            # A step that did not wait would be over long before this lets the copy go on.
            threading.Timer(0.3, double.release_other_threads).start()
            optim.step()
            torch.cuda.synchronize()
    assert_same(restored(tmp_path, {}), dict(expected))


@on_double
@mock.patch.object(device_digest, "PIECE_BYTES", 1 << 16)
def test_a_write_that_is_undone_fails_the_save_and_leaves_no_copy_in_flight(tmp_path):
    model = nn.ParameterDict({"w": torch.ones(1 << 16, device="cuda")})
    weight, digest_on_host = model["w"].data, device_digest.digest_on_host

    def undo_and_digest(runs):
        weight.fill_(1)
        return digest_on_host(runs)

    with overlapping(tmp_path, model) as checkpoints:
        checkpoints.save(0, model).wait()
        with mock.patch.object(device_digest, "digest_on_host", undo_and_digest):
            with double.holding_other_threads():
                handle = checkpoints.save(1, model)
                weight.fill_(2)
                torch.cuda.current_stream().synchronize()
            with pytest.raises(stoker.InvalidArgument, match="w changed"):
                handle.wait()
    # The double aborts if a slot is unpinned under a copy.
    assert weight.eq(1).all()


@on_double
@small_pieces
def test_pinning_and_overlapped_copies_do_not_spoil_a_graphs_capture(tmp_path):
    model, counter = awkward_weights(), torch.zeros(1, device="cuda")
    capturing, start = threading.Event(), threads.start

    def start_during_capture(work):
        return start(lambda: capturing.wait() and work())

    def capture_until(condition):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            counter.add_(1)
            capturing.set()
            condition()
        capturing.clear()
        graph.replay()

    with overlapping(tmp_path, model) as checkpoints:
        with mock.patch.object(threads, "start", start_during_capture):
            checkpoints.restore(model)
            capture_until(lambda: await_pinned(checkpoints))
            handle = checkpoints.save(0, model)
        capture_until(handle.wait)
    assert counter.item() == 2


@pytest.mark.parametrize("overlap", [False, True])
@on_double
def test_no_context_is_made_on_a_gpu_that_the_job_does_not_use(tmp_path, overlap):
    torch.cuda.set_device(1)
    model = awkward_weights()
    state = {"model": model, "pinned": torch.ones(4).pin_memory(), "rng": stoker.RngState()}
    with overlapping(tmp_path, model) if overlap else stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state)
        checkpoints.save(0, state)
        checkpoints.restore(state)
    assert [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)] == [False, True]


def may_place_memory():
    """Whether the kernel has NUMA, and no sandbox refuses an empty call of `mbind`."""
    return ctypes.CDLL(None).syscall(237, *[ctypes.c_long(0)] * 6) == 0


@pytest.mark.skipif(not may_place_memory(), reason="this machine does not allow mbind")
@pytest.mark.parametrize("reserves", [False, True])
@pytest.mark.parametrize(("node", "policy"), [(0, "prefer:0"), (-1, "default"), (900, "default")])
@on_double
def test_slots_are_on_the_memory_node_of_their_gpu(tmp_path, reserves, node, policy):
    (gpu := tmp_path / "0000:1b:00.0").mkdir()
    (gpu / "numa_node").write_text(f"{node}\n")
    numa._PCI_DEVICES = tmp_path
    state = {"w": torch.ones(1 << 20, device="cuda:1")}
    with stoker.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.restore(state) if reserves else checkpoints.save(0, state)
        await_pinned(checkpoints)
        maps = Path("/proc/self/numa_maps").read_text().splitlines()
    assert [line.split()[1] for line in maps if "stoker-slot" in line] == [policy] * 2
