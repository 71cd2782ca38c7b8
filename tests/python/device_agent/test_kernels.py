import json
import subprocess
import sys

import numpy as np
import pytest
from support.device.agent_probes import SCALE, STORE

import stoker


def test_kernel_changes_memory_that_the_client_shares(cpu):
    scale = cpu.kernel(SCALE, "scale", options=["-O3"])
    source = np.arange(1000, dtype=np.float32)
    x = cpu.tensor(source)
    scale(x, 2.0, 1000)
    shared = np.from_dlpack(x)
    assert (shared == 2 * source).all()
    shared[0] = 5
    scale(x, np.float32(3), np.int64(1))
    cpu.synchronize()
    assert shared[0] == 15


def test_using_a_device_does_not_import_torch():
    script = "import stoker, sys; stoker.device('cpu').zeros(4); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_kernel_is_built_by_the_pool_once(stack):
    for _ in range(2):
        stoker.device("cpu").kernel(SCALE, "scale")
    assert stack.metrics("compile")["stoker_compile_builds_total"] == 1


def test_compile_error_has_file_line_and_message(cpu, tmp_path):
    file = tmp_path / "bröken kernel.cpp"
    file.write_text("void f(float* x) {\n  x[0] = missing;\n}\n")
    with pytest.raises(stoker.CompileError, match=r"bröken kernel\.cpp:2:.*missing.* not declared"):
        cpu.kernel(file, "f")
    with pytest.raises(stoker.CompileError, match=r"^cannot find kernel scael: .* not declared.*$"):
        cpu.kernel(SCALE, "scael")
    with pytest.raises(stoker.CompileError, match=r"kernel\.cpp:1:1: error") as raised:
        cpu.kernel("/ void f() {}", "f")
    assert "stoker_" not in str(raised.value)


def test_source_file_works_as_people_save_it(cpu, tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 3\n")
    file = tmp_path / "my kérnel.c"
    file.write_bytes(
        b'\xef\xbb\xbf#include "factor.h"\r\nvoid f(int* x) { *x = FACTOR; } // caf\xe9'
    )
    x = cpu.zeros(1, np.int32)
    cpu.kernel(file, "f")(x)
    assert np.from_dlpack(x)[0] == 3


def test_plain_c_builds(cpu, tmp_path):
    file = tmp_path / "-plain.c"
    file.write_text(
        "#include <stdlib.h>\nvoid f(int* restrict x) { int* y = calloc(1, 4); *x = *y + 2; }"
    )
    x = cpu.zeros(1, np.int32)
    cpu.kernel(file, "f")(x)
    assert np.from_dlpack(x)[0] == 2


def test_fast_math_kernel_leaves_the_arithmetic_of_others_alone(cpu):
    halve = cpu.kernel("void f(float* x) { *x /= 2; }", "f")
    fast = cpu.kernel(STORE, "store", options=["-ffast-math"])
    # After a fault, kernels are loaded on the thread that launches them.
    fast(None, 1)
    with pytest.raises(stoker.KernelFault):
        cpu.synchronize()
    fast(cpu.zeros(1, "int32"), 1)
    x = cpu.tensor(np.array([2.0**-130], np.float32))
    halve(x)
    assert np.from_dlpack(x)[0] == 2.0**-131


def test_parameter_types_come_from_the_compiler(cpu):
    source = """
    struct Pair { int a, b; };
    using Index = unsigned short;
    namespace ops {
    template <class U> static void f(const U* __restrict__, Pair*, Index, bool, char*) noexcept {}
    }"""
    kernel = cpu.kernel(source, "ops::f<double>", options=["-DT=1", "-DN=2", "-fvisibility=hidden"])
    assert kernel.parameters == ["const float64*", "void*", "uint16", "bool", "void*"]
    assert cpu.kernel(STORE, "store").parameters == ["int32*", "int32"]


@pytest.mark.parametrize(
    ("source", "name", "text"),
    [
        ("int f() { return 1; }", "f", "returns a value"),
        ("struct S { ~S(); }; void f(int, S) {}", "f", "parameter 1"),
        ("struct S { char a[249]; }; void f(int, S) {}", "f", "264 bytes, and the limit is 256"),
        ("void f(float&) {}", "f", "parameter 0"),
        ("void f(" + ",".join(["int"] * 33) + ") {}", "f", "limit is 32"),
        ("void f() {}", "f); int x = (0", "not the name of a function"),
        ('extern "C" void nowhere(); void f() { nowhere(); }', "f", "undefined symbol: nowhere"),
        (b"\x7fELF", "f", "needs signature="),
        (sys.executable, "f", "pass Path"),
        (SCALE, None, "name must be a string"),
    ],
)
def test_unusable_kernel_is_refused_when_it_is_made(cpu, source, name, text):
    with pytest.raises(stoker.InvalidArgument, match=text):
        cpu.kernel(source, name)


def test_kernel_named_like_a_library_function_is_the_one_called(cpu):
    x = cpu.zeros(1, "int32")
    cpu.kernel('extern "C" void sync(int* x) { *x = 4; }', "sync")(x)
    assert np.from_dlpack(x)[0] == 4


def test_new_kernel_never_runs_a_dropped_ones_code(cpu):
    source = "void f(int* x) { *x = VALUE; }"
    x = cpu.zeros(1, "int32")
    for value in (1, 2, 3):
        # Such a library stays loaded for good.
        cpu.kernel(source, "f", options=[f"-DVALUE={value}", "-Wl,-z,nodelete"])(x)
        assert np.from_dlpack(x)[0] == value


def test_variants_do_not_share_the_statics_of_inline_functions_and_templates(cpu):
    source = """inline int& n() { static int v = VALUE; return v; }
    template <int> struct Table { static constexpr int at[2] = {VALUE, -VALUE}; };
    void f(int* x, int i) { x[0] = n()++; x[1] = Table<0>::at[i]; }"""
    x = cpu.zeros(2, "int32")
    variants = {value: cpu.kernel(source, "f", options=[f"-DVALUE={value}"]) for value in (10, 20)}
    for value, variant in variants.items():
        variant(x, 1)
        assert np.from_dlpack(x).tolist() == [value, -value]


def test_precompiled_binary_takes_a_signature(cpu, shared_stack, tmp_path):
    (tmp_path / "scale.cpp").write_text(SCALE)
    binary = tmp_path / "scale.so"
    shared_stack.cli("build", tmp_path / "scale.cpp", "--target", "cpu", "-o", binary)
    x = cpu.tensor(np.ones(2, np.float32))
    cpu.kernel(binary, "scale", signature="float* x, float a, long n")(x, 4, 2)
    assert np.from_dlpack(x).tolist() == [4, 4]
    with pytest.raises(stoker.InvalidArgument, match="undefined symbol: other"):
        cpu.kernel(binary, "other", signature="")
    with pytest.raises(stoker.InvalidArgument, match="cannot load kernel"):
        cpu.kernel(b"not a binary" * 10, "scale", signature="")


def test_openmp_threads_follow_the_config(stack):
    stack.configure("[agent]\nthreads = 3\n")
    cpu = stoker.device("cpu")
    source = "void count(int* n) {\n#pragma omp parallel\n__sync_fetch_and_add(n, 1); }"
    n = cpu.zeros(1, "int32")
    for total in (3, 6):
        cpu.kernel(source, "count")(n)
        assert np.from_dlpack(n)[0] == total


def test_python_values_that_do_not_fit_are_refused(cpu):
    scale = cpu.kernel(SCALE, "scale")
    x = cpu.tensor(np.ones(2, np.float32))
    for arguments, keywords, text in [
        ((np.ones(2, np.float32), 2, 2), {}, r"device\.tensor"),
        ((x, "2", 2), {}, "argument 1 is a str"),
        ((x, 2, 2**70), {}, "does not fit"),
        ((x, 2, 2), {"timeout": float("nan")}, "timeout"),
        ((x, 2, 2), {"timeout": -1}, "timeout"),
        ((x, 2, 2), {"grid": 4}, "takes no grid"),
        ((x, 2, 2), {"grid": (1, 2, 3, 4)}, "one to three"),
        ((x, 2, 2), {"stream": 0}, "stream"),
        ((x, 2), {"n": 2}, "but not n"),
    ]:
        with pytest.raises(stoker.InvalidArgument, match=text):
            scale(*arguments, **keywords)
    scale(x, 2, 2, timeout=float("inf"), grid=None)
    assert np.from_dlpack(x).tolist() == [2, 2]


def test_first_device_that_works_is_taken_and_the_rest_explained():
    device = stoker.device(["tpu", "cpu:7", " CPU "])
    assert device.name == "cpu:0"
    assert "no back end named" in device.passed_over["tpu"]
    assert "no device cpu:7" in device.passed_over["cpu:7"]
    assert stoker.device(f"cpu:{device.uuid}").name == "cpu:0"
    with pytest.raises(stoker.Unavailable, match=r"tpu.*cpu:7"):
        stoker.device(["tpu", "cpu:7"])


def test_devices_command_lists_devices_and_published_tensors(stack):
    stoker.device("cpu").publish("wéights", np.zeros((2, 3), np.float16))
    report = json.loads(stack.cli("devices", "--json").stdout)
    assert (report["devices"][0]["name"], report["devices"][0]["healthy"]) == ("cpu:0", True)
    assert report["published"] == [
        {"name": "wéights", "device": "cpu:0", "dtype": "float16", "shape": [2, 3], "bytes": 12}
    ]
    assert '"wéights": float16[2, 3]' in stack.cli("devices").stdout


def test_streams_and_events_are_pooled(cpu):
    for _ in range(5000):
        event = cpu.stream().record()
    assert event.elapsed_since(event) == 0
    held = [cpu.stream() for _ in range(16)]
    with pytest.raises(stoker.Overloaded, match="16 streams"):
        cpu.stream()
    held.pop()
    cpu.stream().synchronize()


def test_graph_runs_with_changed_arguments(cpu):
    copy = cpu.kernel("void f(const int* x, int a, int* y) { *y = *x + a; }", "f")
    x, y = cpu.zeros(1, "int32"), cpu.zeros(1, "int32")
    graph = cpu.graph()
    middle = graph.temporary(1, "int32")
    first = graph.add(copy, x, 1, middle)
    graph.add(copy, middle, 10, y, timeout=5)
    graph.launch()
    assert np.from_dlpack(y)[0] == 11
    graph.set_argument(first, 1, 5)
    graph.launch()
    assert np.from_dlpack(y)[0] == 15
    with pytest.raises(stoker.InvalidArgument, match="outside its graph"):
        cpu.graph().add(copy, middle, 1, y)


def test_graph_does_not_report_a_fault_twice(cpu):
    x = cpu.zeros(1, "int32")
    graph = cpu.graph()
    node = graph.add(cpu.kernel(STORE, "store"), None, 3)
    graph.launch()
    with pytest.raises(stoker.KernelFault):
        cpu.synchronize()
    graph.set_argument(node, 0, x)
    graph.launch(cpu.stream())
    assert np.from_dlpack(x)[0] == 3


def test_a_c_file_has_the_mathematics_of_c(cpu, tmp_path):
    file = tmp_path / "softplus.c"
    file.write_text(
        "#include <math.h>\n#include <stdlib.h>\n"
        "void f(float* x) { x[0] = log(1 + exp(x[0])); x[1] = abs(x[1]) + isnan(x[1]); }"
    )
    x = cpu.tensor(np.array([100, -2.5], np.float32))
    cpu.kernel(file, "f")(x)
    assert np.from_dlpack(x).tolist() == [100, 2]
    file.write_text("#include <tgmath.h>\nvoid f(float* x) { x[0] = log(1e400L); }")
    cpu.kernel(file, "f")(x)
    assert np.from_dlpack(x)[0] == pytest.approx(400 * np.log(10))


@pytest.mark.parametrize(
    "setting",
    ["_mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON)", "fesetround(FE_UPWARD)"],
    ids=["flush", "round"],
)
@pytest.mark.parametrize("first_thread", [0, 1])
def test_the_floating_point_mode_that_a_kernel_sets_ends_with_it(cpu, setting, first_thread):
    changer = """#include <fenv.h>
    #include <immintrin.h>
    #include <omp.h>
    void set(int first_thread) {
      #pragma omp parallel
      if (omp_get_thread_num() >= first_thread) %s;
    }"""
    source = """
    void use(float* x) {
      #pragma omp parallel for
      for (int i = 0; i < 64; ++i) x[i] *= 0.01f;
    }"""
    start = np.linspace(1e-38, 2e-38, 64, dtype=np.float32)
    x = cpu.tensor(start)
    cpu.kernel(changer % setting, "set")(first_thread)
    cpu.kernel(source, "use")(x)
    assert (np.from_dlpack(x) == start * np.float32(0.01)).all()


@pytest.mark.parametrize("kind", ["std::complex<float>", "float _Complex"])
def test_a_complex_pointer_takes_only_numbers_of_its_width(cpu, kind):
    twice = cpu.kernel(f"#include <complex>\nvoid f({kind}* x) {{ *x *= 2; }}", "f")
    for start in np.array([1 + 3j], np.complex64), np.array([1, 3], np.float32):
        twice(x := cpu.tensor(start))
        assert (np.from_dlpack(x) == 2 * start).all()
    for dtype in np.complex128, np.float64, np.int32:
        with pytest.raises(stoker.InvalidArgument, match=r"is complex64\*"):
            twice(cpu.zeros(2, dtype))


def test_a_kernel_has_the_compilers_warnings_and_no_others(cpu):
    assert cpu.kernel(SCALE, "scale", options=["-Wall", "-Wextra"]).log == ""
    assert "unused variable" in cpu.kernel("void f() { int idle; }", "f", options=["-Wall"]).log


def test_common_mistakes_in_naming_a_kernel_get_a_hint(cpu, shared_stack, tmp_path):
    with pytest.raises(stoker.CompileError, match='as in "fill<float>"'):
        cpu.kernel("template <class T> void fill(T* x) { *x = 1; }", "fill")
    for source, hint in [
        ("void f() {}", 'extern "C"'),
        ('#include <omp.h>\nextern "C" void f() { omp_set_num_threads(1); }', "-fopenmp"),
    ]:
        (tmp_path / "f.cpp").write_text(source)
        shared_stack.cli("build", "f.cpp", "-o", "f.so", cwd=tmp_path)
        with pytest.raises(stoker.InvalidArgument, match=hint):
            cpu.kernel(tmp_path / "f.so", "f", signature="")
