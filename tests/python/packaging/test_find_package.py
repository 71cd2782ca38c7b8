import re
import subprocess

import pytest
from support.hosts.virtual_environment import InstalledStack
from support.install_checks import build_and_run_the_cxx_example
from support.private_stack import REPOSITORY

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it was installed."""
    folder = tmp_path_factory.mktemp("prefix")
    install = ["cmake", "--install", REPOSITORY / "build/release", "--prefix", folder / "first"]
    subprocess.run(install, check=True)
    return (folder / "first").rename(folder / "my préfix")


def test_the_example_builds_and_runs_against_a_prefix(prefix, tmp_path):
    with InstalledStack(tmp_path, prefix / "bin") as stack:
        build_and_run_the_cxx_example(stack.run, f"-DCMAKE_PREFIX_PATH={prefix}")
        assert {program.parent for program in stack.programs_running()} == {prefix / "bin"}
    link = (tmp_path / "build/build.ninja").read_text()
    assert re.findall(r"lib\w+(?=\.so|\.a\b)| -l\w+", link.partition("LINK_LIBRARIES =")[2]) == [
        "libstoker"
    ]


def test_the_headers_are_all_there_and_include_no_other_packages(prefix):
    headers = {f"stoker/{file.name}": file for file in prefix.glob("include/stoker/*")}
    assert {"stoker/result.h", "stoker/backend.h", "stoker/device.h"} <= set(headers)
    for name, file in headers.items():
        for included in re.findall(r'^#\s*include [<"](.*)[>"]', file.read_text(), re.MULTILINE):
            assert included in headers or re.fullmatch(r"[a-z_]+|std\w+\.h", included), name
    flags = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-I", prefix / "include"]
    for name in headers:
        subprocess.run(
            ["g++", "-std=c++20", *flags, "-include", name, "-xc++", "/dev/null"], check=True
        )
    subprocess.run(["gcc", *flags, "-include", "stoker/backend.h", "-xc", "/dev/null"], check=True)


def test_the_library_exports_nothing_but_its_own_namespace(prefix):
    list_symbols = ["nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols"]
    symbols = subprocess.check_output([*list_symbols, prefix / "lib/libstoker.so"], text=True)
    assert {symbol.partition("::")[0] for symbol in symbols.splitlines()} == {"stoker"}
