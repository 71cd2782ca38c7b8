"""The double of the CUDA runtime shows the mistakes that the other tests here rely on it to."""

import threading

import pytest
import torch
from support.cuda_runtime import double
from support.cuda_runtime.launch import on_double
from torch import nn


@on_double
def test_work_happens_only_once_something_waits_for_it():
    source, host = torch.ones(4, device="cuda"), torch.zeros(4).pin_memory()
    torch.cuda.synchronize()
    source.add_(1)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        host.copy_(source, non_blocking=True)
        assert host.tolist() == [0] * 4
        side.synchronize()
        assert host.tolist() == [1] * 4
        side.wait_stream(torch.cuda.default_stream())
        assert source.tolist() == [2] * 4


@on_double
def test_a_model_trains_as_on_the_host():
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).to(device)
        optim = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.randn(4, 8).to(device)).pow(3).sum().backward()
            optim.step()
        return [weight.cpu() for weight in model.parameters()]

    torch.testing.assert_close(train("cuda:1"), train("cpu"))


@on_double
def test_a_copy_may_not_run_over_the_edge_of_a_pinned_range():
    host, runtime = torch.zeros(8192, dtype=torch.uint8), torch.cuda.cudart()
    with double.refusing("cudaHostRegister", after=2):
        starts = [host.data_ptr() + at for at in (0, 2048, 4096)]
        assert [int(runtime.cudaHostRegister(start, 2048, 0)) for start in starts] == [0, 0, 2]
    assert double.library().cudaGetLastError() == 2
    host[:2048].cuda()
    assert double.counts()["pinned uploads"] == 1
    with pytest.raises(RuntimeError, match="invalid argument"):
        host[:4096].cuda()


@on_double
def test_a_graph_replays_and_another_threads_pinning_spoils_its_capture():
    tensor, host = torch.zeros(4, device="cuda"), torch.zeros(4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor.add_(1)
    graph.replay()
    graph.replay()
    assert tensor.tolist() == [2] * 4
    pin = threading.Thread(
        target=torch.cuda.cudart().cudaHostRegister, args=(host.data_ptr(), 4, 0)
    )
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        pin.start()
        pin.join()
