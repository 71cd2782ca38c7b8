"""Archives that must be refused, each with its cause."""

import json
import pickle
import subprocess

import pytest
import torch
from support.device.networks import NET, check, rewritten, with_fields
from support.private_stack import REPOSITORY

import stoker

METADATA = ".wrapper_metadata.json"
FOREIGN = {
    "isa": (METADATA, {"AOTI_CPU_ISA": "AVX9000"}, r"for x86_64 AVX9000.* processor is x86_64"),
    "machine": (METADATA, {"AOTI_MACHINE": "riscv64"}, r"for riscv64.* processor is x86_64"),
    "torch": ("stoker.json", {"torch": "2.9.1"}, r"torch 2\.9\.1, and the agent has torch 2\.\d\d"),
    "stoker": ("stoker.json", {"version": 2}, "a later release of Stoker"),
}


@pytest.mark.parametrize("case", FOREIGN)
def test_a_package_for_something_else_is_refused_with_both_named(cpu, package, tmp_path, case):
    member, fields, message = FOREIGN[case]
    with pytest.raises(stoker.Unsupported, match=message):
        cpu.load_model(rewritten(package, tmp_path / "other.pt2", member, with_fields(**fields)))
    check(cpu.load_model(package))


def test_a_package_for_a_gpu_is_refused_on_a_cpu_with_both_named(cpu, package, tmp_path):
    gpu = with_fields(AOTI_DEVICE_KEY="cuda", AOTI_COMPUTE_CAPABILITY="90")
    half = rewritten(package, tmp_path / "half.pt2", METADATA, gpu)
    whole = rewritten(
        half,
        tmp_path / "gpu.pt2",
        ".wrapper.cpp",
        lambda code: code.replace(b"_expected_device_type = 0;", b"_expected_device_type = 1;"),
    )
    with pytest.raises(stoker.Unsupported, match="built for sm_90, and this device is cpu"):
        cpu.load_model(whole)


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99999])
def test_a_truncated_archive_is_refused(cpu, package, tmp_path, kept):
    whole = package.read_bytes()
    (tmp_path / "cut.pt2").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(stoker.Corrupt, match=r"cut\.pt2: it is truncated"):
        cpu.load_model(tmp_path / "cut.pt2")


def test_a_flipped_bit_in_a_weight_is_found_even_after_the_file_was_loaded(cpu, package, tmp_path):
    whole = bytearray(package.read_bytes())
    file = tmp_path / "flipped.pt2"
    file.write_bytes(whole)
    check(cpu.load_model(file))
    whole[whole.index(NET.wide.weight[100].numpy().tobytes())] ^= 1
    file.write_bytes(whole)
    with pytest.raises(stoker.Corrupt, match=r"_weights\.blob\" is damaged"):
        cpu.load_model(file)


def test_too_few_weights_are_refused(cpu, package, tmp_path):
    short = rewritten(package, tmp_path / "short.pt2", ".blob", lambda data: data[:-4])
    with pytest.raises(stoker.Corrupt, match="bytes of weights, and it holds"):
        cpu.load_model(short)


@pytest.mark.parametrize("name", ["../../out", "data/../../out", "..\\out"])
def test_a_path_that_leaves_the_archive_is_refused(cpu, package, tmp_path, name):
    with pytest.raises(stoker.Corrupt, match="has a path that leaves the archive"):
        cpu.load_model(rewritten(package, tmp_path / "leaves.pt2", add={name: b"x"}))


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def pickled_weights(data):
    weights = json.loads(data)
    for weight in weights["config"].values():
        weight["use_pickle"] = True
    return json.dumps(weights)


def test_what_needs_unpickling_is_refused(cpu, program, package, tmp_path):
    touches = Touches(tmp_path / "touched")
    torch.save(touches, tmp_path / "saved.pt")
    saved = (tmp_path / "saved.pt").read_bytes()
    objects = {"data/constants/custom_obj_0": pickle.dumps(touches)}
    for file in (
        tmp_path / "saved.pt",
        rewritten(package, tmp_path / "object.pt2", add=objects),
        rewritten(program, tmp_path / "weights.pt2", "weights_config.json", pickled_weights),
        rewritten(program, tmp_path / "inputs.pt2", "sample_inputs/model.pt", lambda _: saved),
    ):
        with pytest.raises(stoker.Error, match="unpickling"):
            cpu.load_model(file)
    assert not touches.file.exists()


def test_what_is_no_archive_is_named(cpu, tmp_path):
    with pytest.raises(stoker.NotFound, match=r"absent\.pt2"):
        cpu.load_model(tmp_path / "absent.pt2")
    with pytest.raises(stoker.InvalidArgument, match="it is not a file"):
        cpu.load_model(tmp_path)
    with pytest.raises(stoker.InvalidArgument, match=r"torch\.export\.save"):
        cpu.load_model(NET)


def test_an_agent_without_libtorch_says_so_and_still_runs_kernels(package, stack, tmp_path):
    stack.configure(f'[agent]\nlibtorch = "{tmp_path}"\n')
    device = stoker.device("cpu")
    with pytest.raises(stoker.Unavailable, match="cannot load libtorch"):
        device.load_model(package)
    x = device.tensor(torch.zeros(1))
    device.kernel("void one(float* x) { *x = 1; }", "one")(x)
    assert torch.from_dlpack(x).item() == 1


def test_an_agent_outside_any_environment_says_where_to_name_libtorch(package, stack):
    client = [REPOSITORY / "build/release/bin/run_model", package, "float32"]
    refused = subprocess.run(client, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert b"no PyTorch is installed" in refused.stderr and b"agent.libtorch" in refused.stderr
