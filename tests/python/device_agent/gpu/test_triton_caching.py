"""Triton kernels from the pool and the cache, launched on real hardware."""

import json
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HAND_WRITTEN = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 1024)], key=["n"])
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) * 2, at < n)

x = torch.randn(5000, device="cuda")
y = torch.empty_like(x)
double[lambda meta: (triton.cdiv(5000, meta["BLOCK"]),)](x, y, 5000)
assert torch.equal(y, x * 2)
"""

GENERATED = """
import torch

def loss(x):
    return (x.sin() * 2).softmax(-1).square().sum()

if __name__ == "__main__":
    x = torch.randn(64, 1000, device="cuda", requires_grad=True)
    ours, eager = (torch.autograd.grad(f(x), x) for f in (torch.compile(loss), loss))
    torch.testing.assert_close(ours, eager)
"""


def run_on_a_new_node(stack, script, node):
    local = {"TRITON_CACHE_DIR": str(node / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(node)}
    errors = stack.cli("run", "--json", "--", sys.executable, script, env=local).stderr
    assert "Stoker" not in errors
    return json.loads(errors.splitlines()[-1])


@pytest.mark.parametrize("text", [HAND_WRITTEN, GENERATED], ids=["hand_written", "generated"])
def test_a_new_node_builds_nothing_and_gets_right_results(stack, tmp_path, text):
    script = tmp_path / "script.py"
    script.write_text(text)
    first = run_on_a_new_node(stack, script, tmp_path / "first")
    assert first["kernels"]["built"] + first["kernels"]["built_locally"] >= 2, first
    second = run_on_a_new_node(stack, script, tmp_path / "second")
    hits = second["kernels"].pop("hits") + second["graphs"]["hits"]
    assert hits > 0, second
    assert not any(second["kernels"].values()), second
    assert second["graphs"]["misses"] == second["graphs"]["errors"] == 0, second
