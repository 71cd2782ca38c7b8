"""Real torch.compile runs, each in a process with empty local caches, as on a new node."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from private_stack import PrivateStack

SCRIPT = Path(__file__).with_name("compiled_script.py")
RUN_SCRIPT = f"import runpy; runpy.run_path({str(SCRIPT)!r})"


def on_new_node(stack, *command, **environment):
    with tempfile.TemporaryDirectory() as local:
        return stack.run(*command, env={"TORCHINDUCTOR_CACHE_DIR": local, **environment})


def under_stoker(stack, *arguments, **environment):
    """The script's results, and the report of `stoker run`."""
    command = ["stoker", "run", "--json", "--", sys.executable, *(arguments or [SCRIPT])]
    result = on_new_node(stack, *command, **environment)
    return json.loads(result.stdout), json.loads(result.stderr.splitlines()[-1])


def numbers(results):
    return results["loss"], results["gradient"]


def builds(stack):
    return stack.metrics("compile")["stoker_compile_builds_total"]


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    with PrivateStack(tmp_path_factory.mktemp("warm")) as stack:
        stack.results, stack.report = under_stoker(stack, SLOPE="1")
        yield stack


def test_a_cold_run_builds_in_the_pool(warm):
    assert warm.report["graphs"]["hits"] == 0
    assert warm.report["graphs"]["misses"] >= 3
    assert warm.report["kernels"]["built"] >= 3
    assert warm.report["kernels"]["built_locally"] == warm.report["kernels"]["not_cacheable"] == 0


def test_a_new_node_runs_no_compiler(warm):
    before = builds(warm)
    results, report = under_stoker(warm, SLOPE="1")
    assert numbers(results) == numbers(warm.results)
    assert results["autograd_hits"] == 1
    assert report["graphs"]["misses"] == 0
    assert report["kernels"].pop("hits") == warm.report["kernels"]["built"]
    assert set(report["kernels"].values()) == {0}
    assert report["saved_seconds"] > 0
    assert builds(warm) == before


def test_an_edited_gradient_is_not_served_from_the_cache(warm):
    assert warm.results["slope"] == 1
    assert under_stoker(warm, SLOPE="2")[0]["slope"] == 2


def test_one_call_does_the_same_even_after_inductor_is_imported(warm):
    before = builds(warm)
    code = f"import torch._inductor.codecache, stoker; stoker.enable_compile_cache(); {RUN_SCRIPT}"
    hits = warm.metrics("cache")['stoker_cache_lookups_total{result="hit"}']
    results = json.loads(on_new_node(warm, sys.executable, "-c", code).stdout)
    assert numbers(results) == numbers(warm.results)
    assert results["autograd_hits"] == 1
    assert warm.metrics("cache")['stoker_cache_lookups_total{result="hit"}'] > hits + 3
    assert builds(warm) == before


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="needs an x86 vector ISA",
)
def test_a_graph_made_for_another_vector_isa_misses(warm):
    results, report = under_stoker(warm, ATEN_CPU_CAPABILITY="default")
    assert report["graphs"]["hits"] == 0
    assert results["loss"] == pytest.approx(warm.results["loss"])


def test_a_torch_with_other_seams_gets_one_warning_and_right_results(warm):
    code = (
        "import os, torch._inductor.remote_cache as seam, stoker; del seam.RemoteDynamoPGOCache;"
        "stoker.enable_compile_cache();"
        f"assert not seam.RemoteFxGraphCache.backend_override_cls; {RUN_SCRIPT}"
    )
    result = on_new_node(warm, sys.executable, "-c", code)
    assert result.stderr.count("Stoker does not cache graphs") == 1
    assert json.loads(result.stdout)["loss"] == warm.results["loss"]


def test_importing_torch_loads_nothing_heavy(shared_stack):
    code = (
        "import os, sys, torch; print(os.environ.get('CXX'),"
        "'stoker._native' in sys.modules, 'torch._inductor.remote_cache' in sys.modules)"
    )
    switched_on = shared_stack.run(sys.executable, "-c", code, env={"STOKER_TORCH_COMPILE": "1"})
    assert switched_on.stdout == "stoker-c++ False False\n"
    assert (
        shared_stack.run(sys.executable, "-c", code, env={"CXX": "g++"}).stdout
        == "g++ False False\n"
    )


@pytest.mark.full
def test_results_equal_stock_bit_for_bit(warm):
    assert numbers(json.loads(on_new_node(warm, sys.executable, SCRIPT).stdout)) == numbers(
        warm.results
    )


@pytest.mark.full
def test_a_hung_cache_and_pool_leave_the_job_to_build_locally(stack, warm):
    stack.cli("up")
    for daemon in ("cache", "compile"):
        os.kill(stack.pid(daemon), signal.SIGSTOP)
    results, report = under_stoker(stack)
    assert numbers(results) == numbers(warm.results)
    assert report["graphs"]["misses"] == 0 < report["graphs"]["errors"]
    assert report["kernels"]["built_locally"] >= 3
