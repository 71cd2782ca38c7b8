"""examples/plugin, built outside the tree against the installed package."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.private_stack import BIN, REPOSITORY

import stoker

HEADER = Path(sys.prefix, "include/stoker/backend.h")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = shutil.copytree(REPOSITORY / "examples/plugin", tmp_path_factory.mktemp("v") / "démo")
    options = [f"-DCMAKE_PREFIX_PATH={sys.prefix}", "-DCMAKE_C_FLAGS=-Wall -Werror"]
    subprocess.run(["cmake", "-G", "Ninja", "-B", "build", *options], cwd=folder, check=True)
    subprocess.run(["cmake", "--build", "build"], cwd=folder, check=True)
    return folder


def built_for(project, folder, major, minor):
    """The plug-in, as the header of that version would have made it."""
    header = re.sub(r"(STOKER_ABI_MAJOR) \d+", rf"\1 {major}", HEADER.read_text())
    header = re.sub(r"(STOKER_ABI_MINOR) \d+", rf"\1 {minor}", header)
    if minor == 0:
        header, changes = re.subn(r"/\* Since 1\.1\. \*/[^}]*", "", header)
    else:
        header, changes = re.subn(r"(size_t struct_size;[^}]*)", r"\1 char later[64];", header)
    assert changes >= 3
    (folder / "stoker").mkdir()
    (folder / "stoker/backend.h").write_text(header)
    plugin = folder / "plugin.so"
    build = ["gcc", "-shared", "-fPIC", "-I", folder, project / "backend.c", "-o", plugin]
    subprocess.run(build, check=True)
    return plugin


def test_it_passes_the_conformance_suite(project, shared_stack):
    variables = {
        "STOKER_AGENT_PLUGINS": str(project / "build/libdemo.so"),
        "STOKER_TEST_DEVICE": "demo",
        "STOKER_TEST_BINARY": str(project / "build/libdemo_kernels.so"),
    }
    suite = REPOSITORY / "build/release/bin/conformance_tests"
    report = shared_stack.run(suite, "--gtest_filter=*/demo", env=variables).stdout
    assert int(re.search(r"PASSED  \] (\d+)", report)[1]) >= 12, report
    assert "stoker" not in shared_stack.run("ldd", project / "build/libdemo.so").stdout


@pytest.mark.parametrize("minor", [0, 99])
def test_one_of_an_older_or_newer_minor_version_works(project, stack, tmp_path, minor):
    stack.configure(f"[agent]\nplugins = '{built_for(project, tmp_path, 1, minor)}'")
    with stoker.device("demo") as device:
        kernels = project / "build/libdemo_kernels.so"
        x = device.zeros(3)
        device.kernel(kernels, "fill", signature="float*, float, long")(x, 7, 2)
        assert torch.from_dlpack(x).tolist() == [7, 7, 0]
        with pytest.raises(stoker.InvalidArgument, match="no compiler for demo:0"):
            device.kernel("void f() {}", "f")


@pytest.mark.parametrize("major", [0, 2])
def test_one_of_another_major_version_is_refused_with_both_named(project, stack, tmp_path, major):
    stack.configure(f"[agent]\nplugins = '{built_for(project, tmp_path, major, 3)}'")
    refusal = stack.run(BIN / "stoker-agent", check=False, timeout=60)
    assert refusal.returncode == 1
    assert f"built for back-end ABI {major}.3, and this agent has 1.2" in refusal.stderr


def test_those_installed_beside_the_agent_need_no_config_and_cannot_stop_it(
    project, stack, tmp_path
):
    programs, backends = tmp_path / "bin", tmp_path / "libexec/stoker/backends"
    programs.mkdir()
    backends.mkdir(parents=True)
    for name in ("stoker", "stoker-agent", "stoker-executor"):
        shutil.copy(BIN / name, programs)
    shutil.copy(project / "build/libdemo.so", backends)
    shutil.copy(built_for(project, tmp_path, 2, 0), backends / "a_later_one.so")
    assert "demo:0" in stack.run(programs / "stoker", "devices").stdout
    assert "a_later_one.so was built for back-end ABI 2.0" in stack.log("agent")
