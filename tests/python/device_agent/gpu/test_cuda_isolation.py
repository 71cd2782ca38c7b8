"""Faults on a GPU. Everything else in the back end rests on the first test here."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.device.cuda_library import KERNELS, ONE, needs_double, values
from support.private_stack import eventually

import stoker

pytestmark = pytest.mark.usefixtures("gpus")


def test_memory_outlives_the_executor_that_wrote_it(gpu):
    scale = gpu.kernel(KERNELS, "scale")
    x = gpu.tensor(np.arange(1000, dtype=np.float32))
    scale(x, 2.0, 1000, grid=4, block=256)
    gpu.synchronize()
    scale(None, 2.0, 1, **ONE)
    with pytest.raises(stoker.KernelFault, match=r"kernel scale .*CUDA_ERROR_ILLEGAL_ADDRESS"):
        gpu.synchronize()
    scale(x, 3.0, 1000, grid=4, block=256)
    assert values(x) == list(range(0, 6000, 6))


def test_every_thread_of_an_executor_is_confined(stack):
    with stoker.device("cuda:0") as gpu:
        gpu.kernel(KERNELS, "scale")(gpu.zeros(1), 2.0, 1, **ONE)
        gpu.synchronize()
        agent = Path(f"/proc/{stack.pid('agent')}")
        children = " ".join(path.read_text() for path in agent.glob("task/*/children")).split()
        # The spare may still be starting.
        assert any(is_confined(Path(f"/proc/{pid}")) for pid in children)


def is_confined(process):
    threads = [path.read_text() for path in process.glob("task/*/status")]
    limited = re.search(r"Max data size +\d+", (process / "limits").read_text())
    return limited and all("NoNewPrivs:\t1\nSeccomp:\t2" in status for status in threads)


def test_a_fault_is_laid_on_its_kernel_whichever_stream_hears_of_it(gpu):
    give_up, spin = gpu.kernel(KERNELS, "give_up"), gpu.kernel(KERNELS, "spin")
    other = gpu.stream()
    spin(gpu.zeros(1, "int32"), **ONE)
    give_up(**ONE, stream=other)
    with pytest.raises(stoker.KernelFault, match="give_up"):
        gpu.synchronize()


def test_a_failed_assertion_is_quoted_whichever_call_hears_of_it(gpu):
    insist = gpu.kernel(KERNELS, "insist")
    for followers in (0, 300, 300, 300):
        # With timeouts of their own, the nodes are launched one by one, and faster than from here.
        graph = gpu.graph()
        for answer in [41] + [42] * followers:
            graph.add(insist, answer, **ONE, timeout=30)
        with pytest.raises(stoker.KernelFault, match=r"insist.*Assertion `answer == 42` failed"):
            graph.launch()
            gpu.synchronize()


@needs_double
def test_work_that_the_driver_holds_behind_a_long_kernel_does_not_time_out(stack):
    stack.configure('[agent]\nlaunch_timeout = "500 ms"\n')
    with stoker.device("cuda:0") as gpu, ThreadPoolExecutor(1) as thread:
        spin, store = gpu.kernel(KERNELS, "spin"), gpu.kernel(KERNELS, "store<int>")
        gate, x = gpu.zeros(1, "int32"), gpu.zeros(1, "int32")
        long, opener = gpu.stream(), gpu.stream()

        def open_gate_later():
            time.sleep(1.2)
            store(gate, 1, **ONE, stream=opener)

        def close_gate():
            gate.zero()
            spin(gate, **ONE, stream=long, timeout=60)
            time.sleep(0.1)  # For the executor to hand it to the driver.
            return thread.submit(open_gate_later)

        opened = close_gate()
        dropped = gpu.kernel(KERNELS, "spin")
        opened.result()

        opened = close_gate()
        del dropped
        # The executor hears of this new segment only once the kernel has been unloaded.
        fresh = gpu.empty(4 << 20, "int32")
        store(x, 1, **ONE)
        store(x, 2, **ONE)
        store(fresh, 3, **ONE)
        opened.result()
        assert (values(x), values(fresh.view(1))) == ([2], [3])


def test_running_off_the_end_of_a_segment_faults(gpu):
    count = 1 << 20
    x, neighbour = gpu.zeros(count), gpu.tensor(np.ones(count, np.float32))
    gpu.kernel(KERNELS, "scale")(x, 2.0, count + 1, grid=count // 256 + 1, block=256)
    with pytest.raises(stoker.KernelFault):
        gpu.synchronize()
    assert set(values(neighbour)) == {1}


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_timeout_is_laid_on_the_kernel_that_hangs_in_a_long_queue(gpu, in_graph):
    scale, spin = gpu.kernel(KERNELS, "scale"), gpu.kernel(KERNELS, "spin")
    x, never = gpu.zeros(1), gpu.zeros(1, "int32")
    graph = gpu.graph()
    add = graph.add if in_graph else lambda kernel, *a, **options: kernel(*a, **options)
    with pytest.raises(stoker.Timeout, match=r"^kernel spin was stopped"):
        for i in range(1000):
            add(spin, never, **ONE, timeout=0.3) if i == 37 else add(scale, x, 1.0, 1, **ONE)
        graph.launch()
        gpu.synchronize()
    scale(x, 1.0, 1, **ONE)
    gpu.synchronize()


def test_faults_in_a_row_leak_nothing_in_the_agent(gpu, shared_stack):
    give_up = gpu.kernel(KERNELS, "give_up")
    descriptors = f"/proc/{shared_stack.pid('agent')}/fd"

    def fault():
        give_up(**ONE)
        with pytest.raises(stoker.KernelFault):
            gpu.synchronize()

    fault()
    before = len(os.listdir(descriptors))
    for _ in range(8):
        fault()
    # A spare executor, which has three, may not have started when they were first counted.
    eventually(lambda: len(os.listdir(descriptors)) <= before + 3)


def test_a_kernel_runs_after_an_empty_tensor_and_a_refused_allocation(gpu):
    scale = gpu.kernel(KERNELS, "scale")
    scale(gpu.tensor(np.empty(0, np.float32)), 2.0, 0, **ONE)
    with pytest.raises(stoker.OutOfMemory, match="CUDA_ERROR_OUT_OF_MEMORY"):
        gpu.empty(gpu.memory_stats()["quota_bytes"] - (64 << 20), "uint8")
    x = gpu.tensor(np.ones(1, np.float32))
    scale(x, 2.0, 1, **ONE)
    assert values(x) == [2]


@needs_double
def test_a_gpu_that_leaves_the_bus_is_lost_and_no_kernel_is_blamed(double_folder, stack):
    device = stoker.device("cuda:0")
    device.kernel(KERNELS, "spin")(device.zeros(1, "int32"), **ONE)
    (double_folder / "lost").touch()
    with pytest.raises(stoker.DeviceLost, match=r"cuda:0 is lost: .*CUDA_ERROR_UNKNOWN"):
        device.synchronize()
    assert stack.metrics("agent")['stoker_agent_device_healthy{device="cuda:0"}'] == 0
    assert not stack.status()["agent"]["healthy"]
    assert "is lost" in stoker.device(["cuda:0", "cpu"]).passed_over["cuda:0"]

    (double_folder / "lost").unlink()
    assert values(stoker.device("cuda:0").zeros(1)) == [0]


def stick_the_driver(folder):
    """Returns once the agent's periodic probe is blocked in the driver."""
    stoker.device("cuda:0").close()
    (folder / "calls").touch()
    (folder / "stuck").touch()
    eventually(lambda: "stuck" in (folder / "calls").read_text())


@needs_double
def test_the_agent_serves_on_while_its_probe_is_stuck_in_the_driver(double_folder, stack):
    stick_the_driver(double_folder)
    with stoker.device("cpu") as device:
        assert values(device.zeros(1)) == [0]
    (double_folder / "stuck").unlink()
    assert values(stoker.device("cuda:0").zeros(1)) == [0]


@needs_double
@pytest.mark.full
def test_a_gpu_is_lost_for_as_long_as_its_driver_stays_silent(double_folder, stack):
    stick_the_driver(double_folder)
    eventually(lambda: not stack.status()["agent"]["healthy"], seconds=100)
    with pytest.raises(stoker.DeviceLost, match="its driver has not answered"):
        stoker.device("cuda:0")
    (double_folder / "stuck").unlink()
    eventually(lambda: stack.status()["agent"]["healthy"])


@needs_double
def test_client_and_agent_say_that_mps_voids_the_isolation(stack, monkeypatch, recwarn):
    stoker.device("cuda:0").close()
    assert not recwarn
    stack.cli("down")
    monkeypatch.setenv("CUDA_DOUBLE_MPS", "1")
    with pytest.warns(RuntimeWarning, match="cuda:0 is shared through NVIDIA MPS"):
        stoker.device("cuda:0").close()
    assert stack.log("agent").count("cuda:0 is shared through NVIDIA MPS") == 1
