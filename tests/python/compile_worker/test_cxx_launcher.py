"""stoker-c++ in front of GCC and Clang, in C and C++."""

import shutil

import pytest
from support.compile.cxx_project import SHARED, Project, returning, value_of

needs_clang = pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
CLANG, CLANG_C = (pytest.param(name, marks=needs_clang) for name in ("clang++", "clang"))


@pytest.fixture
def project(shared_stack, tmp_path):
    return Project(shared_stack, tmp_path / "my pröject")


def build(project, compiler, source, *flags):
    project.cxx(compiler, *SHARED, source, *flags, "-o", "k.so")
    return project.results()[-1], value_of(project.folder / "k.so")


@needs_clang
def test_the_compiler_that_is_named_builds_and_is_in_the_key(project):
    project.write(
        {"k.cpp": returning("N", "#if __clang__\n#define N 2\n#else\n#define N 1\n#endif")}
    )
    project.env["STOKER_CXX"] = "no-such-compiler"
    outcomes = [build(project, compiler, "k.cpp") for compiler in ["g++", "clang++"] * 2]
    assert outcomes == [("built", 1), ("built", 2), ("hit", 1), ("hit", 2)]


def test_a_missing_compiler_is_named_and_stoker_may_be_its_own(project):
    project.write({"k.cpp": returning(3, "// twice behind stoker-c++")})
    result = project.cxx("no-such-compiler", "-c", "k.cpp", check=False)
    assert (result.returncode, "compiler no-such-compiler" in result.stderr) == (1, True)
    assert build(project, "stoker-c++", "k.cpp") == ("built", 3)


@pytest.mark.parametrize("compiler", ["gcc", "g++", CLANG_C, CLANG])
def test_a_c_file_is_in_the_language_that_its_driver_takes_it_for(project, compiler):
    source = '#include <n.h>\n#ifdef __cplusplus\nextern "C"\n#endif\n'
    source += "long value(void) { return N + sizeof 'a'; }"
    project.write({"k.c": source, "c/n.h": "#define N 10", "cxx/n.h": "#define N 20"})
    project.env |= {"C_INCLUDE_PATH": "c", "CPLUS_INCLUDE_PATH": "cxx"}
    wanted = 21 if compiler.endswith("++") else 14
    assert [build(project, compiler, "k.c") for _ in range(2)] == [
        ("built", wanted),
        ("hit", wanted),
    ]


def test_a_c_file_after_x_none_is_c_even_for_the_cxx_driver(project):
    source = "#ifdef __cplusplus\nextern \"C\"\n#endif\nlong value(void) { return sizeof 'a'; }"
    project.write({"k.c": source})
    project.cxx("g++", *SHARED, "-x", "none", "k.c", "-o", "k.so")
    assert value_of(project.folder / "k.so") == 4


@pytest.mark.parametrize(
    ("flags", "decoy", "wanted"),
    [
        (["-fno-hosted"], "unused.h", 0),
        (["-ffreestanding", "-fhosted"], "unused.h", 1),
        ([], "stdc-predef.h", 1),
        (["-iquote", "inc"], "inc/stdc-predef.h", 1),
    ],
)
def test_gccs_implicit_header_is_read_exactly_when_gcc_reads_it(project, flags, decoy, wanted):
    test = "#ifdef _STDC_PREDEF_H\n#define N 1\n#else\n#define N 0\n#endif"
    project.write({"src/k.cpp": returning("N", test), decoy: ""})
    assert build(project, "g++", "src/k.cpp", *flags)[1] == wanted


def test_a_sanitizers_reports_have_the_users_paths(project):
    project.write({"src/k.c": "int next(int n) { return n + 1; }"})
    project.cxx("gcc", "-fsanitize=undefined", "-c", "src/k.c")
    assert "src/k.c" in project.run("strings", "k.o").stdout.splitlines()


@needs_clang
def test_clangs_absolute_paths_in_diagnostics_are_the_users(project):
    project.write({"src/k.c": "void f(void) { int unused; }"})
    log = project.cxx("clang", "-Wall", "-fdiagnostics-absolute-paths", "-c", "src/k.c").stderr
    assert log.startswith(f"{project.folder}/src/k.c:1:")


@pytest.mark.parametrize(
    ("compiler", "source"),
    [
        ("gcc", "k.c"),
        *(
            pytest.param(*each, marks=needs_clang)
            for each in [("clang", "k.c"), ("clang++", "k.cpp")]
        ),
    ],
)
def test_objects_and_libraries_are_the_real_compilers_bit_for_bit(project, compiler, source):
    text = "#include <math.h>\n#include <n.h>\n"
    text += (
        "float f(float* x) { float s = 0; for (int i = 0; i < N; ++i) s += x[i]; return sinf(s); }"
    )
    project.write({source: text, "inc/n.h": "#define N 64"})
    flags = [
        source,
        "-Iinc",
        "-O2",
        "-ffast-math",
        "-march=native",
        "-mno-avx2",
        "-fPIC",
        "-Werror",
    ]
    for mode in (["-c"], ["-shared", "-lm"]):
        project.cxx(compiler, *flags, *mode, "-o", "ours")
        project.run(compiler, *flags, *mode, "-o", "real")
        assert (project.folder / "ours").read_bytes() == (project.folder / "real").read_bytes()
    assert project.results() == ["built", "built"]


@needs_clang
def test_clang_misses_after_an_edit_and_reports_errors_at_the_users_path(project):
    project.write({"k.cpp": returning("N", "#include <clangs.h>"), "b/clangs.h": "#define N 1"})
    assert build(project, "clang++", "k.cpp", "-Ia", "-Ib") == ("built", 1)
    project.write({"a/clangs.h": "#define N 2"})
    assert build(project, "clang++", "k.cpp", "-Ia", "-Ib") == ("built", 2)
    project.write({"a/clangs.h": "int x = nope;"})
    assert (
        "\na/clangs.h:1:9: error"
        in project.cxx("clang++", "-c", "k.cpp", "-Ia", check=False).stderr
    )


@needs_clang
def test_clang_gives_each_copy_of_a_header_its_own_neighbours(project):
    for name, n in ("a", 1), ("b", 20):
        project.write({f"{name}/all.h": '#include "n.h"\n', f"{name}/n.h": f"+ {n}\n"})
    project.write({"k.cpp": returning('0\n#include "a/all.h"\n#include "b/all.h"\n')})
    assert build(project, "clang++", "k.cpp") == ("passed", 21)


@needs_clang
@pytest.mark.parametrize("macro", ["__TI, ME__", "__DA, TE__", "__TIME, STAMP__"])
def test_clang_never_caches_the_time_however_it_is_spelled(project, macro):
    project.write({"k.cpp": returning(f"sizeof J({macro}) > 8", "#define J(a, b) a##b")})
    assert build(project, "clang++", "k.cpp", "-w") == ("local", 1)


@needs_clang
def test_a_file_that_clang_writes_beside_its_output_is_not_lost(project):
    project.write({"k.cpp": returning(1)})
    project.cxx("clang++", "-c", "k.cpp", "-O2", "-foptimization-record-file=notes")
    assert (project.results(), (project.folder / "notes").exists()) == (["local"], True)


@pytest.mark.full
def test_cmake_takes_it_as_a_launcher_and_hits_in_a_second_checkout(shared_stack, tmp_path):
    lists = "cmake_minimum_required(VERSION 3.20)\nproject(k C CXX)\n"
    lists += "add_library(k SHARED src/k.cpp src/c.c)\ntarget_include_directories(k PRIVATE inc)\n"
    files = {"CMakeLists.txt": lists, "inc/n.h": "#define N 2\n"}
    files["src/k.cpp"] = returning("N + c()", '#include <n.h>\nextern "C" int c();')
    files["src/c.c"] = "#include <n.h>\nint c(void) { return 10 * N; }"
    for name, result in ("one", "built"), ("two", "hit"):
        project = Project(shared_stack, tmp_path / name, files)
        launchers = [f"-DCMAKE_{each}_COMPILER_LAUNCHER=stoker-c++" for each in ("C", "CXX")]
        project.run("cmake", "-GNinja", "-Bbuild", "-DCMAKE_BUILD_TYPE=Debug", *launchers)
        project.run("cmake", "--build", "build")
        assert project.results() == [result] * 2
        assert value_of(project.folder / "build/libk.so") == 22
