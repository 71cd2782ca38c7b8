"""GLSL to SPIR-V through the pool and the cache, which needs no Vulkan driver."""

import json
import shutil
import subprocess

import pytest
from support.private_stack import BIN

SHADER = """#version 450
#include "near.glsl"
layout(binding = 0) buffer X { float x[]; };
void main() { x[0] = FACTOR * SIGN; }
"""


class Folder:
    def __init__(self, stack, path):
        self.stack, self.path, self.env = stack, path, {}

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(text.encode())

    def build(self, *flags, sign=-1, check=True):
        command = ["build", "src/k.comp", "--target", "vulkan", "-I", "first", "-I", "second"]
        command += ["-D", f"SIGN={sign}", "-o", "out.spv", "--json", "--", *flags]
        done = self.stack.cli(*command, cwd=self.path, env=self.env, check=check)
        return json.loads(done.stdout)

    def assembly(self):
        subprocess.run(["spirv-val", self.path / "out.spv"], check=True)
        return subprocess.check_output(["spirv-dis", self.path / "out.spv"], text=True)


@pytest.fixture
def folder(shared_stack, tmp_path, request):
    folder = Folder(shared_stack, tmp_path / "my shäders")
    folder.write("src/k.comp", f"{SHADER}// {request.node.name}")
    folder.write("src/near.glsl", "#include <factor.glsl>")
    folder.write("second/factor.glsl", "#define FACTOR 2.0")
    return folder


def test_a_build_hits_from_anywhere_until_an_input_changes(folder, tmp_path):
    assert folder.build()["origin"] == "pool"
    folder.path = shutil.copytree(folder.path, tmp_path / "elsewhere")
    assert folder.build()["cached"]
    assert "OpConstant %float -2" in folder.assembly()

    folder.write("second/factor.glsl", "#define FACTOR 3.0")
    assert folder.build()["origin"] == "pool"
    assert "OpConstant %float -3" in folder.assembly()
    folder.write("first/factor.glsl", "#define FACTOR 5.0")
    assert folder.build()["origin"] == "pool"
    assert "OpConstant %float -5" in folder.assembly()
    assert folder.build(sign=2)["origin"] == "pool"
    assert "OpConstant %float 10" in folder.assembly()
    assert "Version: 1.3" in folder.assembly()
    assert folder.build("--target-env=vulkan1.2")["origin"] == "pool"
    assert "Version: 1.5" in folder.assembly()


def test_another_compiler_misses(folder, tmp_path):
    assert folder.build()["origin"] == "pool"
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("stoker", "stoker-glsl"):
        shutil.copy(BIN / name, programs)
    command = [programs / "stoker", "build", "src/k.comp", "--target", "vulkan", "-Ifirst"]
    command += ["-Isecond", "-DSIGN=-1", "-o", "out.spv", "--json"]
    assert json.loads(folder.stack.run(*command, cwd=folder.path).stdout)["cached"]
    with (programs / "stoker-glsl").open("ab") as program:
        program.write(b"another release")
    assert json.loads(folder.stack.run(*command, cwd=folder.path).stdout)["origin"] == "pool"


def test_files_from_windows_build_the_same_in_the_pool_and_without_it(folder, tmp_path):
    folder.write("src/k.comp", "\ufeff" + SHADER.replace("\n", "\r\n"))
    folder.write("second/factor.glsl", "\ufeff#define FACTOR \\\r\n 7.0 // no line end")
    assert folder.build()["origin"] == "pool"
    pooled = folder.assembly()
    assert "OpConstant %float -7" in pooled
    folder.env = {"STOKER_HOME": str(tmp_path / "empty"), "STOKER_AUTOSTART": "0"}
    assert folder.build()["origin"] == "local"
    assert folder.assembly() == pooled


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ("\nfloat y = nothing;", 2, "'nothing' : undeclared identifier"),
        ('#include "absent.glsl"', 1, "absent.glsl"),
        ('#include "near.glsl"', 1, "nests too deeply"),
    ],
)
def test_an_error_names_the_users_file_and_line(folder, header, line, message):
    folder.write("src/near.glsl", header)
    first = folder.build(check=False)["diagnostics"][0]
    assert (first["severity"], first["file"], first["line"]) == ("error", "src/near.glsl", line)
    assert message in first["message"]
    assert not (folder.path / "out.spv").exists()


def test_an_absolute_include_is_built_but_not_cached(folder):
    folder.write("src/near.glsl", f'#include "{folder.path}/second/factor.glsl"')
    assert folder.build()["origin"] == "unkeyed"
    assert "OpConstant %float -2" in folder.assembly()


@pytest.mark.parametrize("flag", ["-ffast-math", '-DA=1\n#include "other"'])
def test_an_unknown_option_is_refused(folder, flag):
    assert "is not an option for GLSL" in folder.build(flag, check=False)["reason"]
