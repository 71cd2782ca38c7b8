"""Every kind of tensor comes back exactly, into a template or without one."""

import pytest
import torch
from support.checkpoint.exactness import assert_same, plain_dtypes, random_bits, round_trip
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import stoker

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_every_dtype_keeps_its_bits(tmp_path):
    saved = {str(dtype): random_bits((3, 4), dtype) for dtype in plain_dtypes()}
    saved |= {f"{name} strided": tensor.t() for name, tensor in saved.items()}
    assert_same(round_trip(tmp_path, saved, {}), saved)

    template = {name: random_bits(t.shape, t.dtype) for name, t in saved.items()}
    before = dict(template)
    assert_same(round_trip(tmp_path, saved, template), saved)
    assert all(template[name] is before[name] for name in saved)


def odd_layouts():
    return {
        "transposed": torch.randn(3, 5).t(),
        "stepped": torch.randn(6, 8)[1::2, ::3],
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.randn(1, 4).expand(3, 4),
        "windows": torch.randn(10).unfold(0, 4, 2),
        "empty": torch.empty(0, 3),
        "scalar": torch.randn(()),
        "conjugated": torch.randn(4, dtype=torch.complex64).conj(),
        "negated": torch.randn(4, dtype=torch.complex64).conj().imag,
    }


def test_strides_survive_without_a_template(tmp_path):
    saved = odd_layouts()
    restored = round_trip(tmp_path, saved, {})
    assert_same(restored, saved)
    assert [t.stride() for t in restored.values()] == [t.stride() for t in saved.values()]


def test_a_template_keeps_its_own_strides(tmp_path):
    saved = odd_layouts()
    assert_same(round_trip(tmp_path, saved, odd_layouts()), saved)
    plain = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in saved.items()}
    assert_same(round_trip(tmp_path, saved, plain), saved)
    assert all(tensor.is_contiguous() for tensor in plain.values())


def test_restoring_into_a_column_leaves_its_neighbours(tmp_path):
    matrix = torch.zeros(3, 3)
    saved = {"a": torch.ones(3), "b": torch.full((3,), 2.0)}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, saved).wait()
        checkpoints.restore({"a": matrix[:, 0], "b": matrix[:, 2]})
    assert matrix.tolist() == [[1, 0, 2]] * 3


def special_tensors(density):
    matrix = torch.randn(4, 6) * (torch.rand(4, 6) < density)
    scales, zeros = torch.rand(4) + 0.1, torch.randint(5, (4,))
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    return {
        "coo": matrix.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[0, 0, 2]], torch.randn(3), (4,)),
        "hybrid": matrix.to_sparse(1),
        "csr": matrix.to_sparse_csr(),
        "csc": matrix.to_sparse_csc(),
        "bsr": matrix.to_sparse_bsr((2, 2)),
        "bsc": matrix.to_sparse_bsc((2, 2)),
        "qint8": torch.quantize_per_tensor(matrix, density / 7, 3, torch.qint8),
        "qint32": torch.quantize_per_tensor(matrix, density / 7, 3, torch.qint32),
        "quint4x2": torch.quantize_per_tensor(matrix, density, 3, torch.quint4x2),
        "per channel": torch.quantize_per_channel(matrix, scales, zeros, 0, torch.quint8),
        "nested": torch.nested.nested_tensor(rows),
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
        "meta": torch.empty(2, 3, device="meta"),
    }


@pytest.mark.parametrize("template", [dict, lambda: special_tensors(0.2)], ids=["new", "in place"])
def test_sparse_quantized_and_nested_tensors_come_back(tmp_path, template):
    saved = special_tensors(0.7)
    restored = round_trip(tmp_path, saved, template())
    assert_same(restored, saved)
    assert not restored["uncoalesced"].is_coalesced()
    assert restored["coo"].is_coalesced()


def test_a_sparse_parameter_is_filled_in_place(tmp_path):
    saved, model = nn.Module(), nn.Module()
    saved.weight = nn.Parameter(torch.eye(3).to_sparse())
    model.weight = weight = nn.Parameter(torch.zeros(3, 3).to_sparse())
    round_trip(tmp_path, {"model": saved}, {"model": model})
    assert model.weight is weight
    assert torch.equal(weight.detach().to_dense(), torch.eye(3))


def test_a_quantized_model_gives_the_same_output(tmp_path):
    def build():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))

    saved, model, x = build(), build(), torch.randn(2, 4)
    round_trip(tmp_path, {"model": saved}, {"model": model})
    assert torch.equal(model(x), saved(x))


class Scaled(torch.Tensor):
    """A wrapper with a null data pointer, and without the flattening protocol."""

    @staticmethod
    def __new__(cls, codes, scale, scheme):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale, scheme):
        self.codes, self.scale, self.scheme = codes, scale, scheme

    def __repr__(self):
        return "Scaled"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Tagged(torch.Tensor):
    pass


def subclasses(label):
    tagged = torch.randn(3).as_subclass(Tagged)
    tagged.label = label
    return {
        "scaled": Scaled(torch.randint(99, (2, 3), dtype=torch.int8), torch.rand(()), label),
        "two": TwoTensor(torch.randn(2), torch.randn(2)),
        "tagged": tagged,
    }


@pytest.mark.parametrize("in_place", [True, False])
def test_subclasses_keep_their_type_and_inner_tensors(tmp_path, in_place):
    saved = subclasses("saved")
    template = subclasses("fresh") if in_place else {}
    before = dict(template)
    restored = round_trip(tmp_path, saved, template, weights_only=in_place)
    for name, tensor in saved.items():
        assert type(restored[name]) is type(tensor)
        assert restored[name].shape == tensor.shape
        assert_same(vars(restored[name]), vars(tensor))
        assert not in_place or restored[name] is before[name]
    assert restored["tagged"].tolist() == saved["tagged"].tolist()


def test_a_module_with_a_wrapper_parameter_is_restored(tmp_path):
    def build():
        module = nn.Module()
        module.weight = nn.Parameter(TwoTensor(torch.randn(2), torch.randn(2)))
        return module

    saved = build()
    model = round_trip(tmp_path, {"model": saved}, {"model": build()})["model"]
    assert_same((model.weight.a, model.weight.b), (saved.weight.a, saved.weight.b))


def test_a_wrapper_around_nothing_is_refused_by_key_and_type(tmp_path):
    hollow = Scaled(torch.zeros(2), None, "")
    del hollow.codes
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(stoker.InvalidArgument, match=r"layer\.w is a Scaled"):
            checkpoints.save(0, {"layer": {"w": hollow}})
        checkpoints.save(0, {"w": torch.ones(1)}).wait()


def test_a_tensor_whose_storage_was_freed_is_refused(tmp_path):
    freed = torch.ones(8)[2:]
    freed.untyped_storage().resize_(0)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(stoker.InvalidArgument, match="w has no memory"):
            checkpoints.save(0, {"w": freed})
        checkpoints.save(0, {"w": torch.ones(6)}).wait()
        with pytest.raises(stoker.InvalidArgument, match=r"w: its memory .* freed"):
            checkpoints.restore({"w": freed})


def views(base):
    return {
        "a": base,
        "b": base,
        "transposed": base.t(),
        "row": base[2],
        "raw": base.view(torch.int32),
    }


@pytest.mark.parametrize(
    "template", [dict, lambda: views(torch.zeros(4, 5))], ids=["new", "in place"]
)
def test_names_that_shared_a_storage_still_do(tmp_path, template):
    saved = views(torch.randn(4, 5))
    restored = round_trip(tmp_path, saved, template())
    assert_same(restored, saved)
    assert restored["a"] is restored["b"]
    restored["a"].add_(1)
    assert_same(restored, views(saved["a"] + 1))


def test_shared_names_fill_separate_tensors(tmp_path):
    saved = views(torch.randn(4, 5))
    template = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in saved.items()}
    assert_same(round_trip(tmp_path, saved, template), saved)


def test_identical_views_are_stored_once(tmp_path):
    weight = torch.randn(1 << 18)
    round_trip(tmp_path, {"a": weight, "b": weight, "c": weight.detach()}, {})
    assert (
        sum(file.stat().st_size for file in (tmp_path / "step-0").iterdir()) < 1.2 * weight.nbytes
    )


def test_parameters_and_requires_grad_survive(tmp_path):
    saved = {
        "trained": nn.Parameter(torch.randn(2)),
        "frozen": nn.Parameter(torch.randn(2), requires_grad=False),
        "leaf": torch.randn(2, requires_grad=True),
    }
    restored = round_trip(tmp_path, saved, {})
    assert_same(restored, saved)
    assert [t.requires_grad for t in restored.values()] == [True, False, True]


def test_autograd_notices_that_a_restore_changed_a_tensor(tmp_path):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    round_trip(tmp_path, {"w": torch.zeros(2)}, {"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
