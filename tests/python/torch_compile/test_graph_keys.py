"""What Stoker adds to a graph's key, and what it refuses to key. No compiler runs."""

import pytest
import torch

from stoker._compile import _graph_key


def additions(device="cpu"):
    graph = torch.fx.symbolic_trace(lambda x: x + 1)
    return _graph_key.additions(graph, [torch.ones(1, device=device)], lambda: "avx2")


@pytest.mark.parametrize(
    ("target", "name", "value"),
    [
        (torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends.mkldnn, "enabled", False),
    ],
)
def test_a_back_ends_setting_changes_the_key(target, name, value):
    before, old = additions(), getattr(target, name)
    setattr(target, name, value)
    try:
        assert additions() != before
    finally:
        setattr(target, name, old)


def test_the_choice_of_attention_kernel_and_autocast_change_the_key():
    before = additions()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert additions() != before
    with torch.autocast("cpu"):
        assert additions() != before


def test_a_graph_off_the_cpu_is_keyed_by_tritons_variables_and_not_by_the_isa(monkeypatch):
    before = additions("meta")
    assert "vector ISA" not in before
    monkeypatch.setenv("TRITON_CACHE_DIR", "/anywhere")
    assert additions("meta") == before
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert additions("meta") != before


def test_a_tensor_subclass_from_outside_torch_is_code_that_no_key_sees():
    class Quantized(torch.Tensor):
        pass

    graph = torch.fx.symbolic_trace(lambda x: x + 1)
    assert _graph_key.unseen_python(graph, [torch.nn.Parameter(torch.ones(1))]) is None
    assert "Quantized" in _graph_key.unseen_python(graph, [torch.ones(1).as_subclass(Quantized)])
