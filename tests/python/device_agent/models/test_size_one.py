"""Code that is compiled for dynamic sizes runs at a size of 1 only where it is right there."""

import json

import pytest
import torch
from support.device import networks
from torch.nn import functional

import stoker
from stoker._model.size_one import axes_that_may_be_one


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(function):
    both = dict.fromkeys([0, 1], torch.export.Dim.AUTO)
    return torch.export.export(Calls(function), (torch.ones(5, 7),), dynamic_shapes=[both])


def resize(x):
    rows = x.sum(1)[:, None, None].expand(-1, 1, 3)
    return functional.interpolate(rows, size=x.shape[1], mode="linear", align_corners=True)


def without_gradient(x):
    with torch.no_grad():  # Export puts this in a nested graph.
        return x[:, :2] * 2


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        pytest.param(lambda x: (x @ x.T).softmax(1).flatten(), [0, 1], id="neither matters"),
        pytest.param(lambda x: x[x > 0].sum() + x[:, -1], [0, 1], id="size from the data"),
        pytest.param(lambda x: x[1] * 2, [1], id="second row"),
        pytest.param(lambda x: x[:, :2].sum(1), [0], id="slice"),
        pytest.param(lambda x: x.squeeze().sum(0), [], id="squeeze"),
        pytest.param(lambda x: x.topk(2, dim=0).values, [1], id="top two"),
        pytest.param(lambda x: x.flatten()[1] * 2, [0], id="either but not both"),
        pytest.param(resize, [0], id="resize"),
        pytest.param(without_gradient, [0], id="nested graph"),
    ],
)
def test_an_axis_may_be_one_only_if_no_operator_relies_on_more(function, axes):
    assert axes_that_may_be_one(export(function)) == {"x": axes}


@pytest.mark.full
def test_a_package_runs_at_a_size_of_one_as_in_eager_or_refuses(cpu, tmp_path):
    torch.export.save(export(lambda x: x[:, :2].sum(1)), tmp_path / "program.pt2")
    model, row = cpu.load_model(tmp_path / "program.pt2"), torch.randn(1, 4)
    torch.testing.assert_close(model(row), row[:, :2].sum(1))
    with pytest.raises(stoker.InvalidArgument, match=r"dimension 1 .* right at a size of 1"):
        model(torch.randn(4, 1))


def test_a_package_of_the_first_release_still_runs_at_a_size_of_one(cpu, package, tmp_path):
    def as_release_0_1_0(data):
        notes = json.loads(data)
        del notes["conditions"]
        for argument in notes["arguments"]:
            argument.pop("may_be_one", None)
            argument.pop("written", None)
        return json.dumps(notes)

    older = networks.rewritten(package, tmp_path / "older.pt2", "stoker.json", as_release_0_1_0)
    networks.check(cpu.load_model(older), 1)
