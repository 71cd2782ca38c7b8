"""What a build depends on that neither its command nor a scan of its source shows."""

import os
import shutil
import sys

import pytest
from support.compile.cxx_project import SHARED, Project, returning, value_of
from support.private_stack import BIN

PASTE = "#define PASTE(a, b) a##b\n#define QUOTE(x) #x\n#define TEXT(x) QUOTE(x)\n"
LAST_DIGIT_OF_YEAR = "PASTE(__TIME, STAMP__)[23] - '0'"


@pytest.fixture
def project(shared_stack, tmp_path):
    return Project(shared_stack, tmp_path)


@pytest.mark.parametrize(
    ("expression", "flags"),
    [
        (LAST_DIGIT_OF_YEAR, []),
        (LAST_DIGIT_OF_YEAR, ["-w"]),
        ("TEXT(PASTE(__TIME, STAMP__))[24] - '0'", ["-Wno-date-time"]),
    ],
)
def test_a_timestamp_made_by_pasting_is_the_files_own(project, expression, flags):
    project.write({"k.cpp": returning(expression, PASTE)})
    for seconds, digit in (1e9, 1), (1.1e9, 4):  # In 2001 and 2004.
        os.utime(project.folder / "k.cpp", (seconds, seconds))
        assert project.build(*flags) == ("local", digit)


@pytest.mark.parametrize("sandboxed", [True, False])
def test_a_file_that_the_assembler_reads_under_a_hidden_name_is_read_afresh(
    stack, tmp_path, sandboxed
):
    project = Project(stack, tmp_path)
    if not sandboxed:
        project.script("bin/bwrap", "exit 1")
        project.env["PATH"] = f"{tmp_path}/bin:{stack.env['PATH']}"
    assembly = f"""asm(".pushsection .rodata; byte: .inc" "bin \\"{tmp_path}/data\\"; .popsection");
    extern "C" __attribute__((visibility("hidden"))) const char byte;"""
    project.write({"k.cpp": returning("byte", assembly), "plain.cpp": returning(7)})
    for text in "AB":
        project.write({"data": text})
        assert project.build() == ("local", ord(text))
    assert [project.build(source="plain.cpp") for _ in range(2)] == [("built", 7), ("hit", 7)]


@pytest.mark.parametrize(
    ("include", "flags"),
    [
        ("<n.h>", ["-I{}/tree/include", "-isystem", "{}/tree"]),
        ("<n.h>", ["-Itree/include", "-idirafter", "tree"]),
        ('"n.h"', ["-iquote", "tree/include", "-isystem", "tree"]),
        ('"tree/include/n.h"', ["-isystem", "tree/include"]),
        ("<cstddef>", ["-include", "tree/include/n.h", "-isystem", "tree"]),
        ("<include/n.h>", ["-isystem", "tree"]),
    ],
)
def test_mmd_lists_the_headers_that_gcc_lists(project, include, flags):
    project.write({"tree/include/n.h": '#include "m.h"', "tree/include/m.h": "#include <cstddef>"})
    project.write({"k.cpp": returning(1, f"#include {include}")})
    flags = [flag.format(project.folder) for flag in flags]

    def listed(compiler):
        project.run(compiler, "-MMD", "-MF", "k.d", *flags, "-c", "k.cpp")
        words = (project.folder / "k.d").read_text().split()[1:]
        return {(project.folder / word).resolve() for word in words if word != "\\"}

    assert listed(BIN / "stoker-c++") == listed("g++")
    assert project.results()[-1] in ("built", "hit")


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_ccache_in_front_does_not_serve_another_compilers_object(project):
    project.write({"k.cpp": returning("WHO")})
    os.utime(project.folder / "k.cpp", (1e9, 1e9))  # ccache does not trust a file that is new.
    project.env["CCACHE_DIR"] = str(project.folder / "ccache")
    for who in 1, 2:
        project.env["STOKER_CXX"] = project.script(f"g++-{who}", f'exec g++ -DWHO={who} "$@"')
        project.run("ccache", "stoker-c++", "-fPIC", "-c", "k.cpp", "-o", "k.o")
        project.run("g++", *SHARED, "k.o", "-o", "k.so")
        assert value_of(project.folder / "k.so") == who


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_ccache_in_depend_mode_is_refused_since_it_would_store_the_object(project):
    project.write({"k.cpp": returning(1)})
    project.env |= {"CCACHE_DIR": str(project.folder / "ccache"), "CCACHE_DEPEND": "1"}
    result = project.run("ccache", "stoker-c++", "-MD", "-c", "k.cpp", "-o", "k.o", check=False)
    assert result.returncode == 1
    assert "take ccache out of the command" in result.stderr


@pytest.mark.skipif(not shutil.which("sccache"), reason="needs sccache")
def test_sccache_in_front_is_refused(project):
    project.write({"k.cpp": returning(1)})
    project.env["SCCACHE_DIR"] = str(project.folder / "sccache")
    project.env["SCCACHE_SERVER_UDS"] = f"\\x00stoker-test-{os.getpid()}"
    try:
        result = project.run("sccache", "stoker-c++", "-c", "k.cpp", "-o", "k.o", check=False)
    finally:
        project.run("sccache", "--stop-server", check=False)
    assert result.returncode != 0
    assert "take sccache out of the command" in result.stderr


BOTH_LOCAL_CACHES = """
import ctypes
from torch._inductor.codecache import CppCodeCache
from torch.utils.cpp_extension import load
extension = load("who", ["k.cpp"], build_directory=".", is_python_module=False)
kernel = CppCodeCache.load(open("k.cpp").read())
print(ctypes.CDLL(extension).value(), kernel.value())
"""


@pytest.mark.full
def test_pytorchs_local_caches_do_not_serve_another_compilers_object(project):
    project.write({"k.cpp": returning("WHO")})
    project.env["TORCHINDUCTOR_CACHE_DIR"] = str(project.folder / "inductor")
    project.env["CCACHE_DIR"] = str(project.folder / "ccache")
    project.env["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # Or each compiler would build the probes.
    for who in 1, 2:
        project.env["CXX"] = project.script(f"g++-{who}", f'exec g++ -DWHO={who} "$@"')
        result = project.run("stoker", "run", "--", sys.executable, "-c", BOTH_LOCAL_CACHES)
        assert result.stdout == f"{who} {who}\n"
