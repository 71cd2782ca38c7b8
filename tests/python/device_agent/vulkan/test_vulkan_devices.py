"""How the agent finds Vulkan devices, on a host whose only driver is lavapipe or is broken."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from support.device.shaders import SCALE

import stoker

LAVAPIPE = "/usr/share/vulkan/icd.d/lvp_icd.x86_64.json"


def listed(stack):
    return json.loads(stack.cli("devices", "--json").stdout)


def test_lavapipe_is_listed_and_taken_only_as_a_last_resort(stack, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", LAVAPIPE)
    (entry,) = (each for each in listed(stack)["devices"] if each["name"] == "vulkan:0")
    assert (entry["target"], entry["healthy"]) == ("vulkan", True)
    assert "libvulkan" not in Path(f"/proc/{stack.pid('agent')}/maps").read_text()
    with stoker.device(["vulkan:0", "cpu"]) as device:
        assert device.name == "cpu:0"
        assert "only imitates a GPU" in device.passed_over["vulkan:0"]
    with stoker.device(["absent", f"vulkan:{entry['uuid']}", "cpu:9"]) as device:
        assert (device.name, list(device.passed_over)) == ("vulkan:0", ["absent"])


@pytest.mark.parametrize(
    ("variable", "file", "code", "reason"),
    [
        ("LD_LIBRARY_PATH", "libvulkan.so.1", "", "no Vulkan loader"),
        ("VK_DRIVER_FILES", "driver.so", "", "no Vulkan driver"),
        ("VK_DRIVER_FILES", "driver.so", "__builtin_trap();", "driver crashed"),
    ],
)
def test_without_a_driver_that_works_the_agent_says_why_only_if_asked(
    stack, monkeypatch, tmp_path, variable, file, code, reason
):
    source = f"__attribute__((constructor)) void start(void) {{ {code} }}"
    build = ["gcc", "-shared", "-xc", "-", "-o", tmp_path / file]
    subprocess.run(build, input=source, text=True, check=True)
    driver = {"library_path": str(tmp_path / file), "api_version": "1.3.0"}
    (tmp_path / "icd.json").write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    monkeypatch.setenv(variable, str(tmp_path / ("icd.json" if "VK" in variable else "")))

    assert reason in listed(stack)["absent"]["vulkan"]
    with stoker.device(["vulkan", "cpu"]) as device:
        assert reason in device.passed_over["vulkan"]
    assert "vulkan" not in stack.log("agent").lower()
    assert stack.status()["agent"]["healthy"]


def test_a_shaders_parameters_and_limits_reach_another_host(stack, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", LAVAPIPE)
    stack.configure("[agent]\nlisten = '127.0.0.1:0'")
    stack.cli("keys", "allow", stack.cli("keys", "show").stdout.strip(), "self", "run")
    listed(stack)
    with stoker.device(f"vulkan:0@{stack.status()['agent']['address']}") as device:
        scale, x = device.kernel(SCALE, "scale"), device.tensor(torch.ones(3))
        with pytest.raises(stoker.InvalidArgument, match="multiple of 16"):
            scale(x.view(1, "float32", 4), 2.0, 1, grid=1)
        scale(x, 2.0, 2, grid=1)
        assert torch.from_dlpack(x).tolist() == [2, 2, 1]


def test_a_model_is_refused_before_it_is_read(vulkan):
    with pytest.raises(stoker.Unsupported, match="on a CPU or with CUDA, and this device is"):
        vulkan.load_model("absent.pt2")
