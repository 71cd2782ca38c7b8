"""What the Python client says to someone who is new to it."""

import numpy
import pytest
import torch

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*ulimit -l")

TWICE = "void twice(float* x) { *x *= 2; }"


@pytest.fixture(scope="module")
def cpu():
    with stoker.device("cpu") as device:
        yield device


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("absent.cpp", r"for the file, pass Path\('absent.cpp'\)"),
        ("", "the source of kernel f is empty"),
        ("__global__ void f(float* x) {}", 'cpu:0 does not run CUDA; open "cuda:0"'),
        ("#version 450\nvoid main() {}", 'cpu:0 does not run GLSL; open "vulkan:0"'),
    ],
)
def test_a_source_of_the_wrong_kind(cpu, source, advice):
    with pytest.raises(stoker.Error, match=advice):
        cpu.kernel(source, "f")


def test_an_operator_made_of_source_text():
    with pytest.raises(stoker.InvalidArgument, match=r"what device\.kernel returns, not a str"):
        stoker.custom_op("mistakes::twice", TWICE)


def test_tuning_a_macro_that_nothing_reads(cpu, recwarn):
    x = numpy.ones(1, "float32")
    space = {"FACTOR": [2], "FACTRO": [2]}
    source = "#include <stddef.h>\n" + TWICE.replace("2", "FACTOR")
    stoker.tune(cpu, source, "twice", space=space, arguments=[x], expected={0: 2 * x})
    assert [str(each.message) for each in recwarn if "space" in str(each.message)] == [
        "the source does not use FACTRO, which space varies"
    ]


def test_arguments_in_the_other_order(tmp_path):
    state = {"x": torch.ones(1)}
    with pytest.raises(stoker.InvalidArgument, match="the object comes first"):
        stoker.save(tmp_path / "x.pt", state)
    with (
        stoker.Checkpointer(tmp_path) as checkpoints,
        pytest.raises(stoker.InvalidArgument, match="the step comes first"),
    ):
        checkpoints.save(state, 1)


def test_restoring_the_model_alone(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": torch.ones(1), "optim": torch.ones(1)})
        with pytest.raises(stoker.InvalidArgument, match="pass partial=True"):
            checkpoints.restore({"model": torch.zeros(1)})


def test_an_adapter_looked_for_in_the_package():
    with pytest.raises(AttributeError, match=r"it is in stoker\.huggingface"):
        _ = stoker.Trainer
