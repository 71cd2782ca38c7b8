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


@pytest.mark.parametrize("needs_gradient", [0, 1])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_that_needs_a_gradient_is_refused(axpy, needs_gradient, compiled):
    def function(x, y):
        torch.ops.stoker_test.axpy(x, y, 2.0, 2)

    tensors = [torch.ones(2, requires_grad=i == needs_gradient) * 1 for i in range(2)]
    run = torch.compile(function, backend="aot_eager") if compiled else function
    with pytest.raises(
        Exception, match=f"no gradient, and its argument {needs_gradient} needs one"
    ):
        run(*tensors)
    assert tensors[1].tolist() == [1, 1]
    with torch.no_grad():
        run(*tensors)
    assert tensors[1].tolist() == [3, 3]


def test_a_forward_gradient_is_refused(axpy):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(stoker.InvalidArgument):
        axpy(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)), torch.ones(2), 1, 2)


def test_an_autograd_function_can_supply_the_gradient(axpy):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            y = torch.zeros_like(x)
            axpy(x, y, 3.0, x.numel())
            return y

        @staticmethod
        def backward(_, gradient):
            return Triple.apply(gradient)

    x = torch.ones(2, requires_grad=True)
    Triple.apply(x).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_overwriting_what_autograd_saved_is_noticed(axpy):
    factor = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * factor).sum()
    axpy(factor, factor, 1.0, 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_name_can_be_defined_again(device):
    for _ in range(2):
        again = stoker.custom_op("stoker_test::again", device.kernel(AXPY, "axpy"))
    with pytest.raises(stoker.InvalidArgument, match="no gradient"):
        again(torch.ones(2, requires_grad=True), torch.ones(2), 1.0, 2)


UNQUALIFIED = """template <class T>
void add(T* __restrict__ out, /* read, only */ T* a, T* b, const T* c, int n = 1) {
  while (n--) out[n] = a[n] + b[n] + c[n];
}"""


@pytest.mark.parametrize("mutates", [["out"], [0]])
def test_mutates_names_the_only_tensors_that_are_written(device, mutates):
    add = stoker.custom_op(
        "stoker_test::add", device.kernel(UNQUALIFIED, "add<float>"), mutates=mutates
    )
    out, ones = torch.zeros(3), torch.ones(1).expand(3)  # Copying `ones` back would be an error.
    add(out, ones, ones, ones, 3)
    assert (out.tolist(), ones._version) == ([3, 3, 3], 0)
    torch.library.opcheck(add, (out, torch.randn(3), torch.randn(3), torch.randn(3), 3))

    def around(out):
        before = out + 1
        add(out[1:], ones, ones, ones, 2)
        return before + out

    out = torch.zeros(3)
    result = torch.compile(around, fullgraph=True, backend="aot_eager")(out)
    assert (result.tolist(), out.tolist()) == ([1, 4, 4], [0, 3, 3])


@pytest.mark.parametrize("mutates", [["result"], ["c"], ["n"], [9], [], "out"])
def test_mutates_must_name_pointers_that_can_be_written(device, mutates):
    kernel = device.kernel(UNQUALIFIED, "add<float>")
    with pytest.raises(stoker.InvalidArgument, match=r"only to \['out', 'a', 'b'\]|must list"):
        stoker.custom_op("stoker_test::refused", kernel, mutates=mutates)


GATHER = """void gather(const float* x, float* y, long rows, long columns, long %s) {
  for (long i = 0; i < rows * columns; ++i) y[i] = x[i / columns * %s];
}"""


@pytest.mark.parametrize(
    ("parameters", "index", "count"),
    [("s0, long s1", "s0 + i % columns * s1", 2), ("ldx", "ldx + i % columns", 1)],
)
def test_strides_that_a_dense_copy_lacks_are_refused(device, parameters, index, count):
    kernel = device.kernel(GATHER % (parameters, index), "gather")
    gather = stoker.custom_op(f"stoker_test::gather{count}", kernel)
    x, y = torch.arange(24.0).view(3, 8)[:, :2], torch.zeros(3, 2)
    with pytest.raises(stoker.InvalidArgument, match="strides of its argument 0"):
        gather(x, y, 3, 2, *x.stride()[:count])
    gather(x, y, 3, 2, *y.stride()[:count])
    assert torch.equal(y, x)


def test_sizes_that_equal_a_tensors_strides_are_not_refused(device):
    source = (
        "void copy(const float* x, float* y, long a, long b) { for (a *= b; a--;) y[a] = x[a]; }"
    )
    copy = stoker.custom_op("stoker_test::copy", device.kernel(source, "copy"))
    x, y = torch.rand(4, 4)[:, :1], torch.zeros(4, 1)
    copy(x, y, *x.shape)
    assert torch.equal(y, x)
