"""A project that is built by absolute paths hits from another folder, and gets its own paths."""

import ctypes
import os
import shutil

import pytest
from support.compile.cxx_project import SHARED, Project, returning, source_files_in, value_of

needs_clang = pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")

FILES = {
    "src/k.cpp": returning("beside() + far()", '#include "b.h"\n#include <lib/far.h>'),
    "src/alone.cpp": "#include <lib/far.h>\nint alone() { int unused; return far(); }\n",
    "src/b.h": "inline int beside() { return 1; }\n",
    "include/lib/far.h": "inline int far() { int idle; return 20; }\n",
    "build/.keep": "",
}


@pytest.fixture
def checkouts(shared_stack, tmp_path, request):
    """Returns a function that writes the files twice. No other test has the same sources."""

    def write(files):
        mark = f"// {request.node.name}\n"
        marked = {name: text + mark * name.endswith(".cpp") for name, text in files.items()}
        return [Project(shared_stack, tmp_path / name, marked) for name in ("one", "a/sëcond one")]

    return write


def build(project, *flags, source="src/k.cpp"):
    project.cxx(*SHARED, project.folder / source, *flags, "-o", "k.so")
    return project.results()[-1], value_of(project.folder / "k.so")


@pytest.mark.parametrize(
    ("compiler", "debug"),
    [("g++", "-g"), ("g++", "-gdwarf-4"), pytest.param("clang++", "-g", marks=needs_clang)],
)
def test_diagnostics_dependencies_and_debug_information_have_its_own_paths(
    checkouts, compiler, debug
):
    for project, result in zip(checkouts(FILES), ["built", "hit"], strict=True):
        root = project.folder
        for name in ("k", "alone"):
            flags = [debug, "-Wall", "-fPIC", f"-I{root}/include", "-MD", "-MF", f"{name}.d"]
            log = project.cxx(compiler, *flags, "-c", root / f"src/{name}.cpp").stderr
            assert f"{root}/include/lib/far.h:1:24: warning" in log
        assert f"{root}/src/alone.cpp:2:19: warning" in log
        assert project.results() == [result] * 2
        own = {root / name for name in ("src/k.cpp", "src/b.h", "include/lib/far.h")}
        assert {path for path in project.dependencies("k.d") if root in path.parents} == own

        project.cxx(compiler, "-shared", "k.o", "alone.o", "-o", "ours.so")
        project.run(compiler, "-shared", "k.o", "alone.o", "-o", "real.so")
        for library in ("ours.so", "real.so"):
            named = source_files_in(root / library)
            if debug == "-gdwarf-4":  # Its paths are padded with slashes.
                named = set(map(os.path.normpath, named))
            assert named == set(map(str, own | {root / "src/alone.cpp"}))
        assert project.results()[-1] == ("built" if debug == "-gdwarf-4" else result)
        assert value_of(root / "ours.so") == 21


def test_a_relative_path_is_under_the_right_working_directory(checkouts):
    for project, result in zip(checkouts(FILES), ["built", "hit"], strict=True):
        assert project.build("-g", "-Iinclude", source="src/k.cpp") == (result, 21)
        assert f"{project.folder}/src/b.h" in source_files_in(project.folder / "k.so")


@pytest.mark.parametrize("folder", ["short", "long/" * 60])
def test_debug_information_that_is_compressed_or_too_long_has_the_real_paths(checkouts, folder):
    flags = ["-g", "-gz"] if folder == "short" else ["-g"]
    for project in checkouts({f"{folder}/k.cpp": returning(1)}):
        source = project.folder / folder / "k.cpp"
        assert build(project, *flags, source=source) == ("built", 1)
        assert source_files_in(project.folder / "k.so") == {str(source)}


def test_a_header_that_differs_misses(checkouts):
    one, two = checkouts(FILES)
    two.write({"include/lib/far.h": "inline int far() { return 30; }\n"})
    assert build(one, f"-I{one.folder}/include") == ("built", 21)
    assert build(two, f"-I{two.folder}/include") == ("built", 31)


def test_folders_that_trade_their_contents_miss(checkouts):
    one, two = checkouts({"src/k.cpp": returning("N", "#include <n.h>")})
    one.write({"a/n.h": "#define N 1", "b/n.h": "#define N 2"})
    two.write({"a/n.h": "#define N 2", "b/n.h": "#define N 1"})
    for project, n in (one, 1), (two, 2):
        assert build(project, f"-I{project.folder}/a", f"-I{project.folder}/b") == ("built", n)


def test_a_header_above_the_sources_folder_is_found_before_one_on_the_path(checkouts):
    files = {"src/k.cpp": returning("N", '#include "../up/n.h"'), "up/n.h": "#define N 1"}
    files |= {"far/include/other.h": "", "far/up/n.h": "#define N 2"}
    for project, result in zip(checkouts(files), ["built", "hit"], strict=True):
        assert build(project, f"-I{project.folder}/far/include") == (result, 1)


def text_of(project):
    function = ctypes.CDLL(project.folder / "k.so").value
    function.restype = ctypes.c_char_p
    return function().decode()


def test_a_header_that_uses_its_own_path_gets_the_full_one(checkouts):
    files = {"src/k.cpp": returning("(long)kHere", '#include "b.h"')}
    files["src/b.h"] = "const char* const kHere = __FILE__;\n"
    for project in checkouts(files):
        assert build(project)[0] == "built"
        assert text_of(project) == f"{project.folder}/src/b.h"


def test_a_message_with_a_file_and_a_line_names_neither_checkout(checkouts):
    files = {"src/k.cpp": returning("(long)AT", '#include "b.h"')}
    files["src/b.h"] = '#define S(x) #x\n#define T(x) S(x)\n#define AT __FILE__ ":" T(__LINE__)\n'
    for project, result in zip(checkouts(files), ["built", "hit"], strict=True):
        assert build(project)[0] == result
        assert text_of(project) == "k.cpp:2"
