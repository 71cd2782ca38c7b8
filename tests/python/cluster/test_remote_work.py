"""A pool's workers and an agent, serving other hosts."""

import os
import signal
import sys

from support.private_stack import descendants, eventually

LAUNCH = """
import sys, numpy, stoker
try:
    device = stoker.device(sys.argv[1])
    x = device.tensor(numpy.arange(4, dtype="int32"))
    device.kernel('extern "C" void last(int* x) { x[3] = 42; }', "last")(x)
    print(numpy.from_dlpack(x).tolist())
except stoker.Error as error:
    print(error)
"""


def test_an_agent_runs_kernels_only_for_a_key_that_may(network):
    far, near = network.add("far"), network.add("near")
    far.set_up()
    launch = [sys.executable, "-c", LAUNCH, f"cpu@{far.address('agent')}"]
    far.allow(near, "read,write,build")
    assert "near may not run" in near.run(*launch).stdout
    far.allow(near, "run")
    assert near.run(*launch).stdout == "[0, 1, 2, 42]\n"


def test_a_worker_builds_for_another_hosts_pool(network, tmp_path):
    head, worker = network.add("head"), network.add("worker")
    head.set_up(compile="workers = 1")
    head.allow(worker, "build,write")
    build = ["stoker", "build", "--target", "cpu", "-o", "out.so"]
    (tmp_path / "slow.cpp").write_text('#include <regex>\nstd::regex slow("a");\n')
    (tmp_path / "k.cpp").write_text('extern "C" int k() { return 7; }\n')

    blocker = head.start(*build, "slow.cpp", cwd=tmp_path)
    eventually(lambda: head.metrics("compile")["stoker_compile_workers"])
    pool = head.pid("compile")
    compilers = eventually(lambda: [p for p, n in descendants(pool).items() if n == "cc1plus"])
    os.kill(compilers[0], signal.SIGSTOP)
    joined = worker.start("stoker-compile", "--join", head.address("compile"))
    head.run(*build, "k.cpp", cwd=tmp_path)
    assert worker.metrics("compile")["stoker_compile_builds_total"] == 1
    assert head.metrics("compile")["stoker_compile_jobs_lent_total"] == 1
    for process in (blocker, joined):
        process.kill()
        process.wait()
