"""PyTorch's own command lines, with CXX=stoker-c++ and nothing else of Stoker's."""

import shutil
import sys

import pytest
from support.compile.cxx_project import Project

INDUCTOR = """
import torch
torch.manual_seed(0)
x = torch.randn(64, 64)
for f in (lambda x: (x.sin() * 2).sum(0), lambda x: x.softmax(1).exp().sum(1)):
    print(torch.compile(f)(x).numpy().tobytes().hex())
"""

EXTENSION = """
import torch
from torch.utils.cpp_extension import load_inline
source = "torch::Tensor twice(torch::Tensor x) { return x * 2; }"
print(load_inline("twice", source, functions=["twice"]).twice(torch.arange(3)).tolist())
"""

AHEAD_OF_TIME = """
import torch
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.randn(2, 4)
package = torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)))
torch.testing.assert_close(torch._inductor.aoti_load_package(package)(x), model(x))
"""


def run_on_new_node(project, script, node, compiler="stoker-c++"):
    """What the script printed, and how its compiles went."""
    project.run_log.unlink(missing_ok=True)
    project.write({"script.py": script})
    project.env |= {
        "CXX": compiler,
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(project.folder / node / "inductor"),
        "TORCH_EXTENSIONS_DIR": str(project.folder / node / "extensions"),
    }
    return project.run(sys.executable, "script.py").stdout, project.results()


@pytest.mark.full
def test_inductors_probes_and_kernels_hit_on_a_new_node(stack, tmp_path):
    project = Project(stack, tmp_path)
    cold, results = run_on_new_node(project, INDUCTOR, "first")
    assert len(results) >= 2
    assert set(results) == {"built"}
    assert stack.metrics("compile")["stoker_compile_precompiled_builds_total"] >= 1
    assert run_on_new_node(project, INDUCTOR, "second") == (cold, ["hit"] * len(results))


@pytest.mark.full
def test_inductors_results_are_stocks_bit_for_bit(stack, tmp_path):
    project = Project(stack, tmp_path)
    stock, _ = run_on_new_node(project, INDUCTOR, "stock", compiler="g++")
    assert run_on_new_node(project, INDUCTOR, "ours")[0] == stock


@pytest.mark.full
def test_a_cpp_extension_is_compiled_and_linked_once(stack, tmp_path):
    project = Project(stack, tmp_path)
    assert run_on_new_node(project, EXTENSION, "first") == ("[0, 2, 4]\n", ["built"] * 2)
    assert run_on_new_node(project, EXTENSION, "second") == ("[0, 2, 4]\n", ["hit"] * 2)


@pytest.mark.full
def test_aot_inductor_builds_once(stack, tmp_path):
    project = Project(stack, tmp_path)
    # It writes its cache folder's path into the sources, so both nodes have the same one.
    _, first = run_on_new_node(project, AHEAD_OF_TIME, "node")
    shutil.rmtree(tmp_path / "node")
    _, second = run_on_new_node(project, AHEAD_OF_TIME, "node")
    assert first.count("built") >= 3
    assert second.count("hit") == first.count("built")
