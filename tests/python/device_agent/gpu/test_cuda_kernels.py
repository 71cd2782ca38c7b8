"""Binaries, launches, events and graphs on a GPU."""

import time

import numpy as np
import pytest
from support.device.cuda_library import KERNELS, ONE, needs_double, values
from support.private_stack import eventually

import stoker

pytestmark = pytest.mark.usefixtures("gpus")

SCALE = "float*, float, long"


@pytest.fixture
def build(shared_stack, tmp_path):
    def binary(target):
        shared_stack.cli("build", KERNELS, "--target", target, "-o", tmp_path / "out")
        return (tmp_path / "out").read_bytes()

    return binary


def doubled(device, scale):
    x = device.tensor(np.array([1, 2, 3], np.float32))
    scale(x, 2.0, 3, grid=2, block=2)
    return values(x) == [2, 4, 6]


def test_each_axis_of_grid_and_block_arrives(gpu):
    out = gpu.zeros(6, "uint32")
    gpu.kernel(KERNELS, "locate")(out, grid=(2, 3, 4), block=(5, 6, 7))
    assert values(out) == [1, 2, 3, 4, 5, 6]


def test_types_come_from_the_source_of_templates_and_half_precision(gpu):
    x = gpu.zeros(1, "int32")
    gpu.kernel(KERNELS, "store<int>")(x, -7, **ONE)
    assert values(x) == [-7]
    source = """#include <cuda_bf16.h>
    namespace ops { __global__ void cast(const __half* __restrict__, __nv_bfloat16*, bool) {} }
    """
    assert gpu.kernel(source, "ops::cast").parameters == ["const float16*", "bfloat16*", "bool"]


def test_a_struct_and_an_enum_arrive_in_a_launch_and_in_a_graph(gpu):
    box = np.dtype([("depth", "i2"), ("width", "f8"), ("height", "f4")], align=True)
    small, large = np.array([(2, 3, 5), (2, 3, 7)], box)
    volume_of, out = gpu.kernel(KERNELS, "volume_of"), gpu.zeros(1, "float64")
    volume_of(-1, small, out, **ONE)
    assert values(out) == [-30]
    graph = gpu.graph()
    for _ in range(2):
        last = graph.add(volume_of, 1, small, out, **ONE)
    graph.launch()
    graph.set_argument(last, 1, large)
    graph.launch()
    assert values(out) == [42]


ORDINARY = r"""#include <stdint.h>
#include <stdio.h>
#include <iostream>
#include <vector>
#include <cuda_runtime.h>
#define CHECK(call) if (call) exit(1)
int launches = 0;
void launch(float* x);
__global__ void first(float* x, uint32_t n) {
#if __CUDA_ARCH__ == 900
  asm volatile("wgmma.fence.sync.aligned;");
#endif
}
template <class> constexpr int kWidth = 0;
#define SPECIALIZE(type) template <> constexpr int kWidth<type> = 1;
SPECIALIZE(int8_t)
void launch(float* x) {
  first<<<1, 1>>>(x, ++launches);
  CHECK(cudaDeviceSynchronize());
}
namespace ops { __global__ void second(int8_t* y) { static_assert(kWidth<int8_t> == 1); } }
int main() {
  std::vector<float> host(4);
  std::cout << host[0];
}
"""


def test_an_ordinary_file_is_built_once_for_exactly_this_gpu(stack):
    gpu = stoker.device("cuda:0")
    assert gpu.kernel(ORDINARY, "first").parameters == ["float32*", "uint32"]
    assert gpu.kernel(ORDINARY, "ops::second").parameter_names == ["y"]
    assert stack.cli("cache", "ls", "--json").stdout.count('"key"') == 1
    with pytest.raises(stoker.CompileError, match=r'(?s)"half_of" is undefined.*__device__'):
        gpu.kernel("int half_of(int n) { return n / 2; }\n__global__ void k() { half_of(2); }", "k")


def test_constexpr_functions_are_not_left_out_as_host_code(gpu):
    source = """template <class> __host__ __device__ constexpr int width() { return 4; }
    template <> constexpr int width<char>() { return 1; }
    constexpr int kWidth = width<char>();
    template <int> struct Choose { using Type = float; };
    template <> struct Choose<1> { using Type = signed char; };
    __global__ void k(Choose<kWidth>::Type* x) {}
    int main() {}"""
    assert gpu.kernel(source, "k").parameters == ["int8*"]
    source = """__host__ __device__ constexpr int tiles(double) { return 0; }
    static constexpr int tiles(int n) { return (n + 31) / 32; }
    constexpr int kTiles = tiles(33); int on_host;
    template <int> struct Choose { using Type = float; };
    template <> struct Choose<2> { using Type = signed char; };
    __global__ void k(Choose<kTiles>::Type* x) {}"""
    for text in source.replace("int on_host;", ""), source:
        assert gpu.kernel(text, "k").parameters == ["int8*"]


@pytest.mark.parametrize("beside", ["using Type = Choose<1>::Type;", "const int kWidth = 1;"])
def test_what_shares_a_line_with_host_code_is_not_left_out(gpu, beside):
    kind = "Type" if "Type" in beside else "Choose<kWidth>::Type"
    source = f"""template <int> struct Choose {{ using Type = float; }};
    template <> struct Choose<1> {{ using Type = signed char; }};
    using Type = float;
    const int kWidth = 4;
    namespace ops {{
    int calls; void launch(const float*); {beside}
    __global__ void k({kind}* x) {{}}
    }}"""
    assert gpu.kernel(source, "ops::k").parameters == ["int8*"]


def test_what_only_names_host_code_is_left_out_with_it(gpu):
    source = """#include <iostream>
    #include <malloc.h>
    #include <memory.h>
    using std::cout; using std::endl;
    template <class T> __global__ void k(T* x) {}
    template <class T> void launch(T* x) { k<<<1, 1>>>(x); }
    template void launch<float>(float*);
    template void launch(double*);
    template <> void launch<int>(int*) { cout << "no"; }"""
    assert gpu.kernel(source, "k<float>").parameters == ["float32*"]
    source += """
    #define BOTH __host__ __device__
    template <class T> BOTH T most() { return 1; }
    template <> BOTH int most<int>() { return std::absent<int>(); }"""
    with pytest.raises(stoker.CompileError, match="absent"):
        gpu.kernel(source, "k<float>")


def test_what_the_last_kernel_prints_reaches_the_agents_log(gpu, shared_stack):
    gpu.kernel(KERNELS, "greet")(**ONE)
    gpu.synchronize()
    eventually(lambda: "hello from the GPU" in shared_stack.log("agent"))


def test_what_the_kernel_cannot_take_is_refused_before_launch(gpu):
    bounded, x = gpu.kernel(KERNELS, "bounded"), gpu.zeros(128, "int32")
    with pytest.raises(stoker.InvalidArgument, match="needs a grid and a block"):
        bounded(x)
    with pytest.raises(stoker.InvalidArgument, match="this kernel can have 128"):
        bounded(x, grid=1, block=256)
    with pytest.raises(stoker.InvalidArgument, match=r"it can have \d+") as refusal:
        bounded(x, grid=1, block=128, shared_bytes=1 << 20)
    most = int(str(refusal.value).split()[-1])
    assert most > 48 << 10
    bounded(x, grid=1, block=128, shared_bytes=most)
    assert values(x) == list(range(128))


@pytest.mark.parametrize("target", ["{}", "compute_75", "sm_75,{}", "sm_75,compute_75"])
def test_a_cubin_ptx_or_bundle_built_elsewhere_runs(gpu, build, target):
    assert doubled(gpu, gpu.kernel(build(target.format(gpu.target)), "scale", signature=SCALE))


def test_a_binary_that_does_not_fit_is_refused_and_the_executor_carries_on(gpu, build):
    cubin = build(gpu.target)
    for binary, name, signature, reason in [
        (build("sm_120" if gpu.target == "sm_75" else "sm_75"), "scale", SCALE, "driver supports"),
        (cubin[: len(cubin) // 2], "scale", SCALE, "truncated"),
        (b"no kernel", "scale", SCALE, "CUDA_ERROR"),
        (cubin, "absent", SCALE, "no __global__ function absent"),
        (cubin, "scale", "float*, float", r"take \(8, 4, 8\) bytes.* take \(8, 4\)"),
        (cubin, "scale", "float*, double, long", r"take \(8, 8, 8\)"),
    ]:
        with pytest.raises(stoker.InvalidArgument, match=reason):
            gpu.kernel(binary, name, signature=signature)
    assert doubled(gpu, gpu.kernel(cubin, "scale", signature=SCALE))


@needs_double
def test_a_gpu_newer_than_the_compiler_gets_ptx():
    with stoker.device("cuda:2") as device:
        assert device.target == "sm_990"
        assert doubled(device, device.kernel(KERNELS, "scale"))


@needs_double
def test_a_toolkit_newer_than_the_driver_names_both_versions_and_the_way_out(stack):
    stack.cli("up", env={"CUDA_DOUBLE_VERSION": "12040"})
    reason = r"supports CUDA 12\.4.* built by CUDA 13\..*STOKER_NVRTC .* CUDA 12\.4 or older"
    with pytest.raises(stoker.InvalidArgument, match=reason):
        stoker.device("cuda:0").kernel(KERNELS, "scale")


def test_elapsed_time_is_the_kernels_even_after_the_clock_has_moved_on(gpu):
    spin, store = gpu.kernel(KERNELS, "spin"), gpu.kernel(KERNELS, "store<int>")
    stream, opener, gate = gpu.default_stream, gpu.stream(), gpu.zeros(1, "int32")
    opener.record().synchronize()
    for seconds in (1.1, 0.05):
        gate.zero()
        earliest = time.monotonic()
        start = stream.record()
        start.synchronize()
        spin(gate, **ONE)
        end = stream.record()
        time.sleep(seconds)
        assert not end.query()
        store(gate, 1, **ONE, stream=opener)
        assert seconds * 0.99 < end.elapsed_since(start) < (time.monotonic() - earliest) * 1.01


def test_a_long_graph_runs_in_order_and_queued_launches_keep_their_arguments(gpu):
    store, scale = gpu.kernel(KERNELS, "store<int>"), gpu.kernel(KERNELS, "scale")
    last, x = gpu.zeros(1, "int32"), gpu.tensor(np.ones(1, np.float32))
    graph = gpu.graph()
    first = graph.add(scale, x, 2.0, 1, **ONE)
    for i in range(300):
        graph.add(store, last, i, **ONE)
    for factor in (2.0, 3.0, 5.0, 5.0):
        graph.set_argument(first, 1, factor)
        graph.launch()
    assert (values(x), values(last)) == ([150], [299])

    del graph, store
    assert doubled(gpu, gpu.kernel(KERNELS, "scale"))


@needs_double
def test_a_graph_is_instantiated_once_updated_in_place_and_rebuilt_after_a_fault(
    double_folder, stack
):
    device = stoker.device("cuda:0")
    store, x = device.kernel(KERNELS, "store<int>"), device.zeros(1, "int32")
    graph = device.graph()
    graph.add(store, x, 1, **ONE)
    graph.add(store, x, 2, **ONE)
    calls = double_folder / "calls"
    calls.touch()

    def launch_as_one():
        """A client that is held up between nodes has them launched one by one."""
        before = calls.read_text()

        def launched():
            graph.launch()
            device.synchronize()
            return calls.read_text().removeprefix(before).split()

        return eventually(launched)

    assert launch_as_one() == ["cuGraphInstantiate", "cuGraphLaunch"]
    assert launch_as_one() == ["cuGraphLaunch"]
    graph.set_argument(1, 1, 7)
    assert launch_as_one() == ["cuGraphExecKernelNodeSetParams", "cuGraphLaunch"]
    assert values(x) == [7]

    graph.set_argument(1, 0, None)
    with pytest.raises(stoker.KernelFault, match="store<int>"):
        launch_as_one()
    graph.set_argument(1, 0, x)
    assert launch_as_one() == ["cuGraphInstantiate", "cuGraphLaunch"]


def test_tuning_passes_over_a_wrong_and_a_refused_block(gpu):
    x = np.ones(512, np.float32)
    tuning = stoker.tune(
        gpu,
        KERNELS,
        "scale",
        space={"THREADS": [128, 256, 2048]},
        arguments=[x, 2.0, 512],
        expected={0: x * 2},
        grid=2,
        block=lambda variant: variant["THREADS"],
    )
    assert [trial.outcome for trial in tuning.trials] == ["wrong", "ok", "refused"]
    assert tuning.launch == {"grid": 2, "block": 256}
