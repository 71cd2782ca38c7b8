import ctypes
import json
import os
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from support.device.networks import NET, check, inputs
from support.private_stack import descendants, eventually

import stoker


@pytest.mark.parametrize("batch", [1, 2, 16])
def test_a_package_matches_eager_across_its_range(model, batch):
    assert type(model) is stoker.Model
    check(model, batch)


def test_the_package_has_an_operator_that_falls_back_to_aten(package):
    with zipfile.ZipFile(package) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".wrapper.json"))
        assert b"linalg_matrix_exp" in archive.read(name)


class OnCuda:
    """Host memory, whose DLPack capsule says that it is on cuda:0."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        capsule = self.tensor.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor")
        ctypes.c_int32.from_address(pointer + 8).value = 2
        return capsule


ROW = torch.zeros(2, dtype=torch.int64)
IMAGE = torch.zeros(2, 36, 8, 8)
WRONG = {
    "channels": (
        (IMAGE[:, :9].clone(), ROW),
        r"image .* \S*\[2, 9, 8, 8\]: dimension 1 must be 36",
    ),
    "dtype": ((IMAGE.double(), ROW), r"image is float32.* given float64"),
    "stride": ((IMAGE.transpose(2, 3), ROW), r"strides \(2304, 64, 8, 1\).*\(2304, 64, 1, 8\)"),
    "device": ((OnCuda(IMAGE), ROW), "image is on cuda:0, and the model is on cpu:0"),
    "rank": ((IMAGE[0], ROW), r"given float32\[36, 8, 8\]"),
    "above its range": (inputs(17), r"\(1 to 16\).*dimension 0 is out of range"),
    "below its range": (inputs(0), "dimension 0 is out of range"),
    "sizes that differ": ((IMAGE, inputs(3)[1]), "to agree with the other sizes"),
    "count": ((IMAGE,), "must hold 2 values, not 1"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_input_is_refused_before_launch_and_the_next_call_works(cpu, model, case):
    given, message = WRONG[case]
    before = cpu.memory_stats()["allocations"]
    with pytest.raises(stoker.InvalidArgument, match=message):
        model(*given, scale=2)
    assert cpu.memory_stats()["allocations"] == before, "no input was even copied"
    check(model)


def test_a_value_that_export_fixed_cannot_be_changed(model):
    with pytest.raises(stoker.InvalidArgument, match="scale was fixed at 2, and was given 3"):
        model(*inputs(), scale=3)


@pytest.mark.full
def test_an_error_outside_a_parallel_region_gives_its_cause_and_ends_no_executor(cpu, tmp_path):
    table = torch.nn.Embedding(10, 1).eval()  # A result of one element needs no loop.
    torch.export.save(torch.export.export(table, (torch.tensor([1]),)), tmp_path / "table.pt2")
    model = cpu.load_model(tmp_path / "table.pt2")
    with pytest.raises(stoker.InvalidArgument, match=r"table\.pt2: .*index out of bounds"):
        model(torch.tensor([99]))


def test_an_index_outside_a_table_fails_that_call_alone(model):
    with pytest.raises(stoker.Error, match=r"cannot run .*index out of bounds"):
        model(IMAGE, ROW + 10, scale=2)
    check(model)


def test_results_are_the_devices_own_tensors_unless_given_pytorchs(cpu, model):
    image, row = inputs()
    features = model(cpu.tensor(image), row.numpy(), scale=2)["features"]
    assert type(features) is type(cpu.tensor(row))
    torch.testing.assert_close(torch.from_dlpack(features), NET(image, row)["features"])


def test_an_input_is_read_after_the_launches_of_any_stream(cpu, model):
    source = """#include <unistd.h>
    void late(long* row) { usleep(200000); row[0] = row[1] = 7; }"""
    row = cpu.tensor(ROW)
    cpu.kernel(source, "late")(row, stream=cpu.stream())
    result = model(IMAGE, row, scale=2)
    torch.testing.assert_close(result, NET(IMAGE, ROW + 7), rtol=1e-4, atol=1e-4)


def test_calls_from_more_threads_than_frames_each_get_their_own_result(model):
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda call: check(model, 1 + call % 16), range(96)))


def reserved(stack):
    listed = json.loads(stack.cli("devices", "--json").stdout)["devices"]
    return next(device["reserved_bytes"] for device in listed if device["name"] == "cpu:0")


def test_clients_share_the_weights_even_of_copies_of_a_file(package, stack, tmp_path):
    weights = sum(tensor.nbytes for tensor in NET.parameters())
    devices = [stoker.device("cpu") for _ in range(3)]
    models = []
    for number, device in enumerate(devices):
        (tmp_path / f"{number}.pt2").write_bytes(package.read_bytes())
        models.append(device.load_model(tmp_path / f"{number}.pt2"))
    own = sum(device.memory_stats()["reserved_bytes"] for device in devices)
    assert weights <= reserved(stack) - own < 2 * weights
    devices[0].close()
    check(models[1])


def test_a_model_outlives_its_file_and_its_executor(package, stack, tmp_path):
    copy = tmp_path / "copy.pt2"
    copy.write_bytes(package.read_bytes())
    device = stoker.device("cpu")
    model = device.load_model(copy)
    copy.unlink()
    crash = device.kernel("void store(volatile int* x) { *x = 1; }", "store")
    with pytest.raises(stoker.KernelFault):
        crash(None)
        device.synchronize()
    check(model)

    for pid in descendants(stack.pid("agent")):
        os.kill(pid, signal.SIGKILL)
    eventually(
        lambda: json.loads(stack.cli("devices", "--json").stdout)["devices"][0]["faults"] > 1
    )
    try:
        check(model)
    except stoker.KernelFault:
        check(model)


def test_the_command_line_inspects_and_runs(program, package, shared_stack, tmp_path):
    for file, kind in (program, "program"), (package, "package"):
        found = json.loads(shared_stack.cli("model", "inspect", file, "--json").stdout)
        image, row = found["inputs"]
        assert (found["kind"], found["device"], found["torch"]) == (kind, "cpu", torch.__version__)
        assert (image["name"], image["dtype"], image["shape"][1:]) == (
            "image",
            "float32",
            [36, 8, 8],
        )
        assert (row["shape"][0]["min"], row["shape"][0]["max"]) == (1, 16)
        padding = found["weight_bytes"] - sum(tensor.nbytes for tensor in NET.parameters())
        assert 0 <= padding < 64 * len(list(NET.parameters()))
        assert "(1 to 16), 36, 8, 8]" in shared_stack.cli("model", "inspect", file).stdout

    image, row = inputs(3)
    numpy.save(tmp_path / "image.npy", image)
    numpy.save(tmp_path / "row.npy", row)
    given = ["--input", "image.npy", "--input", "row.npy"]
    shared_stack.cli("model", "run", package, *given, "-o", "out", cwd=tmp_path)
    features = torch.from_numpy(numpy.load(tmp_path / "out/0.npy"))
    torch.testing.assert_close(features, NET(image, row)["features"])
    refused = shared_stack.cli("model", "run", package, *given[:2], cwd=tmp_path, check=False)
    assert refused.returncode != 0 and "it takes 2 tensors" in refused.stderr


@pytest.mark.full
def test_the_command_writes_bfloat16_as_float32(shared_stack, tmp_path):
    class Narrow(torch.nn.Module):
        def forward(self, x):
            return x.bfloat16()

    x = torch.randn(3, 5)
    torch.export.save(torch.export.export(Narrow(), (x,)), tmp_path / "narrow.pt2")
    numpy.save(tmp_path / "x.npy", x)
    shared_stack.cli("model", "run", "narrow.pt2", "--input", "x.npy", "-o", "out", cwd=tmp_path)
    assert torch.equal(torch.from_numpy(numpy.load(tmp_path / "out/0.npy")), x.bfloat16().float())
