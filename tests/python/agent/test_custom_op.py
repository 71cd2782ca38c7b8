import pytest
import torch

import stoker

AXPY = """void axpy(const float* x, float* y, float a, long n) {
  if (n < 0) __builtin_trap();
  for (long i = 0; i < n; ++i) y[i] += a * x[i];
}"""


@pytest.fixture(scope="module")
def device():
    return stoker.device("cpu")


@pytest.fixture(scope="module")
def axpy(device):
    return stoker.custom_op("stoker_test::axpy", device.kernel(AXPY, "axpy"))


def test_operator_passes_opcheck(axpy):
    torch.library.opcheck(axpy, (torch.randn(2, 3), torch.randn(3, 2).T, 2.0, 6))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_operator_compiles_whole_with_changing_shapes(axpy, backend):
    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def function(x):
        y = x.sin()
        axpy(x, y, 3.0, x.numel())
        return y + 1

    for x in (torch.randn(5), torch.randn(9)):
        torch.testing.assert_close(function(x), x.sin() + 3 * x + 1)


def test_views_and_aliases_are_written_back(axpy):
    y = torch.ones(4)
    axpy(torch.ones(2), y[::2], 2.0, 2)
    axpy(y, y, 1.0, 4)
    assert y.tolist() == [6, 2, 6, 2]
    with pytest.raises(stoker.InvalidArgument, match="overlap"):
        axpy(y[:3], y[1:], 1.0, 3)


def test_tensors_in_the_agents_memory_are_not_copied(axpy, device):
    both = torch.from_dlpack(device.tensor(torch.ones(2, 4)))
    allocations = device.memory_stats()["allocations"]
    axpy(both[0], both[1], 2.0, 4)
    assert both.sum(1).tolist() == [4, 12]
    assert device.memory_stats()["allocations"] == allocations


def test_crash_raises_and_leaves_the_tensors_alone(axpy):
    y = torch.ones(2)
    with pytest.raises(stoker.KernelFault):
        axpy(y, y, 1.0, -1)
    with pytest.raises(stoker.InvalidArgument, match="float64"):
        axpy(y.double(), y, 1.0, 2)
    axpy(y, y, 1.0, 2)
    assert y.tolist() == [2, 2]
