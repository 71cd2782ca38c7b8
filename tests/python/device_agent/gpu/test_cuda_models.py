"""Exported models on the suite's host. Building one needs a C++ compiler and CUDA's headers."""

import pytest
import torch

import stoker


def load(device, tmp_path):
    """Returns a small network as a model on the device, an input, and the right output."""
    layers = torch.nn.Linear(36, 64), torch.nn.ReLU(), torch.nn.Softmax(-1)
    net, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(4, 36)
    torch.export.save(torch.export.export(net, (x,)), tmp_path / "net.pt2")
    try:
        return device.load_model(tmp_path / "net.pt2"), x, net(x)
    except stoker.Error as refusal:
        if "this Stoker runs models with torch" in str(refusal):
            pytest.skip(str(refusal))
        raise


def test_the_agent_finds_the_hosts_libtorch(gpus, tmp_path):
    with stoker.device("cpu") as device:
        model, x, expected = load(device, tmp_path)
        torch.testing.assert_close(model(x), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_program_exported_on_a_cpu_runs_on_the_gpu(gpu, tmp_path):
    model, x, expected = load(gpu, tmp_path)
    with pytest.raises(stoker.InvalidArgument, match="is on the CPU"):
        model(x)
    torch.testing.assert_close(model(x.cuda()).cpu(), expected, rtol=1e-3, atol=1e-3)
