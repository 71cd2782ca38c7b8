"""ONNX models, through the real ONNX Runtime."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from support.private_stack import BIN, REPOSITORY, PrivateStack, descendants, eventually

import stoker

# The package is never imported, since importing it starts its telemetry.
PACKAGE = importlib.util.find_spec("onnxruntime")
pytestmark = pytest.mark.skipif(PACKAGE is None, reason="needs onnxruntime")

WEIGHTS = np.arange(3 * 500, dtype=np.float32).reshape(3, 500) / 100
TABLE = np.arange(10, dtype=np.int64) ** 2
NET = """net (float[batch_size, 3] x, int64[batch_size] rows) => (float[?, 500] y, int64[?] found) {
  product = MatMul(x, weights)
  y = Relu(product)
  found = Gather(table, rows)
}"""
ENDLESS = """endless (int64 turns) => (int64 last) {
  last = Loop(turns, , turns) <body = turn (int64 i, bool go, int64 v) => (bool on, int64 w) {
    on = Identity(go)
    w = Neg(v)
  }>
}"""


def write(file, graph=NET, **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]>\n{graph}')
    for name, value in {"weights": WEIGHTS, "table": TABLE}.items():
        if name in graph:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    onnx.save(model, file, **options)
    return file


def inputs(batch=2):
    return np.random.randn(batch, 3).astype(np.float32), np.arange(batch) % 10


def check(model, batch=2):
    x, rows = inputs(batch)
    y, found = model(x, rows)
    np.testing.assert_allclose(np.from_dlpack(y), np.maximum(x @ WEIGHTS, 0), atol=1e-4)
    assert np.from_dlpack(found).tolist() == TABLE[rows].tolist()


def use_installed_library(stack):
    (library,) = Path(PACKAGE.origin).parent.glob("capi/libonnxruntime.so*")
    stack.configure(f'[agent]\nonnxruntime = "{library}"\n')


@pytest.fixture(scope="module", autouse=True)
def onnx_stack(tmp_path_factory):
    home = tmp_path_factory.mktemp("onnx")
    with pytest.MonkeyPatch.context() as patch, PrivateStack(home) as stack:
        use_installed_library(stack)
        patch.setenv("STOKER_HOME", str(stack.home))
        yield stack


@pytest.fixture
def net(tmp_path):
    return write(tmp_path / "nét work.onnx")


def test_it_runs_at_any_batch_size_from_several_threads(cpu, net):
    model = cpu.load_model(net)
    assert (model.provider, model.passed_over) == ("CPUExecutionProvider", {})
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda batch: check(model, batch), [0, 1, 2, 17] * 3))


def test_inputs_go_by_place_or_name_and_torch_gets_torch(cpu, net, tmp_path):
    x, rows = map(torch.from_numpy, inputs())
    y, found = cpu.load_model(net)(rows=rows, x=cpu.tensor(x))
    torch.testing.assert_close(y, (x @ torch.from_numpy(WEIGHTS)).relu())
    assert found.tolist() == [0, 1]
    negate = write(tmp_path / "no suffix", "one (float16 x) => (float16 y) { y = Neg(x) }")
    assert cpu.load_model(negate)(torch.tensor(2, dtype=torch.float16)).item() == -2


def test_wrong_inputs_are_refused_and_the_models_own_errors_are_passed_on(cpu, net):
    model, (x, rows) = cpu.load_model(net), inputs()
    for arguments, named, text in [
        ((x,), {}, "takes 2 tensors"),
        ((x,), {"x": x}, r"takes \['x', 'rows'\]"),
        ((x.astype(np.float64), rows), {}, r"input x is float32\[batch_size .*, 3\]"),
        ((x[:, :2].copy(), rows), {}, "dimension 1 must be 3"),
        ((x, rows[:1]), {}, "must be 2 to agree"),
        ((np.asfortranarray(x), rows), {}, "make it contiguous"),
        ((x, rows + 99), {}, "out of data bounds"),
    ]:
        with pytest.raises(stoker.InvalidArgument, match=text):
            model(*arguments, **named)
    check(model)


def test_weights_beside_the_model_are_found_and_checked(cpu, tmp_path):
    file = write(tmp_path / "net.onnx", save_as_external_data=True, location="nét.data")
    data = tmp_path / "nét.data"
    model = cpu.load_model(file)
    data.write_bytes(data.read_bytes()[:-1])
    check(model)
    with pytest.raises(stoker.Corrupt, match=r"needs 6000 bytes of weights in nét\.data"):
        cpu.load_model(file)
    data.unlink()
    with pytest.raises(stoker.NotFound, match=r"weights beside it, in nét\.data"):
        cpu.load_model(file)
    file.write_bytes(file.read_bytes().replace("nét.data".encode(), b"../n.data"))
    with pytest.raises(stoker.Unsupported, match="only files in the model's own folder"):
        cpu.load_model(file)


def crash_executors_with_models(stack):
    for pid in descendants(stack.pid("agent")):
        with contextlib.suppress(OSError):  # It may have ended already.
            if "libonnxruntime" in Path(f"/proc/{pid}/maps").read_text():
                os.kill(pid, signal.SIGSEGV)


def test_a_crash_or_a_timeout_fails_one_call_and_the_file_is_not_needed_again(
    cpu, net, onnx_stack, tmp_path
):
    model = cpu.load_model(net)
    net.unlink()
    endless = cpu.load_model(write(tmp_path / "endless.onnx", ENDLESS), timeout=0.2)
    with pytest.raises(stoker.Timeout, match=r"model endless\.onnx was stopped"):
        endless(np.array(2**62))
    check(model)
    endless = cpu.load_model(tmp_path / "endless.onnx")
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(endless, np.array(2**62))
        eventually(lambda: crash_executors_with_models(onnx_stack) or call.done())
        assert "SIGSEGV" in str(call.exception())
    check(model)


def test_a_damaged_model_is_a_clear_error(cpu, net, tmp_path):
    whole, damaged = net.read_bytes(), tmp_path / "damaged.onnx"
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for contents in [pointer, *(whole[:size] for size in (0, 2, 100, 3000, -6, -1))]:
        damaged.write_bytes(contents)
        with pytest.raises(stoker.Corrupt, match=r"damaged\.onnx: .*truncated"):
            cpu.load_model(damaged)
    damaged.write_bytes(whole.replace(b"Relu", b"Rule"))
    with pytest.raises(stoker.Corrupt, match=r"damaged\.onnx: ONNX Runtime: .*Rule"):
        cpu.load_model(damaged)
    with pytest.raises(stoker.Unsupported, match="input x is not a tensor of numbers"):
        cpu.load_model(write(damaged, "text (string[1] x) => (string[1] y) { y = Identity(x) }"))
    check(cpu.load_model(net))


def test_a_graph_that_is_not_valid_is_told_from_one_that_is_too_new(cpu, net):
    unconnected, newer, newer_operators, custom = (onnx.load(net) for _ in range(4))
    unconnected.graph.node[0].input[0] = "absent"
    newer.ir_version = newer_operators.opset_import[0].version = 999
    custom.graph.node[1].domain = custom.opset_import.add(domain="mine", version=1).domain
    for model, error, text in [
        (unconnected, stoker.Corrupt, "Invalid model. Node input 'absent'"),
        (newer, stoker.Unsupported, "Unsupported model IR version: 999.*upgrade"),
        (newer_operators, stoker.Unsupported, "ONNX Runtime only .*Opset 999.*upgrade"),
        (custom, stoker.Unsupported, "Fatal error: mine:Relu"),
    ]:
        onnx.save(model, net)
        with pytest.raises(error, match=rf"work\.onnx: ONNX Runtime: {text}"):
            cpu.load_model(net)


def test_bools_and_inputs_that_are_outputs_pass_through(cpu, tmp_path):
    graph = "flip (bool[n] x) => (bool[n] y, bool[n] x) { y = Not(x) }"
    outputs = cpu.load_model(write(tmp_path / "flip.onnx", graph))(np.array([True, False]))
    assert [np.from_dlpack(each).tolist() for each in outputs] == [[False, True], [True, False]]


def test_each_call_sees_its_own_input_and_keeps_its_own_output(cpu, tmp_path):
    graph = "same (float[n] x) => (float[n] y, float[n] x) { y = Neg(x) }"
    model = cpu.load_model(write(tmp_path / "same.onnx", graph))
    sizes = [4, 4, 8, 4, 2**20, 2**20, 4]
    inputs = [np.full(size, number, np.float32) for number, size in enumerate(sizes)]
    for given, (negated, same) in zip(inputs, [model(each) for each in inputs], strict=True):
        np.testing.assert_array_equal(np.from_dlpack(negated), -given)
        np.testing.assert_array_equal(np.from_dlpack(same), given)


def test_the_commands_take_it(onnx_stack, net, tmp_path):
    report = json.loads(onnx_stack.cli("model", "inspect", net, "--json").stdout)
    assert (report["kind"], report["opset"], report["output_names"]) == ("onnx", 18, ["y", "found"])
    assert report["inputs"][0]["shape"] == [{"size": "batch_size", "min": 0, "max": None}, 3]
    assert report["weight_bytes"] == WEIGHTS.nbytes + TABLE.nbytes
    assert "rows: int64[batch_size" in onnx_stack.cli("model", "inspect", net).stdout
    np.save(tmp_path / "x.npy", np.ones((1, 3), np.float32))
    np.save(tmp_path / "rows.npy", np.array([7]))
    options = ["--input", "x.npy", "--input", "rows.npy", "--device", "tpu,cpu", "-o", "out"]
    assert "passed over tpu" in onnx_stack.cli("model", "run", net, *options, cwd=tmp_path).stderr
    assert np.load(tmp_path / "out/1.npy").tolist() == [49]
    refused = onnx_stack.cli("model", "build", net, "-o", tmp_path / "x.pt2", check=False)
    assert "needs no build" in refused.stderr


FALL_BACK = """
import json, sys, numpy, stoker, warnings
try:
    stoker.device("cuda").load_model(sys.argv[1])
except stoker.Error as error:
    alone = str(error)
gpu = stoker.device(["tpu", "cuda", "cpu"])
with warnings.catch_warnings(record=True) as caught:
    model = gpu.load_model(sys.argv[1])
_, found = model(gpu.zeros((2, 3)), gpu.tensor(numpy.array([3, 9])))
found = numpy.from_dlpack(found, device="cpu").tolist()
print(json.dumps([alone, str(caught[0].message), model.provider, model.passed_over, found]))
"""


def test_a_gpu_with_no_provider_falls_back_only_if_the_list_says_so(stack, net, tmp_path):
    use_installed_library(stack)
    double = REPOSITORY / "build/release/cuda-double"
    on_double = {"LD_LIBRARY_PATH": str(double), "CUDA_DOUBLE_FOLDER": str(tmp_path)}
    printed = stack.run(sys.executable, "-c", FALL_BACK, net, env=on_double).stdout
    alone, warning, provider, passed_over, found = json.loads(printed)
    assert 'open the devices ["cuda:0", "cpu"]' in alone
    assert "runs on the CPU, and not on cuda:0: ONNX Runtime" in warning
    assert (provider, sorted(passed_over)) == ("CPUExecutionProvider", ["cuda:0", "tpu"])
    assert found == [9, 81]


def test_an_agent_says_what_to_install_and_finds_it_afterwards(stack, net, tmp_path):
    prefix = tmp_path / "prefix"
    (prefix / "bin").mkdir(parents=True)
    for program in ("stoker", "stoker-agent", "stoker-executor"):
        shutil.copy(BIN / program, prefix / "bin")
    for name, value in zip("xr", inputs(), strict=True):
        np.save(tmp_path / f"{name}.npy", value)

    def run():
        command = [prefix / "bin/stoker", "model", "run", net, "--input=x.npy", "--input=r.npy"]
        return stack.run(*command, cwd=tmp_path, check=False)

    assert "onnx-runtime.so is missing; install" in run().stderr
    (prefix / "libexec/stoker").mkdir(parents=True)
    shutil.copy(BIN.parent / "libexec/stoker/onnx-runtime.so", prefix / "libexec/stoker")
    assert "run `pip install onnxruntime`" in run().stderr
    packages = prefix / "lib/python3.12/site-packages"
    packages.mkdir(parents=True)
    (packages / "onnxruntime").symlink_to(Path(PACKAGE.origin).parent)
    assert "output 1: int64[2]" in run().stdout
