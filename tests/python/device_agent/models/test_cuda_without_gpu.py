"""Keeps true what docs/reference/models.md says of where a build stops with no GPU."""

import json
import sys

import pytest
import torch
from support.programs import cuda_without_gpu

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU"),
]


def test_a_fake_export_can_be_inspected_and_is_never_built_with_zeros(shared_stack, tmp_path):
    torch.export.save(cuda_without_gpu.export_with_fake_tensors(), tmp_path / "fake.pt2")
    found = json.loads(shared_stack.cli("model", "inspect", tmp_path / "fake.pt2", "--json").stdout)
    assert (found["device"], found["inputs"][0]["shape"]) == ("cuda", [4, 64])
    for target in "cpu", "sm_90":
        command = ["model", "build", "fake.pt2", "--target", target, "-o", "out.pt2"]
        refused = shared_stack.cli(*command, cwd=tmp_path, check=False)
        assert "it holds no values for 0.weight" in refused.stderr
        assert not (tmp_path / "out.pt2").exists()


def test_a_real_program_needs_the_gpu_that_it_is_built_for(program, shared_stack, tmp_path):
    command = ["model", "build", program, "--target", "sm_90", "-o", tmp_path / "out.pt2"]
    assert "only on a host that has such a GPU" in shared_stack.cli(*command, check=False).stderr


def test_the_pool_builds_its_kernels_and_aotinductor_stops_at_running_them(stack, tmp_path):
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    command = ["run", "--", sys.executable, cuda_without_gpu.__file__]
    plain = stack.cli(*command, env=caches).stdout
    assert plain.startswith("LoweringException") and "no NVIDIA driver" in plain
    described = stack.cli(*command, "--h100", env=caches).stdout
    assert "Failed to run autotuning code block" in described and "driver" in described
    assert any(b"sm_90" in ptx.read_bytes() for ptx in tmp_path.rglob("*.ptx"))
    assert "triton/" in stack.cli("cache", "ls").stdout
