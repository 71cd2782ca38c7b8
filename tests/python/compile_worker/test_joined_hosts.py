"""`stoker-compile --join`, with a second stack on loopback as the other host."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess

import pytest
from support.compile import triton_project
from support.compile.cxx_project import ENDLESS, LEAN, SLOW, Project, metric, returning, value_of
from support.private_stack import BIN, PrivateStack, descendants, eventually


class Cluster:
    """A pool whose one worker is kept busy, so that only other hosts can build."""

    def __init__(self, stack, folder, cleanup):
        stack.configure('[compile]\nworkers = 1\nlisten = "127.0.0.1:0"\n')
        self.stack, self.cleanup = stack, cleanup
        self.project = Project(stack, folder, {"endless.cpp": ENDLESS, "slow.cpp": SLOW})
        self.blocker = self.start("endless.cpp", LEAN)
        os.kill(self.compiler_of(stack), signal.SIGSTOP)

    def start(self, *arguments):
        client = self.project.start(*arguments)
        self.cleanup.callback(client.wait)
        self.cleanup.callback(client.kill)
        return client

    def join(self, name, rights="build,write", **variables):
        host = PrivateStack(self.project.folder / name)
        self.stack.cli("keys", "allow", host.cli("keys", "show").stdout.strip(), name, rights)
        command = [BIN / "stoker-compile", "--join", self.stack.status()["compile"]["address"]]
        host.output = host.home / "output"
        with host.output.open("w") as log:
            host.daemon = subprocess.Popen(command, env=host.env | variables, stderr=log)
        self.cleanup.callback(host.daemon.wait)
        self.cleanup.callback(host.daemon.kill)
        eventually(lambda: "is ready" in host.output.read_text())
        return host

    def compiler_of(self, host):
        eventually(lambda: host.status()["compile"]["healthy"])
        pool = host.pid("compile")
        eventually(lambda: metric(host, "workers"))  # An earlier one only identifies GCC.
        found = eventually(lambda: [p for p, n in descendants(pool).items() if n == "cc1plus"])
        return found[0]


@pytest.fixture
def cluster(stack, tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Cluster(stack, tmp_path, cleanup)


def test_a_joined_host_builds_for_the_pools_cache(cluster):
    host, project = cluster.join("node7"), cluster.project
    project.write({"k.cpp": returning("N", "#include <cassert>\n#include <n.h>")})
    project.write({"b/n.h": "#define N 4", "bad.cpp": "int x = nope;"})
    assert [project.build("-Ib") for _ in range(2)] == [("built", 4), ("hit", 4)]
    assert "bad.cpp:1:9: error" in project.cxx("-c", "bad.cpp", check=False).stderr
    assert metric(host, "builds_total") == metric(cluster.stack, "jobs_lent_total") == 2
    assert metric(cluster.stack, "joined_hosts") == 1

    client = cluster.start("endless.cpp", LEAN, "-DOTHER")
    cluster.compiler_of(host)
    client.kill()
    eventually(lambda: not descendants(host.daemon.pid))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.full
def test_a_joined_host_builds_cuda_and_triton(cluster):
    host = cluster.join("node7")
    project = triton_project.project_in(cluster.stack, cluster.project.folder / "gpu", 2.0)
    project.write({"k.cu": 'extern "C" __global__ void k(int* x) { *x = 1; }'})
    project.run(BIN / "stoker", "build", "k.cu", "--target", "sm_90", "-o", "k.cubin")
    assert triton_project.build(project, "scale")[0] == ["built"]
    assert (metric(host, "builds_total"), metric(cluster.stack, "retries_total")) == (2, 0)


@pytest.mark.parametrize(
    "fate", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=["killed", "hung", "stopped"]
)
def test_the_build_of_a_lost_host_goes_to_another(cluster, fate):
    first = cluster.join("node7")
    client = cluster.start("slow.cpp", LEAN)
    os.kill(cluster.compiler_of(first), signal.SIGSTOP)
    second = cluster.join("node8")
    first.daemon.send_signal(fate)
    assert client.wait(120) == 0
    assert (cluster.project.results(), value_of(cluster.project.folder / "slow.cpp.so")) == (
        ["built"],
        1,
    )
    assert (metric(cluster.stack, "retries_total"), metric(second, "builds_total")) == (1, 1)


def test_a_host_takes_only_builds_whose_toolchain_it_has_exactly(cluster):
    project = cluster.project
    other = project.patched_compiler("other")
    project.write({"a.cpp": returning(1), "b.cpp": returning(2)})
    project.env["STOKER_CXX"] = str(other)
    waiting = cluster.start("a.cpp")
    eventually(lambda: metric(cluster.stack, "queue_depth") == 1)
    # To a host that joins from now on, the same path holds another compiler.
    own = project.patched_compiler("own")
    shutil.copy(shutil.which("g++"), other)
    del project.env["STOKER_CXX"]

    host = cluster.join("node7")
    assert project.build(source="b.cpp") == ("built", 2)
    assert f"taking no builds for the gcc at {other}" in host.output.read_text()
    assert (waiting.poll(), metric(cluster.stack, "jobs_lent_total")) == (None, 1)

    cluster.join("node8", STOKER_CXX=str(own))
    assert waiting.wait(120) == 0
    assert (project.results()[-1], value_of(project.folder / "a.cpp.so")) == ("built", 1)


def test_a_host_that_may_not_write_is_told_so_and_joins_once_it_may(cluster):
    host = cluster.join("node7", rights="build")
    eventually(lambda: "needs the rights build,write" in host.output.read_text())
    assert not host.status()["compile"]["healthy"]
    key = host.cli("keys", "show").stdout.strip()
    cluster.stack.cli("keys", "allow", key, "node7", "build,write")
    eventually(lambda: host.status()["compile"]["healthy"])
    assert metric(cluster.stack, "joined_hosts") == 1


def test_a_malformed_address_is_refused(stack):
    result = stack.run(BIN / "stoker-compile", "--join", "node7", check=False, timeout=60)
    assert result.returncode == 1
    assert '--join: "node7" is not KEY@HOST:PORT' in result.stderr
