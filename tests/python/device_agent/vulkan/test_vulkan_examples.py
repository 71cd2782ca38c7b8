"""The example shaders against PyTorch, in debug mode, so that none may write outside its result."""

import math
import runpy

import pytest
import torch
from support.private_stack import REPOSITORY
from torch.nn import functional

import stoker

EXAMPLE = runpy.run_path(str(REPOSITORY / "examples/kernels/vulkan/operators.py"))


@pytest.fixture(scope="module")
def ours(validated_stack):
    torch.manual_seed(0)
    with stoker.device("vulkan:0", debug=True) as device:
        yield EXAMPLE["Operators"](device)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4, equal_nan=True)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (32, 16, 48), (37, 19, 531), (3, 5, 0)])
def test_addmm(ours, sizes):
    m, n, k = sizes
    bias, a, b = torch.randn(n), torch.randn(m, k), torch.randn(n, k).T
    assert_close(ours.addmm(bias, a, b, 0.5, -2), torch.addmm(bias, a, b, beta=0.5, alpha=-2))
    assert_close(ours.addmm(bias * math.nan, a, b, beta=0), a @ b)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": (2, 3), "padding": (1, 4)},
        {"dilation": (3, 2), "groups": 2},
        {"groups": 4, "padding": (2, 0)},
    ],
)
def test_conv2d(ours, options):
    x, weight = torch.randn(2, 4, 13, 21), torch.randn(8, 4 // options.get("groups", 1), 3, 5)
    for bias in (torch.randn(8), None):
        expected = functional.conv2d(x, weight, bias, **options)
        assert_close(ours.conv2d(x, weight, bias, **options), expected)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("size", [(14, 22), (17, 41), (7, 11), (3, 1)])
def test_upsample(ours, mode, size):
    x = torch.randn(2, 3, 7, 11)
    expected = functional.interpolate(x, size, mode=mode)
    assert_close(ours.upsample(x, size, bilinear=mode == "bilinear"), expected)


@pytest.mark.parametrize("bounds", [(-0.5, 1), (1, -1), (0, math.inf)])
@pytest.mark.parametrize("count", [0, 5, 1_100_003])
def test_clamp(ours, bounds, count):
    x = torch.randn(count)
    x[:3] = torch.tensor([math.nan, math.inf, -math.inf])[:count]
    assert_close(ours.clamp(x, *bounds), torch.clamp(x, *bounds))


def test_shapes_that_do_not_agree_are_refused(ours):
    ones = torch.ones
    for operator, arguments, options, reason in [
        (ours.addmm, (ones(2), ones(2, 3), ones(2, 2)), {}, r"b must have the shape \(3, 2\)"),
        (ours.addmm, (ones(2, 2), ones(2, 2), ones(2, 2)), {}, "bias must"),
        (ours.conv2d, (ones(1, 4, 5, 5), ones(2, 3, 1, 1)), {}, "weight must"),
        (ours.conv2d, (ones(1, 4, 5, 5), ones(2, 4, 1, 1), ones(3)), {}, "bias must"),
        (ours.conv2d, (ones(1, 4, 5, 5), ones(3, 2, 1, 1)), {"groups": 2}, "2 groups"),
    ]:
        with pytest.raises(ValueError, match=reason):
            operator(*arguments, **options)


def test_the_script_reports_each_operator(validated_stack, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["operators.py"])
    EXAMPLE["main"]()
    assert capsys.readouterr().out.count("of PyTorch") == 4
