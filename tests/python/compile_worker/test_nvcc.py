"""nvcc behind stoker-c++, and behind PyTorch's extensions. No test here needs a GPU."""

import json
import re
import shutil
import sys

import pytest
import torch
from support.compile.cxx_project import Project, source_files_in, value_of

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

KERNEL = '#include "n.h"\n__global__ void k(int* x) { *x = N; }\n'
TWO_ARCHITECTURES = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in (80, 90)]
EVERY_PASS = """
#if __CUDA_ARCH__ == 800
#include {}
#elif __CUDA_ARCH__ == 900
#include {}
#else
#include {}
#endif
__global__ void k(int* x) {{ *x = N; }}
"""


@pytest.fixture
def project(shared_stack, tmp_path):
    return Project(shared_stack, tmp_path / "my pröject")


def nvcc(project, *arguments):
    """Runs the command through Stoker, and returns how it was built."""
    project.cxx("nvcc", *arguments)
    return project.results()[-1]


def key_of(project, *arguments):
    return project.cxx("--stoker-key", "nvcc", "-c", "k.cu", *arguments).stdout.split()[0]


def link(project, *objects):
    project.run("nvcc", "-arch=sm_90", "-shared", *objects, "-o", "k.so")
    return project.folder / "k.so"


@pytest.mark.parametrize("flags", [[], ["-lineinfo"]], ids=["plain", "with lines"])
def test_device_code_is_the_real_compilers_bit_for_bit(project, flags):
    project.write({"src/k.cu": KERNEL, "inc/n.h": "#define N (M + __float2int_rn(sinf(*x)))"})
    command = [
        "-ptx",
        "src/k.cu",
        f"-I{project.folder}/inc",
        "-D",
        "M=7",
        "-arch",
        "sm_90a",
        *flags,
    ]
    assert [nvcc(project, *command) for _ in range(2)] == ["built", "hit"]
    project.run("nvcc", *command, "-o", "real.ptx")
    assert (project.folder / "k.ptx").read_text() == (project.folder / "real.ptx").read_text()


@pytest.mark.parametrize("spelling", ["<{}.h>", "NAME({})"], ids=["by name", "by a macro"])
def test_a_header_of_any_pass_is_in_the_key(project, spelling):
    passes = ["sm80", "sm90", "host"]
    source = "#define NAME(x) <x.h>\n" + EVERY_PASS.format(*map(spelling.format, passes))
    project.write({"k.cu": source} | {f"inc/{name}.h": "#define N 1" for name in passes})
    keys = {key_of(project, "-Iinc", *TWO_ARCHITECTURES)}
    for name in passes:
        project.write({f"inc/{name}.h": "#define N 2"})
        keys.add(key_of(project, "-Iinc", *TWO_ARCHITECTURES))
    assert len(keys) == 4


def test_architectures_flags_variables_and_the_host_compiler_are_in_the_key(project):
    project.write({"k.cu": KERNEL, "n.h": "#define N 1", "options": '-O2 -I"a b"'})
    other_gcc = project.patched_compiler("other")
    commands = [[], ["-arch=sm_80"], ["-arch=sm_90"], TWO_ARCHITECTURES, ["--use_fast_math"]]
    commands += [["-Xcompiler", "-O1"], ["-Xptxas", "-O1"], ["--options-file", "options"]]
    commands += [["-legacy-launch-seq"]]  # It looks like -l with the name of a library.
    commands += [["-ccbin", "g++"], ["-ccbin", other_gcc]]
    keys = [key_of(project, *command) for command in commands]
    project.write({"options": '-O3 -I"a b"'})
    keys.append(key_of(project, "--options-file", "options"))
    for variable in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CPATH"):
        project.env[variable] = "-DX"
        keys.append(key_of(project))
    assert len(set(keys)) == len(keys)
    assert key_of(project, "-ccbin", "stoker-c++") == key_of(project, "-ccbin", "g++")


def test_each_program_of_the_toolkit_is_in_the_key(project):
    plan = project.run("nvcc", "--dryrun", "-c", "k.cu").stderr
    real = project.folder / plan.partition("_HERE_=")[2].partition("\n")[0]
    toolkit = project.folder / "toolkit"
    (toolkit / "bin").mkdir(parents=True)
    for entry in [*real.parent.iterdir(), *real.iterdir()]:
        if entry != real:
            (toolkit / entry.relative_to(real.parent)).symlink_to(entry)
    project.write({"k.cu": ""})
    project.env["PATH"] = f"{toolkit}/bin:{project.stack.env['PATH']}"
    keys = {key_of(project)}
    for name in ("fatbinary", "nvcc.profile"):
        (toolkit / "bin" / name).unlink()
        (toolkit / "bin" / name).write_bytes((real / name).read_bytes() + b"\n")
        (toolkit / "bin" / name).chmod(0o755)
        keys.add(key_of(project))
    assert len(keys) == 3


@pytest.mark.parametrize(
    "flags",
    [
        "--keep",
        "-arch=native",
        "-Xcompiler=-I.",
        "-Xcompiler=-fplugin=x",
        "-DN=$HOME",
        "-dlink",
        "other.cu",
        "-Xptxas=-optf,x",
    ],
)
def test_what_cannot_be_keyed_has_no_key(project, flags):
    project.write({"k.cu": ""})
    assert (
        "not cached" in project.cxx("--stoker-key", "nvcc", "-c", "k.cu", flags, check=False).stderr
    )


def test_what_is_not_cached_is_passed_on_and_counted(project):
    project.write({"k.cu": KERNEL, "n.h": "#define N 1"})
    command = ["stoker-c++", "nvcc", "-ptx", "k.cu", "--keep", "-ccbin", "stoker-c++"]
    report = project.run("stoker", "run", "--json", "--", *command).stderr.splitlines()[-1]
    assert json.loads(report)["kernels"]["not_cacheable"] == 1
    assert (project.folder / "k.cpp1.ii").exists()


def test_an_error_has_the_users_path(project):
    project.write({"src/k.cu": KERNEL, "src/n.h": "int x = nope;\n#define N 1"})
    result = project.cxx("nvcc", "-ptx", project.folder / "src/k.cu", check=False)
    assert f"{project.folder}/src/n.h(1): error" in result.stderr
    assert (result.returncode, project.results()) == (1, ["failed"])


def test_the_time_is_never_cached_however_it_is_spelled(project):
    project.write({"k.cu": KERNEL, "n.h": "#define J(a, b) a##b\n#define N J(__TI, ME__)[7]"})
    assert nvcc(project, "-ptx", "k.cu") == "local"


@pytest.mark.parametrize("sandboxed", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_second_checkout_hits_with_its_own_paths(shared_stack, stack, tmp_path, sandboxed):
    files = {"src/k.cu": KERNEL + 'extern "C" long value() { int unused; return n(); }\n'}
    files["inc/n.h"] = "#define N 1\ninline long n() { return 5; }\n"
    for name, result in ("one", "built"), ("sëcond one", "hit"):
        project = Project(shared_stack if sandboxed else stack, tmp_path / name, files)
        if not sandboxed:
            project.script("bin/bwrap", "exit 1")
            project.env["PATH"] = f"{project.folder}/bin:{stack.env['PATH']}"
        source, header = project.folder / "src/k.cu", project.folder / "inc/n.h"
        flags = ["-arch=sm_90", "-g", "--compiler-options", "'-fPIC'", "-MD", "-MF", "k.d"]
        log = project.cxx("nvcc", *flags, f"-I{header.parent}", "-c", source).stderr
        assert project.results() == [result]
        assert f"{source}(3): warning" in log
        assert {source, header} <= project.dependencies("k.d")
        assert {str(source), str(header)} <= source_files_in(link(project, "k.o"))
        assert value_of(project.folder / "k.so") == 5


@pytest.mark.full
@pytest.mark.parametrize("flags", [["-c"], ["-dc"]], ids=["whole", "relocatable"])
def test_files_of_one_name_keep_their_unnamed_namespaces_apart(project, flags):
    source = "#include <n.h>\nint total __attribute__((weak));\n"
    source += (
        "namespace { __global__ void k() {} int add() { return total += N; } int done = add(); }"
    )
    for name, n in ("a", 1), ("b", 20):
        project.write({f"{name}/k.cu": source, f"{name}/inc/n.h": f"#define N {n}"})
        command = ["-arch=sm_90", "-Xcompiler=-fPIC", f"-I{project.folder}/{name}/inc", *flags]
        assert nvcc(project, *command, f"{name}/k.cu", "-o", f"{name}.o") == "built"
    project.write({"value.cpp": 'extern int total; extern "C" long value() { return total; }'})
    project.run("g++", "-fPIC", "-c", "value.cpp")
    assert value_of(link(project, "a.o", "b.o", "value.o")) == 21
    # The rest of such a name may come from the clock, so only this hash keeps them apart for sure.
    symbols = project.run("nm", "a.o", "b.o").stdout
    assert len(set(re.findall("_GLOBAL__N__([0-9a-f]{8})", symbols))) == 2


@pytest.mark.full
def test_the_code_for_two_architectures_is_the_real_compilers_bit_for_bit(project):
    project.write({"k.cu": KERNEL, "n.h": "#define N __CUDA_ARCH_LIST__"})
    flags = ["-c", "k.cu", "-O3", "--threads", "2", "-Xfatbin", "-compress-all", *TWO_ARCHITECTURES]
    assert nvcc(project, *flags, "-o", "ours.o") == "built"
    project.run("nvcc", *flags, "-o", "real.o")
    ours, real = (
        project.run("readelf", "-x", ".nv_fatbin", "-x", ".text", name).stdout
        for name in ("ours.o", "real.o")
    )
    assert ours == real


@pytest.mark.full
def test_cmake_takes_it_as_a_launcher_and_hits_in_a_second_checkout(shared_stack, tmp_path):
    lists = "cmake_minimum_required(VERSION 3.20)\nproject(k CUDA)\nadd_library(k src/k.cu)\n"
    lists += "target_include_directories(k PRIVATE inc)\ntarget_compile_options(k PRIVATE -Wall)\n"
    files = {"CMakeLists.txt": lists, "src/k.cu": KERNEL, "inc/n.h": "#define N 3\n"}
    for name, result in ("one", "built"), ("t w o", "hit"):
        project = Project(shared_stack, tmp_path / name, files)
        settings = ["-DCMAKE_CUDA_COMPILER_LAUNCHER=stoker-c++", "-DCMAKE_CUDA_ARCHITECTURES=90"]
        project.run("cmake", "-Bbuild", "-DCMAKE_BUILD_TYPE=Debug", *settings)
        project.run("cmake", "--build", "build")
        assert project.results() == [result]


@pytest.mark.full
def test_thrust_builds_in_the_pool(project):
    source = "#include <thrust/device_vector.h>\n#include <thrust/fill.h>\n"
    source += "void f(thrust::device_vector<int>& v) { thrust::fill(v.begin(), v.end(), 1); }"
    project.write({"k.cu": source})
    assert [nvcc(project, "-arch=sm_90", "-ptx", "k.cu") for _ in range(2)] == ["built", "hit"]


SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
extension = CUDAExtension("x", ["a.cpp", "k.cu"], include_dirs=["{folder}/inc"])
build = BuildExtension.with_options(use_ninja={ninja})
setup(name="x", version="1", ext_modules=[extension], cmdclass={{"build_ext": build}})
"""

LOAD = """
import torch
from torch.utils.cpp_extension import load
print(load("twice", ["twice.cu"], build_directory=".").twice(torch.arange(3)).tolist())
"""

WITH_TORCH = """
#include <torch/extension.h>
__global__ void k(float* x) { *x *= 2; }
PYBIND11_MODULE(twice, m) { m.def("twice", [](torch::Tensor x) { return x * 2; }); }
"""


def run_job(project, *arguments):
    """Returns what the job printed, and its counts of builds that are not zero."""
    project.env["TORCH_CUDA_ARCH_LIST"] = "9.0"
    done = project.run("stoker", "run", "--json", "--", sys.executable, *arguments, timeout=1200)
    counts = json.loads(done.stderr.splitlines()[-1])["kernels"]
    return done.stdout, {name: count for name, count in counts.items() if count}


needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="needs torch for CUDA")


@needs_cuda_torch
@pytest.mark.parametrize("ninja", [True, pytest.param(False, marks=pytest.mark.full)])
def test_setup_py_compiles_and_links_nothing_in_a_second_checkout(shared_stack, tmp_path, ninja):
    files = {
        "k.cu": f"{KERNEL}// {ninja}\n",
        "inc/n.h": "#define N 1",
        "v.h": f"#define V {ninja:d}",
    }
    files["a.cpp"] = '#include "v.h"\nint f() { return V; }\n'
    for name, result in ("one", "built"), ("two", "hits"):
        project = Project(shared_stack, tmp_path / name, files)
        project.write({"setup.py": SETUP.format(folder=project.folder, ninja=ninja)})
        assert run_job(project, "setup.py", "-q", "build_ext", "--debug")[1] == {result: 3}
        (library,) = project.folder.glob("build/lib*/x*.so")
        assert str(project.folder / "a.cpp") in source_files_in(library)


@needs_cuda_torch
@pytest.mark.full
def test_an_extension_with_torchs_headers_loads_in_a_new_folder_unbuilt(shared_stack, tmp_path):
    for name, result in ("one", "built"), ("two", "hits"):
        project = Project(shared_stack, tmp_path / name, {"twice.cu": WITH_TORCH})
        assert run_job(project, "-c", LOAD) == ("[0, 2, 4]\n", {result: 2})
