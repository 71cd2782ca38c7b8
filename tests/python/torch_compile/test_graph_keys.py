"""What Stoker adds to a graph's key, and what it refuses to key. No compiler runs."""

import dataclasses
import threading

import pytest
import torch
import torch._inductor.compile_fx

from stoker._compile import constants, graph_key

constants.watch()


def key(*inputs, function=lambda x: x + 1, for_autograd=True):
    graph = torch.fx.symbolic_trace(function)
    inputs = inputs or [torch.ones(1)]
    return graph_key.GraphKey(graph, inputs, lambda: "avx2", for_autograd=for_autograd)


def test_the_choice_of_attention_kernel_and_autocast_change_the_key():
    before = key().digest()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert key().digest() != before
    with torch.autocast("cpu"):
        assert key().digest() != before
    assert key().digest() == before


def test_a_setting_that_is_changed_in_place_changes_the_key(monkeypatch):
    before = key().digest()
    monkeypatch.setitem(torch._inductor.config.post_grad_fusion_options, "batch_linear", {})
    assert key().digest() != before


def test_a_variable_of_inductors_changes_the_key_unless_it_names_a_place(monkeypatch):
    before = key().digest()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/anywhere")
    assert key().digest() == before
    monkeypatch.setenv("TORCHINDUCTOR_FROM_A_LATER_VERSION", "1")
    assert key().digest() != before


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(torch._subclasses.fake_tensor, "CONSTANT_NUMEL_LIMIT", 8),
        lambda patch: patch.setattr(torch._subclasses.FakeTensorMode, "in_kernel_invocation", True),
        lambda patch: patch.setitem(
            torch._prims_common._computation_dtype_map, torch.float16, torch.float64
        ),
    ],
    ids=["of a module", "of a class", "in place"],
)
def test_a_changed_constant_changes_the_key(monkeypatch, change):
    before = key().digest()
    change(monkeypatch)
    assert key().digest() != before
    monkeypatch.undo()
    assert key().digest() == before


def test_what_torch_itself_counts_leaves_the_key_alone(monkeypatch):
    before = key().digest()
    monkeypatch.setattr(torch._inductor.metrics, "generated_kernel_count", 1000)
    monkeypatch.setattr(torch._subclasses.FakeTensorMode, "cache_hits", -1)
    assert key().digest() == before


def test_a_graph_off_the_cpu_is_keyed_by_tritons_variables_and_not_by_the_isa(monkeypatch):
    x = torch.ones(1, device="meta")
    before = key(x)
    assert "vector ISA" not in before.facts
    monkeypatch.setenv("TRITON_CACHE_DIR", "/anywhere")
    assert key(x).digest() == before.digest()
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert key(x).digest() != before.digest()


class Quantized(torch.Tensor):
    def __tensor_flatten__(self):
        return [], self.scheme


@dataclasses.dataclass
class Scheme:
    bits: object


def quantized(bits):
    tensor = torch.ones(1).as_subclass(Quantized)
    tensor.scheme = Scheme(bits)
    return tensor


def test_a_tensor_subclass_from_outside_torch_skips_only_the_autograd_cache():
    assert key(torch.nn.Parameter(torch.ones(1))).why_unsound() is None
    assert "Quantized" in key(quantized(4)).why_unsound()
    assert key(quantized(4), for_autograd=False).why_unsound() is None


def test_a_tag_vouches_for_code_but_not_for_values():
    with torch.compiler.config.patch(cache_key_tag="commit"):
        assert key(quantized(4)).why_unsound() is None
        assert key(quantized(4)).digest() != key(quantized(8)).digest()
        assert "cannot describe a lock" in key(quantized(threading.Lock())).why_unsound()


def test_a_module_in_a_graph_skips_the_autograd_cache():
    network = torch.nn.Sequential(torch.nn.LeakyReLU(0.5))
    assert "LeakyReLU" in key(function=network).why_unsound()


@pytest.mark.parametrize("name", ["load", "save"])
def test_wrapping_what_no_compile_calls_leaves_the_key_alone(monkeypatch, name):
    before = key()
    monkeypatch.setattr(torch, name, lambda *_: None)
    assert (key().digest(), key().why_unsound()) == (before.digest(), None)


def test_frozen_weights_are_keyed_by_their_values_and_by_which_are_tied():
    def digest(first, second):
        graph = torch.fx.Graph()
        graph.output([graph.get_attr("first"), graph.get_attr("second")])
        module = torch.fx.GraphModule({"first": first, "second": second}, graph)
        with torch._inductor.config.patch(freezing=True):
            return graph_key.GraphKey(module, [], lambda: "avx2", for_autograd=False).digest()

    weight = torch.ones(16, 16, dtype=torch.bfloat16)
    edited = weight.clone()
    edited[-1, -1] = 2
    apart = digest(weight, weight.clone())
    assert apart == digest(weight.clone(), weight)
    assert len({apart, digest(weight, weight), digest(weight, edited)}) == 3


def test_the_values_of_a_constant_are_in_the_key_but_not_those_of_a_buffer():
    def digest(value, is_buffer):
        graph = torch.fx.Graph()
        graph.output(graph.get_attr("shift"))
        module = torch.fx.GraphModule({"shift": torch.full([2], value)}, graph)
        if not is_buffer:
            vars(module)["shift"] = module._buffers.pop("shift")
        return graph_key.GraphKey(module, [], lambda: "avx2", for_autograd=True).digest()

    assert digest(1, is_buffer=False) != digest(2, is_buffer=False)
    assert digest(1, is_buffer=True) == digest(2, is_buffer=True)
