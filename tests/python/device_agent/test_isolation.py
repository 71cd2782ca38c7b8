import os
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.device.agent_probes import GATED, STORE, children, footprint, own_heap_kib
from support.private_stack import eventually

import stoker

SLOW_TO_UNLOAD = """
#include <unistd.h>
static struct Lingerer { ~Lingerer() { sleep(1); } } lingerer;
void nothing() {}"""

MISBEHAVE = r"""
#include <assert.h>
#include <omp.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
static int recurse(int n) { volatile char pad[1000]; pad[0] = n; return recurse(n + 1) + pad[0]; }
void misbehave(volatile int* x, int how) {
  switch (how) {
    case 0: *(volatile int*)16 = 1; break;
    case 1: assert(x[0] == 42); break;
    case 2: exit(0);
    case 3: x[0] = recurse(0); break;
    case 4: throw 1;
    case 5: __builtin_trap();
    case 6: for (;;) x[0] = 0;
    case 7: raise(SIGSTOP); break;
    case 8:
#pragma omp parallel num_threads(2)
      if (omp_get_thread_num() == 1) *(volatile int*)16 = 1;
      break;
    case 9: for (long i = 0;; ++i) x[i] = 0;
    case 10: kill(getpid(), SIGKILL); break;
    case 11: raise(SIGTERM); break;
    default: x[0] = how;
  }
}"""


@pytest.mark.parametrize(
    ("how", "error", "text"),
    [
        (0, stoker.KernelFault, "SIGSEGV.* at address 0x10"),
        (1, stoker.KernelFault, r"SIGABRT.*x\[0\] == 42"),
        (2, stoker.KernelFault, "exit status 0"),
        (3, stoker.KernelFault, "overflowed its stack"),
        (4, stoker.KernelFault, "throwing an instance of 'int'"),
        (5, stoker.KernelFault, "SIGILL|SIGTRAP"),
        (6, stoker.Timeout, "timeout of 200 ms"),
        (7, stoker.Timeout, "timeout of 200 ms"),
        (8, stoker.KernelFault, "SIGSEGV"),
        (9, stoker.KernelFault, 'past the end of argument 0, buffer 1 "counts"'),
        (10, stoker.KernelFault, "SIGKILL"),
        (11, stoker.KernelFault, "SIGTERM"),
    ],
)
def test_bad_kernel_fails_its_launch_and_the_next_works(cpu, how, error, text):
    misbehave = cpu.kernel(MISBEHAVE, "misbehave")
    x = cpu.zeros(1, "int32", label="counts")
    misbehave(x, how, timeout=0.2 if error is stoker.Timeout else None)
    with pytest.raises(error, match=f"^kernel misbehave .*({text})"):
        cpu.synchronize()
    misbehave(x, 77)
    assert np.from_dlpack(x)[0] == 77


def test_fault_is_raised_by_an_export_rather_than_hidden(cpu):
    x = cpu.zeros(1, "int32")
    cpu.kernel(STORE, "store")(None, 1)
    with pytest.raises(stoker.KernelFault):
        np.from_dlpack(x)


def test_crash_while_loading_is_a_fault_of_that_kernel(cpu):
    with pytest.raises(stoker.KernelFault, match="kernel f crashed"):
        cpu.kernel("int n = *(volatile int*)16; void f() {}", "f")
    cpu.synchronize()


def test_other_clients_running_kernel_does_not_notice(cpu):
    flags = cpu.zeros(2, "int32")
    shared = np.from_dlpack(flags)
    cpu.kernel(GATED, "gated")(flags)
    eventually(lambda: shared[1])
    with pytest.raises(stoker.KernelFault), stoker.device("cpu") as other:
        other.kernel(STORE, "store")(None, 1)
    assert not cpu.query()
    shared[0] = 1
    cpu.synchronize()


def test_every_thread_that_lost_work_is_told(cpu):
    store = cpu.kernel(STORE, "store")
    flags = cpu.zeros(2, "int32")
    shared = np.from_dlpack(flags)
    cpu.kernel(GATED, "gated")(flags)
    store(None, 1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(store, flags, 5).result()
        shared[0] = 1
        with pytest.raises(stoker.KernelFault):
            cpu.synchronize()
        assert isinstance(thread.submit(cpu.synchronize).exception(), stoker.KernelFault)
        thread.submit(cpu.synchronize).result()


def test_threads_share_a_device(cpu):
    add = cpu.kernel("void add(int* x) { ++*x; }", "add")

    def count(_):
        stream, x = cpu.stream(), cpu.zeros(1, "int32")
        for _ in range(1500):
            add(x, stream=stream)
        return int(np.from_dlpack(x)[0])

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count, range(8))) == [1500] * 8


def test_thousand_crashes_leak_nothing(stack):
    cpu = stoker.device("cpu")
    store = cpu.kernel(STORE, "store")
    x = cpu.zeros(1, "int32")
    agent = stack.pid("agent")

    def crash(times):
        for turn in range(times):
            store(None, 1)
            with pytest.raises(stoker.KernelFault):
                cpu.synchronize()
            store(x, turn)
            assert np.from_dlpack(x)[0] == turn
        eventually(lambda: len(children(agent)) == 2)
        # Answered only once the agent has finished starting that spare, and closed its pipes.
        cpu.memory_stats()
        return [footprint(agent), footprint(os.getpid()) | {"heap_kib": own_heap_kib()}]

    before, after = crash(100), crash(1000)
    for first, last in zip(before, after, strict=True):
        assert last.pop("heap_kib") - first.pop("heap_kib") < 256
        assert all(last[what] <= first[what] for what in first), (first, last)
    assert stack.metrics("agent")['stoker_agent_faults_total{cause="crash",device="cpu:0"}'] == 1100


def test_kernel_is_confined(stack, tmp_path):
    stack.configure('[agent]\nexecutor_memory = "256 MiB"\n')
    source = r"""
    #include <fcntl.h>
    #include <signal.h>
    #include <stdlib.h>
    #include <sys/mman.h>
    #include <sys/socket.h>
    #include <unistd.h>
    void* volatile kept;
    void attempt(const char* path, int client, bool* worked) {
      *worked++ = open(path, O_WRONLY | O_CREAT, 0600) >= 0;
      *worked++ = socket(AF_UNIX, SOCK_STREAM, 0) >= 0;
      int child = fork();
      if (child == 0) _exit(0);
      *worked++ = child > 0;
      *worked++ = kill(client, 0) == 0;
      *worked++ = getenv("STOKER_HOME");
      *worked++ = kept = malloc(512 << 20);
      *worked++ = mmap(0, 512 << 20, PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
      *worked++ = kept = malloc(16 << 20);
    }"""
    cpu = stoker.device("cpu")
    worked = cpu.zeros(8, bool)
    path = cpu.tensor(np.frombuffer(os.fsencode(tmp_path / "made") + b"\0", np.uint8))
    cpu.kernel(source, "attempt")(path, os.getpid(), worked)
    assert np.from_dlpack(worked).tolist() == [False] * 7 + [True]
    assert not (tmp_path / "made").exists()


def test_killed_clients_kernel_and_memory_go_with_it(stack):
    script = f"""
import os, stoker
cpu = stoker.device("cpu")
cpu.kernel({GATED!r}, "gated")(cpu.zeros(1 << 22, "int32"))
os.kill(os.getpid(), 9)"""
    assert stack.run(sys.executable, "-c", script, check=False).returncode == -9
    eventually(lambda: stack.metrics("agent")['stoker_agent_reserved_bytes{device="cpu:0"}'] == 0)
    eventually(lambda: len(children(stack.pid("agent"))) == 1)


def test_death_of_the_agent_ends_a_wait_and_its_executors(stack):
    cpu = stoker.device("cpu")
    flags = cpu.zeros(2, "int32")
    shared = np.from_dlpack(flags)
    cpu.kernel(GATED, "gated")(flags, timeout=float("inf"))
    eventually(lambda: shared[1])
    executors = [os.pidfd_open(pid) for pid in children(stack.pid("agent"))]
    threading.Thread(target=stack.kill, args=["agent"]).start()
    with pytest.raises(stoker.DeviceLost, match="open the device again"):
        cpu.synchronize()
    for executor in executors:
        assert select.select([executor], [], [], 60)[0]
        os.close(executor)
    assert shared[1] == 1
    assert np.from_dlpack(stoker.device("cpu").zeros(1))[0] == 0


def test_ctrl_c_ends_a_wait():
    script = f"""
import stoker
cpu = stoker.device("cpu")
cpu.kernel({GATED!r}, "gated")(cpu.zeros(2, "int32"), timeout=float("inf"))
try:
    print(flush=True)
    cpu.synchronize()
except KeyboardInterrupt:
    raise SystemExit(7)"""
    with subprocess.Popen(
        [
            sys.executable,
            "-c",
            "import signal; signal.signal(2, signal.default_int_handler)" + script,
        ],
        stdout=subprocess.PIPE,
    ) as client:
        client.stdout.readline()
        eventually(lambda: "futex" in Path(f"/proc/{client.pid}/wchan").read_text())
        client.send_signal(signal.SIGINT)
        assert client.wait(60) == 7


def test_forked_child_is_refused_and_leaves_the_parent_alone(stack):
    script = f"""
import os, sys, numpy, stoker
cpu = stoker.device("cpu")
store, x = cpu.kernel({STORE!r}, "store"), cpu.zeros(1, "int32")
if os.fork() == 0:
    try:
        store(x, 1)
    except stoker.InvalidArgument as error:
        del x, store, cpu
        stoker.device("cpu").zeros(1)
        sys.exit(0 if "forked child" in str(error) else 1)
    sys.exit(1)
assert os.wait()[1] == 0
store(x, 2)
assert numpy.from_dlpack(x)[0] == 2"""
    stack.run(sys.executable, "-c", script)


def test_exclusive_waits_for_running_kernels_and_holds_back_new_ones(cpu):
    other = stoker.device("cpu")
    flags, x = other.zeros(2, "int32"), other.zeros(1, "int32")
    gate, value = np.from_dlpack(flags), np.from_dlpack(x)
    other.kernel(GATED, "gated")(flags)
    other.kernel(STORE, "store")(x, 9)
    eventually(lambda: gate[1])
    threading.Timer(0.2, gate.fill, [1]).start()
    with cpu.exclusive():
        assert gate[0] == 1
        cpu.kernel(STORE, "store")(cpu.zeros(1, "int32"), 1)
        cpu.synchronize()
        assert value[0] == 0
    other.synchronize()
    assert value[0] == 9


def test_bystanders_run_while_a_hold_waits_for_a_long_kernel(cpu):
    slow, bystander = stoker.device("cpu"), stoker.device("cpu")
    flags, x = slow.zeros(2, "int32"), bystander.zeros(1, "int32")
    gate, store = np.from_dlpack(flags), bystander.kernel(STORE, "store")
    slow.kernel(GATED, "gated")(flags)
    eventually(lambda: gate[1])

    def hold():
        with cpu.exclusive():
            return gate[0]

    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(hold)
        until = time.monotonic() + 1
        while time.monotonic() < until:
            store(x, 1)
            bystander.synchronize()
        assert not held.done()
        gate[0] = 1
        assert held.result() == 1


def test_neither_a_hold_nor_the_wait_for_one_outlasts_the_limit(stack):
    stack.configure('[agent]\nhold_limit = "200 ms"\n')
    cpu, other = stoker.device("cpu"), stoker.device("cpu")
    store = other.kernel(STORE, "store")
    with pytest.raises(stoker.Timeout, match="hold_limit"), cpu.exclusive():
        store(other.zeros(1, "int32"), 1)
        other.synchronize()

    flags = other.zeros(2, "int32")
    shared = np.from_dlpack(flags)
    other.kernel(GATED, "gated")(flags, timeout=float("inf"))
    eventually(lambda: shared[1])
    with pytest.raises(stoker.Overloaded, match="kept the device busy"), cpu.exclusive():
        pass
    shared[0] = 1
    other.synchronize()


def test_a_timeout_does_not_count_the_wait_for_an_earlier_kernel_to_unload(cpu):
    store = cpu.kernel("void store(int* x) { *x = 7; }", "store")
    cpu.kernel(SLOW_TO_UNLOAD, "nothing")
    # The executor hears of this new segment only after the kernel that was just dropped.
    x = cpu.empty(4 << 20, "int32")
    store(x, timeout=0.4)
    assert np.from_dlpack(x)[0] == 7
