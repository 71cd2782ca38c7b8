"""An agent that is reached over TCP, as one on another host is. Both stacks are on loopback."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.device.agent_probes import GATED, SCALE, STORE
from support.private_stack import PrivateStack, eventually

import stoker

ADD = "void add(int* x, int value) { *x += value; }"


def serve(far, near, rights="run"):
    """Lets `near` use the agent of `far`, and returns the name of its CPU."""
    far.configure('[agent]\nlisten = "127.0.0.1:0"\n')
    far.cli("keys", "allow", near.cli("keys", "show").stdout.strip(), "node7", rights)
    far.cli("devices")
    return f"cpu@{far.status()['agent']['address']}"


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    with PrivateStack(tmp_path_factory.mktemp("far")) as stack:
        yield stack


@pytest.fixture(scope="module")
def name(far, shared_stack):
    return serve(far, shared_stack)


@pytest.fixture
def remote(name):
    device = stoker.device(name)
    yield device
    device.close()


def test_kernel_runs_there_and_tensors_are_copied(remote, far):
    source = np.arange(5_000_000, dtype=np.float32)
    x = remote.tensor(source[::-1])
    remote.kernel(SCALE, "scale")(x, 2.0, source.size)
    copy = torch.from_dlpack(x)
    assert (copy.numpy() == 2 * source[::-1]).all()
    copy.zero_()
    assert np.from_dlpack(x.view(2, byte_offset=4 * source.size - 8)).tolist() == [2, 0]
    with pytest.raises(BufferError, match="another host"):
        np.from_dlpack(x, copy=False)
    x.zero()
    assert not np.from_dlpack(x).any()
    assert np.from_dlpack(remote.tensor(source[:0])).shape == (0,)
    assert json.loads(far.cli("devices", "--json").stdout)["devices"][0]["clients"] == 1


def test_launches_go_in_batches(remote, far):
    def batches():
        return far.metrics("agent")['stoker_rpc_seconds_count{method="AgentRelay"}']

    add, x = remote.kernel(ADD, "add"), remote.zeros(1, "int32")
    graph = remote.graph()
    for _ in range(5000):
        graph.add(add, x, 1)
    before = batches()
    graph.launch()
    assert np.from_dlpack(x)[0] == 5000
    assert 0 < batches() - before < 1000


def test_threads_and_streams_keep_their_order(remote):
    step = remote.kernel("void step(unsigned* x, unsigned n) { *x = *x * 3 + n; }", "step")

    def count(_):
        stream, x, right = remote.stream(), remote.zeros(1, "uint32"), 0
        for n in range(1500):
            step(x, n, stream=stream)
            right = (right * 3 + n) % 2**32
        return int(np.from_dlpack(x)[0]) == right

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(count, range(4)))


def test_events_carry_the_agents_times(remote):
    nap = remote.kernel("#include <unistd.h>\nvoid nap() { usleep(30000); }", "nap")
    stream = remote.stream()
    start = stream.record()
    nap(stream=stream)
    assert 0.03 <= stream.record().elapsed_since(start) < 60


def test_faults_discard_what_was_queued_and_the_next_launch_works(remote):
    add, x = remote.kernel(ADD, "add"), remote.zeros(1, "int32")
    for turn in range(1, 21):
        add(x, 1)
        with pytest.raises(stoker.KernelFault, match=r"kernel add crashed with .*SIGSEGV"):
            add(None, 1)
            for _ in range(100 * turn):
                add(x, 1000)
            remote.synchronize()
        assert np.from_dlpack(x)[0] == turn
    remote.kernel(GATED, "gated")(remote.zeros(2, "int32"), timeout=0.1)
    with pytest.raises(stoker.Timeout, match="kernel gated"):
        remote.synchronize()
    with pytest.raises(stoker.InvalidArgument, match="undefined symbol: nowhere"):
        remote.kernel('extern "C" void nowhere(); void f() { nowhere(); }', "f")
    remote.kernel(STORE, "store")(x, 5)
    assert np.from_dlpack(x)[0] == 5


def test_kernels_are_not_built_for_this_hosts_own_processor(remote, cpu):
    # No standard level includes AES, so only -march=native turns it on.
    source = "void f(int* x) {\n#ifdef __AES__\n*x = 1;\n#endif\n}"
    found = []
    for device in (cpu, remote):
        x = device.zeros(1, "int32")
        device.kernel(source, "f")(x)
        found.append(np.from_dlpack(x)[0])
    if not found[0]:
        pytest.skip("this processor has no x86 AES")
    assert found == [1, 0]


def test_published_tensors_are_shared_with_the_agents_own_host(remote, name, far, shared_stack):
    remote.publish("weights", np.arange(3.0))
    read = "import numpy, stoker; print(numpy.from_dlpack(stoker.device('cpu').attach('weights')))"
    assert far.run(sys.executable, "-c", read).stdout == "[0. 1. 2.]\n"
    assert np.from_dlpack(remote.attach("weights")).tolist() == [0, 1, 2]
    listed = shared_stack.cli("devices", "--json", "--at", name.partition("@")[2])
    assert json.loads(listed.stdout)["published"][0]["device"] == remote.name
    remote.unpublish("weights")


def test_operators_tuning_and_checkpoints_work_there(remote, tmp_path):
    y = torch.ones(2)
    stoker.custom_op("stoker_test::far_scale", remote.kernel(SCALE, "scale"))(y, 3.0, 2)
    assert y.tolist() == [3, 3]
    source = "void f(float* x) { *x = VALUE; }"
    right = {0: torch.tensor([2.0])}
    tuning = stoker.tune(
        remote, source, "f", space={"VALUE": [1, 2]}, arguments=[y[:1]], expected=right
    )
    assert tuning.parameters == {"VALUE": 2}
    x = remote.tensor(y)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"x": x})
        x.zero()
        checkpoints.restore({"x": x})
    assert np.from_dlpack(x).tolist() == [3, 3]


def test_killed_clients_kernel_and_memory_go_with_it(name, far, shared_stack):
    script = f"""
import os, stoker
far = stoker.device({name!r})
far.kernel({GATED!r}, "gated")(far.zeros(1 << 22, "int32"))
far.memory_stats()
os.kill(os.getpid(), 9)"""
    assert shared_stack.run(sys.executable, "-c", script, check=False).returncode == -9
    eventually(lambda: far.metrics("agent")['stoker_agent_reserved_bytes{device="cpu:0"}'] == 0)


def test_key_needs_the_right_to_run_and_a_dead_agent_is_a_lost_device(shared_stack, tmp_path):
    with PrivateStack(tmp_path) as far:
        name = serve(far, shared_stack, "build")
        fallback = stoker.device([name, "cpu@nowhere", "cpu"])
        assert "may not run" in fallback.passed_over[name]
        assert "KEY@HOST:PORT" in fallback.passed_over["cpu@nowhere"]
        far.cli("down")

        remote = stoker.device(serve(far, shared_stack))
        remote.kernel(GATED, "gated")(remote.zeros(2, "int32"), timeout=float("inf"))
        killer = threading.Thread(target=far.kill, args=["agent"])
        killer.start()
        with pytest.raises(stoker.DeviceLost, match="open the device again"):
            remote.synchronize()
        killer.join()
