"""Real torch.compile runs, each in a process with empty local caches, as on a new node."""

import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.compile.nodes import (
    PARTS,
    SCRIPT,
    builds,
    keys,
    misses,
    on_node,
    under_stoker,
)
from support.programs import PROGRAMS

from stoker._native import cache

RUN_TRAINING = f"import runpy, sys; sys.argv[1:] = ['training']; runpy.run_path({str(SCRIPT)!r})"
HIT = {"autograd_hits": 1, "graphs_compiled": 0}


def test_a_cold_run_builds_in_the_pool(warm):
    assert warm.report["graphs"]["hits"] == warm.report["graphs"]["errors"] == 0
    assert warm.report["kernels"]["built"] >= 3
    assert warm.report["kernels"]["built_locally"] == warm.report["kernels"]["not_cacheable"] == 0


def test_a_clean_node_with_an_imported_cache_compiles_nothing(warm, stack):
    stack.cli("cache", "import", warm.bundle)
    results, report = under_stoker(stack, *PARTS, TORCH_COMPILE_JOB_ID="job")
    for part in PARTS[:-1]:
        assert results[part] == warm.results[part]
    assert (results["autograd_hits"], results["graphs_compiled"]) == (3, 0)
    # Two of those hits were under one key.
    assert {"shape guards": "variant 2"} in warm.misses
    assert (warm.results["changing_shapes"], results["changing_shapes"]) == (2, 1)
    assert report["graphs"]["misses"] == 0
    assert report["kernels"].pop("hits") == warm.report["kernels"]["built"]
    assert set(report["kernels"].values()) == {0}
    assert report["saved_seconds"] > 0
    assert builds(stack) == 0


def test_an_edited_gradient_is_served_by_neither_the_local_cache_nor_stoker(warm):
    assert warm.results["custom_gradient"] == 1
    results, _ = under_stoker(warm, "custom_gradient", node=warm.node, SLOPE="2")
    assert results["custom_gradient"] == 2


def test_one_call_does_the_same(warm):
    before = builds(warm)
    code = "import stoker, torch; stoker.enable_compile_cache();" + RUN_TRAINING
    hits = warm.metrics("cache")['stoker_cache_lookups_total{result="hit"}']
    results = json.loads(on_node(warm, sys.executable, "-c", code).stdout)
    assert results == {"training": warm.results["training"], **HIT}
    assert warm.metrics("cache")['stoker_cache_lookups_total{result="hit"}'] > hits + 3
    assert builds(warm) == before


@pytest.mark.full
def test_a_call_after_inductor_is_imported_hits_unless_a_constant_was_changed_before_it(warm):
    def run(change=""):
        code = f"import torch._inductor.codecache as c, stoker; {change}"
        code += "stoker.enable_compile_cache();" + RUN_TRAINING
        return json.loads(on_node(warm, sys.executable, "-c", code).stdout)

    before = builds(warm)
    run()
    assert run() == {"training": warm.results["training"], **HIT}
    assert run("c.LOCK_TIMEOUT += 1;")["autograd_hits"] == 0
    assert builds(warm) == before


def test_a_cached_backward_follows_a_switch_that_is_set_after_the_forward(warm):
    results, _ = under_stoker(warm, "switch_before_backward")
    assert results["switch_before_backward"] == [[0, 1, 0], [1, 0, 1]]
    assert results["autograd_hits"] == 4


def test_a_job_that_retains_its_graph_gets_no_backward_that_overwrites_saved_tensors(warm):
    results, _ = under_stoker(warm, "retained_graph")
    gradients = results["retained_graph"]
    assert gradients["twice, traced again"] == gradients["twice"] == 2 * gradients["once"]
    assert "non-empty donated buffers" in gradients["retained too late"]  # As in a cold compile.
    assert results["autograd_hits"] == 2


@pytest.mark.skipif("avx2" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX2")
def test_a_graph_made_for_another_vector_isa_misses_and_explain_says_so(warm):
    # On the same node, as when hosts share a home: the local cache must miss too.
    results, report = under_stoker(warm, "training", node=warm.node, ATEN_CPU_CAPABILITY="default")
    assert (results["autograd_hits"], results["graphs_compiled"]) == (0, 2)
    assert report["graphs"]["hits"] == 0
    assert results["training"]["loss"] == pytest.approx(warm.results["training"]["loss"])

    assert misses(warm, "torch/")[:3] == [{"machine": "x86_64 DEFAULT", "vector ISA": "none"}] * 3


def test_graphs_that_will_not_load_are_rebuilt_and_then_hit(warm, stack):
    stack.cli("cache", "import", warm.bundle)
    # The autograd entry still hits, and names FX graphs that are of no use.
    for key in keys(stack, "torch/fx-graph/"):
        cache.Client(timeout=60).put(key, b"invalid text", replace=True)
    results, _ = under_stoker(stack, "training")
    assert results["training"] == warm.results["training"]
    assert results["graphs_compiled"] >= 2

    results, _ = under_stoker(stack, "training")
    assert results == {"training": warm.results["training"], **HIT}
    assert builds(stack) == 0


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="the patch does not fit this torch")
def test_the_pieces_of_a_graph_that_is_split_for_ddp_hit_each_by_itself(warm):
    script = PROGRAMS / "split_for_ddp.py"
    results, _ = under_stoker(warm, script=script, GLOO_SOCKET_IFNAME="lo")
    cold, again, edited, traced = results.values()
    assert (cold["hits"], cold["of"]) == (0, 3)
    assert again == cold | {"hits": 3}
    assert 0 < edited["hits"] < 3
    assert traced["hits"] == 0
    assert edited["digest"] == traced["digest"] != cold["digest"]


def test_ranks_build_each_kernel_once_and_finish_though_only_one_is_warm(warm, tmp_path):
    def rank(number):
        arguments = [number, tmp_path / "rendezvous"]
        node = tmp_path / str(number)
        under_stoker(warm, *arguments, script=PROGRAMS / "two_ranks_script.py", node=node)
        return {kernel.name for kernel in node.glob("*/*.main.so")}

    before = builds(warm)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    assert first == second
    assert builds(warm) - before == len(first) > 0


def test_the_first_autotune_winner_is_everyones_on_every_gpu_of_one_model(stack, tmp_path):
    results, _ = under_stoker(stack, tmp_path, script=PROGRAMS / "tuning_script.py")
    assert set(results["plain"]) in ({32}, {64})
    # Coordinate descent starts from one of those two, which must not be taken for its result.
    assert set(results["descent"]) in ({8}, {256})
    assert results["templates"] in (["a"] * 3, ["b"] * 3)
    assert results["models"] == [32, 64]
    assert results["without the file"] == [64]


OTHER_SIGNATURE = """
import stoker, torch
from stoker._patches.import_hook import after_import

def change(module):
    original = module.{function}
    module.{function} = {bind}(lambda *arguments, **named: original(*arguments, **named))

after_import("{module}", change)
stoker.enable_compile_cache()
"""


def run_training_with_changed(warm, module, function, bind=""):
    """Returns its results, and the patches that stood down since a function's signature differs."""
    code = OTHER_SIGNATURE.format(module=module, function=function, bind=bind)
    # The lambda must pass for torch's own code, or the graph would skip the cache for that reason.
    code = f"exec({code!r}, {{'__name__': 'torch'}});" + RUN_TRAINING
    result = on_node(warm, sys.executable, "-W", "always::UserWarning", "-c", code)
    return json.loads(result.stdout), re.findall(r"UserWarning: .* patch (\S+),", result.stderr)


def test_an_optional_patch_stands_down_alone(warm):
    changed = "torch._inductor.codecache", "PersistentCache.lookup"
    results, stood_down = run_training_with_changed(warm, *changed)
    assert stood_down == ["autotune.template_timings"]
    assert results == {"training": warm.results["training"], **HIT}


def test_no_graph_is_shared_without_a_patch_that_keeps_hits_right(warm):
    before = keys(warm, "torch/")
    changed = "torch._inductor.codecache", "FxGraphCache._save_graph", "staticmethod"
    results, stood_down = run_training_with_changed(warm, *changed)
    assert stood_down == ["graphs.stores"]
    assert (results["training"], results["graphs_compiled"]) == (warm.results["training"], 2)
    assert sorted(keys(warm, "torch/")) == sorted(before)


def test_inductor_gets_the_real_compiler_without_a_patch_that_keeps_kernels_right(shared_stack):
    code = OTHER_SIGNATURE.format(module="torch._inductor.codecache", function="write", bind="")
    code += (
        "import torch._inductor.codecache; print(torch._inductor.cpp_builder.get_cpp_compiler())"
    )
    result = shared_stack.run(sys.executable, "-c", code, env={"CXX": "g++"})
    assert result.stdout == "g++\n"
    assert "does not cache Inductor's C++ kernels" in result.stderr


def test_one_variable_turns_it_on_and_importing_torch_loads_nothing_heavy(shared_stack):
    code = (
        "import os, sys, torch; print(os.environ.get('CXX'),"
        "'stoker._native' in sys.modules, 'torch._inductor.remote_cache' in sys.modules)"
    )
    for switch, compiler in [("1", "stoker-c++"), ("0", "g++")]:
        environment = {"STOKER_TORCH_COMPILE": switch, "CXX": "g++"}
        result = shared_stack.run(sys.executable, "-c", code, env=environment)
        assert result.stdout == f"{compiler} False False\n"


@pytest.mark.full
def test_results_equal_stock_bit_for_bit(warm, tmp_path):
    stock = json.loads(on_node(warm, sys.executable, SCRIPT, "training", node=tmp_path).stdout)
    assert stock["training"] == warm.results["training"]

    def sources(node):
        return {file.read_text() for file in node.glob("*/*.main.cpp")}

    assert set() < sources(tmp_path) <= sources(warm.node)


@pytest.mark.full
def test_a_cold_pool_has_a_head_start_on_a_large_graph(warm, stack):
    stack.cli("cache", "import", warm.bundle)  # For the probes.
    results, report = under_stoker(stack, "many_kernels", TORCHINDUCTOR_COMPILE_THREADS="2")
    early, in_all = results["many_kernels"]
    assert early == in_all
    assert report["kernels"]["built"] == builds(stack) == 3
    assert stack.metrics("compile")["stoker_compile_precompiled_builds_total"] == 3


@pytest.mark.full
def test_a_new_node_under_max_autotune_times_nothing(warm):
    first, second = (under_stoker(warm, "tuned_matmul")[0] for _ in range(2))
    assert first["tuned_matmul"]["timed"] == 1
    assert second["tuned_matmul"] == {**first["tuned_matmul"], "timed": 0}


@pytest.mark.full
def test_a_hung_cache_and_pool_leave_the_job_to_build_locally(stack, warm):
    stack.cli("up")
    daemons = [stack.pid("cache"), stack.pid("compile")]
    for daemon in daemons:
        os.kill(daemon, signal.SIGSTOP)
    try:
        results, report = under_stoker(stack, "training", TORCH_COMPILE_JOB_ID="job")
    finally:
        for daemon in daemons:
            os.kill(daemon, signal.SIGCONT)
    assert results["training"] == warm.results["training"]
    assert report["graphs"]["misses"] == 0 < report["graphs"]["errors"]
    assert report["kernels"]["built_locally"] >= 3
