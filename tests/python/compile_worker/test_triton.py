"""Triton's back end needs no GPU, so these run wherever PyPI's torch is installed."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest
from support.compile.cxx_project import Project, metric, python_workers
from support.compile.triton_project import build, new_node, project_in, run
from support.private_stack import BIN, descendants, eventually
from support.programs import PROGRAMS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


FILES = """
import sys
from triton.runtime.cache import get_cache_manager
files = get_cache_manager("ab" * 32)
print(files.get_file("seen.autotune.json") is not None)
files.put("", "seen.autotune.json")
print(open(files.put(sys.argv[1], "k.autotune.json", binary=False)).read())
"""


def test_the_pool_builds_stock_tritons_code_once_for_every_node(shared_stack, tmp_path):
    project = project_in(shared_stack, tmp_path / "my pröject", 2.0)
    _, stock = build(project, "scale", "matmul", STOKER_TORCH_COMPILE="0")
    assert stock[0]["target"] == "sm_90a"
    assert build(project, "scale", "matmul") == (["built"] * 2, stock), project.records("triton")
    assert len(python_workers(shared_stack)) == 1

    elsewhere = project_in(shared_stack, tmp_path / "elsewhere", 2.0)
    command = ["run", "--json", "--", sys.executable, "kernels.py", "scale", "matmul"]
    again = shared_stack.cli(*command, cwd=elsewhere.folder, env=new_node(elsewhere))
    assert json.loads(again.stdout) == stock
    assert json.loads(again.stderr.splitlines()[-1])["kernels"]["hits"] == 2


def test_whatever_changes_a_kernel_misses(shared_stack, tmp_path):
    project = project_in(shared_stack, tmp_path, 3.0)
    builds = [
        build(project, "scale"),
        build(project, "scale", ARCH="80"),
        build(project, "scale", DISABLE_PTXAS_OPT="1"),
        build(project, "scale", OPTIONS='{"num_warps": 1}'),
    ]
    assert "num_warps" in shared_stack.cli("cache", "explain").stdout
    # Triton's own key does not see a value in another module.
    builds.append(build(project_in(shared_stack, tmp_path, 5.0), "scale"))
    assert [results for results, _ in builds] == [["built"]] * 5
    assert len({kernels[0]["code"] for _, kernels in builds}) == 5
    assert builds[1][1][0]["target"] == "sm_80"


def test_an_error_is_tritons_own_and_the_next_kernel_builds(shared_stack, tmp_path):
    results, kernels = build(project_in(shared_stack, tmp_path, 7.0), "bad_assembly", "scale")
    assert results == ["local", "built"]
    assert kernels[0]["error"].startswith("PTXASError")


def test_a_build_that_reports_on_itself_stays_here(shared_stack, tmp_path):
    project = project_in(shared_stack, tmp_path, 2.0)
    assert "NVPTX Dump" in run(project, "kernels.py", "scale", NVPTX_ENABLE_DUMP="1")
    assert project.results("triton") == ["passed"]


def test_without_daemons_kernels_are_built_here(stack, tmp_path):
    results, kernels = build(project_in(stack, tmp_path, 2.0), "scale", STOKER_AUTOSTART="0")
    assert (results, kernels[0]["target"]) == (["local"], "sm_90a")


@pytest.mark.full
def test_a_killed_worker_is_replaced_a_limit_is_named_and_idle_workers_go(stack, tmp_path):
    stack.configure('[compile]\njob_time_limit = "8 s"\nwarm_time = "1 s"\n')
    stack.cli("up")
    project = project_in(stack, tmp_path, 2.0)
    client = subprocess.Popen(
        [sys.executable, "kernels.py", "endless", "scale"],
        cwd=tmp_path,
        env=stack.env | new_node(project),
        stdout=subprocess.PIPE,
    )
    eventually(lambda: metric(stack, "builds_total") == 1 and len(python_workers(stack)) == 2)
    os.kill(python_workers(stack)[0], signal.SIGKILL)
    endless, scale = json.loads(client.communicate(timeout=120)[0])
    assert metric(stack, "retries_total") == 1
    assert "time limit of 8 s" in endless["error"]
    assert (project.results("triton"), scale["target"]) == (["failed", "built"], "sm_90a")
    eventually(lambda: metric(stack, "warm_workers") == 0)
    eventually(lambda: not descendants(stack.pid("compile")))


def test_the_first_autotune_result_is_everyones(shared_stack, tmp_path):
    project = Project(shared_stack, tmp_path, {"files.py": FILES})
    assert run(project, "files.py", "first").split() == ["False", "first"]
    assert run(project, "files.py", "second").split() == ["True", "first"]


def test_a_triton_that_the_patches_do_not_fit_is_imported_with_a_warning(shared_stack, tmp_path):
    project = Project(shared_stack, tmp_path, {"triton/__init__.py": ""})
    result = project.run(BIN / "stoker", "run", "--", sys.executable, "-c", "import triton")
    assert result.stderr.count("Stoker does not cache kernels") == 1


def test_a_script_that_imports_neither_pays_for_neither(shared_stack):
    script = "import sys; print({'torch', 'triton', 'stoker._native'} & set(sys.modules))"
    assert shared_stack.cli("run", "--", sys.executable, "-c", script).stdout == "set()\n"


@pytest.mark.full
def test_inductors_kernels_are_built_once_for_every_node_and_gpu(stack, tmp_path):
    project = Project(stack, tmp_path)
    script = PROGRAMS / "inductor_kernels.py"
    first = run(project, script, "0", TORCHINDUCTOR_COMPILE_THREADS="2")
    count = len(first.splitlines())
    assert count >= 2
    assert project.results("triton") == ["built"] * count
    assert run(project, script, "7", TORCHINDUCTOR_COMPILE_THREADS="2") == first
    assert project.results("triton") == ["hit"] * count
