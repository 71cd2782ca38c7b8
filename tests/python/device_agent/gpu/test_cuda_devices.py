"""Finding a GPU, and saying why there is none."""

import json
import sys

import pytest
from support.device.cuda_library import gpu_count, needs_double, values

import stoker


def listed(stack, **options):
    return json.loads(stack.cli("devices", "--json", **options).stdout)


def test_with_no_usable_driver_no_gpu_is_listed_and_the_reason_is_given(stack):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    found = listed(stack, env=hidden)
    assert not [device for device in found["devices"] if device["name"].startswith("cuda")]
    reason = "CUDA_ERROR_NO_DEVICE" if gpu_count() else "NVIDIA driver"
    assert reason in found["absent"]["cuda"]
    script = "import stoker; d = stoker.device(['cuda:0', 'cpu']); print(d.name, d.passed_over)"
    printed = stack.run(sys.executable, "-c", script, env=hidden).stdout
    assert printed.startswith("cpu:0")
    assert reason in printed


def test_a_gpu_is_listed_with_its_properties_and_opens_by_uuid(gpu, gpus, shared_stack):
    (entry,) = (each for each in listed(shared_stack)["devices"] if each["uuid"] == gpu.uuid)
    assert entry["target"].startswith("sm_")
    assert entry["memory_bytes"] >= 1 << 30
    assert entry["compute_units"] > 0
    for name in ("cuda", f"CUDA:GPU-{gpu.uuid.upper()}"):
        with stoker.device(name) as again:
            assert (again.name, again.uuid) == ("cuda:0", gpu.uuid)
    with pytest.raises(stoker.Unavailable, match=f"this process sees {gpus} GPU"):
        stoker.device(f"cuda:{gpus}")


def test_client_and_agent_that_number_gpus_differently_agree_by_uuid(gpus, stack):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    theirs = listed(stack, env={"CUDA_VISIBLE_DEVICES": "1,0"})["devices"]
    with stoker.device("cuda:1") as device:
        assert [each["name"] for each in theirs if each["uuid"] == device.uuid] == ["cuda:0"]
        x = device.zeros(2)
        assert (device.name, x.__dlpack_device__(), values(x)) == ("cuda:1", (2, 1), [0, 0])

    script = f"import stoker; stoker.device('cuda:{device.uuid}')"
    blind = stack.run(sys.executable, "-c", script, env={"CUDA_VISIBLE_DEVICES": "0"}, check=False)
    assert f"this process cannot see the GPU {device.uuid}" in blind.stderr


@needs_double
def test_a_gpu_that_the_agent_cannot_see_is_refused(gpus, stack):
    listed(stack, env={"CUDA_VISIBLE_DEVICES": "1"})
    with pytest.raises(stoker.Unavailable, match="the agent has cuda:0"):
        stoker.device("cuda:0")


@needs_double
def test_a_driver_that_cannot_share_memory_lists_no_gpu_and_leaves_the_agent_healthy(gpus, stack):
    found = listed(stack, env={"CUDA_DOUBLE_SHARES": "0"})
    assert "cannot share memory by file descriptor" in found["absent"]["cuda"]
    assert stack.status()["agent"]["healthy"]
