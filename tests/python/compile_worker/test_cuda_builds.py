"""NVRTC needs no GPU, so these run wherever PyPI's torch is installed."""

import json
import re
import struct

import pytest
from support.compile.cxx_project import Project
from support.private_stack import BIN

KERNEL = """#include <cuda_fp16.h>
#include <factor.h>
template <class T> __global__ void scale(T* x) { x[threadIdx.x] *= T(FACTOR * SIGN); }
"""


@pytest.fixture
def project(shared_stack, tmp_path):
    files = {"k.cu": KERNEL, "inc/factor.h": "#define FACTOR 2"}
    return Project(shared_stack, tmp_path / "my pröject", files)


def build(project, target, check=True):
    command = ["build", "k.cu", "--target", target, "-I", "inc", "-D", "SIGN=-1", "-o", "out"]
    result = project.run(BIN / "stoker", *command, "--name", "scale<__half>", "--json", check=check)
    return json.loads(result.stdout)


def architecture_of(cubin):
    assert struct.unpack_from("<H", cubin, 18) == (190,)  # EM_CUDA
    (flags,) = struct.unpack_from("<I", cubin, 48)
    return (flags >> 8 if cubin[8] >= 8 else flags) & 0xFF


def test_a_second_process_hits_until_a_header_or_the_target_changes(project):
    first = build(project, "sm_90")
    cubin = (project.folder / "out").read_bytes()
    assert first["origin"] == "pool", first
    assert architecture_of(cubin) == 90
    assert first["lowered_names"]["scale<__half>"].encode() in cubin

    second = build(project, "SM_90")
    assert second["cached"]
    assert second["lowered_names"] == first["lowered_names"]
    assert (project.folder / "out").read_bytes() == cubin

    project.write({"inc/factor.h": "#define FACTOR 3"})
    assert not build(project, "sm_90")["cached"]
    assert (project.folder / "out").read_bytes() != cubin
    assert not build(project, "sm_80")["cached"]
    assert architecture_of((project.folder / "out").read_bytes()) == 80


def test_a_local_build_gives_the_same_ptx(project, tmp_path):
    assert build(project, "compute_80")["origin"] == "pool"
    ptx = (project.folder / "out").read_text()
    assert ".target sm_80" in ptx
    project.env |= {"STOKER_HOME": str(tmp_path / "empty"), "STOKER_AUTOSTART": "0"}
    assert build(project, "compute_80")["origin"] == "local"
    assert (project.folder / "out").read_text() == ptx


@pytest.mark.parametrize(
    "expression", ["PASTE(__TI, ME__)", "PASTE(__DA, TE__)", "TEXT(PASTE(__TI, ME__))"]
)
def test_a_time_made_by_pasting_is_never_cached(project, expression):
    macros = "#define PASTE(a, b) a##b\n#define QUOTE(x) #x\n#define TEXT(x) QUOTE(x)\n"
    project.write({"k.cu": f"{macros}__device__ char now[] = {expression};\n{KERNEL}"})
    assert [build(project, "compute_80")["origin"] for _ in range(2)] == ["local", "local"]
    values = re.search(r"now\[\d+\] = \{(.*)\}", (project.folder / "out").read_text())[1]
    assert re.search(rb"\d\d:\d\d:\d\d|\d \d{4}", bytes(map(int, values.split(","))))


def test_a_build_does_not_look_for_the_gpu_driver(project, tmp_path):
    project.env |= {"STOKER_HOME": str(tmp_path / "empty"), "STOKER_AUTOSTART": "0"}
    project.env |= {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded")}
    assert build(project, "sm_90")["origin"] == "local"
    loaded = "".join(log.read_text(errors="replace") for log in tmp_path.glob("loaded.*"))
    assert "libnvrtc.so" in loaded
    assert "libcuda.so" not in loaded


def test_errors_have_their_place(project):
    project.write({"inc/factor.h": "\nint broken = nope;\n#define FACTOR 2"})
    first = build(project, "sm_90", check=False)["diagnostics"][0]
    assert (first["severity"], first["file"], first["line"]) == ("error", "inc/factor.h", 2)


def test_an_architecture_that_nvrtc_lacks_is_named(project):
    result = project.run(
        BIN / "stoker", "build", "k.cu", "--target", "sm_11", "-o", "x", check=False
    )
    assert result.returncode == 1
    assert "sm_11" in result.stderr


def test_a_source_with_a_byte_order_mark_and_the_toolkits_templates_is_cached(project):
    source = "\ufeff#include <cuda/std/type_traits>\r\n#include <factor.h>\r\n"
    project.write({"k.cu": source + "__global__ void k(int* x) { *x = FACTOR; }\r\n"})
    command = ["build", "k.cu", "--target", "sm_90", "-o", "out", "--json", "--", "-I", "inc"]
    report = json.loads(project.run(BIN / "stoker", *command).stdout)
    assert report["origin"] == "pool", report


STANDARD_HEADERS = """assert ctype errno float inttypes limits math stdarg stdbool stddef stdint
stdio stdlib string time"""
USES_THEM = r"""#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda/std/limits>
#include <cuda/std/cstdint>
struct Pair { uint8_t a; std::int64_t b; };
template <class T> using Limits = cuda::std::numeric_limits<T>;
static_assert(offsetof(Pair, b) == 8 && INT_MIN == Limits<int>::min());
static_assert(INT64_MIN == Limits<int64_t>::min() && SIZE_MAX == Limits<std::size_t>::max());
static_assert(FLT_MAX == Limits<float>::max() && FLT_MIN == Limits<float>::min());
static_assert(FLT_EPSILON == Limits<float>::epsilon() && DBL_MAX == Limits<double>::max());
static_assert(INFINITY > FLT_MAX && NAN != NAN);
__global__ void k(float* x, uint n) {
  assert(n != 0);
  *x = std::sqrt(*x) + fmaxf(*x, -INFINITY) * M_PI;
  memset(malloc(n), 0, n);
  printf("%d\n", FROM_THE_USER);
}
"""


def test_standard_headers_are_there_and_never_hide_the_users(project):
    includes = "".join(f"#include <{n}.h>\n#include <c{n}>\n" for n in STANDARD_HEADERS.split())
    project.write({"k.cu": includes + USES_THEM, "inc/errno.h": "#define FROM_THE_USER 1"})
    command = ["build", "k.cu", "--target", "compute_90", "-o", "out", "--json", "-I", "inc"]
    reports = [json.loads(project.run(BIN / "stoker", *command).stdout) for _ in range(2)]
    assert [(r["origin"], r["diagnostics"]) for r in reports] == [("pool", []), ("cache", [])]
