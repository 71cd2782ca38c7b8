"""Trouble in the pool or the cache neither fails nor hangs a build."""

import contextlib
import json
import os
import select
import shutil
import signal
from pathlib import Path

import pytest
from support.compile.cxx_project import (
    ENDLESS,
    LEAN,
    SHARED,
    SLOW,
    Project,
    doubling,
    metric,
    returning,
    value_of,
)
from support.private_stack import BIN, REPOSITORY, descendants, eventually


@pytest.fixture
def project(stack, tmp_path):
    return Project(stack, tmp_path, {"k.cpp": returning(1)})


def start_frozen(project, name):
    """Starts a slow build and stops its compiler. Gives the client and the pool's processes."""
    assert project.build() == ("built", 1)
    pool = project.stack.pid("compile")
    project.write({name: SLOW})
    client = project.start(name, LEAN)
    family = eventually(
        lambda: (found := descendants(pool)) and "cc1plus" in found.values() and found
    )
    os.kill(next(pid for pid in family if family[pid] == "cc1plus"), signal.SIGSTOP)
    return client, family


def all_end(handles):
    for handle in handles:
        assert select.select([handle], [], [], 30)[0]
        os.close(handle)


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_killed_pool_leaves_no_orphan_and_its_client_carries_on(project):
    client, family = start_frozen(project, "slow.cpp")
    handles = [os.pidfd_open(pid) for pid in family]
    project.stack.kill("compile")
    all_end(handles)
    assert client.wait(120) == 0
    assert value_of(project.folder / "slow.cpp.so") == 1
    assert project.results()[-1] == "built"


@pytest.mark.parametrize("victim", ["bwrap", "cc1plus"])
def test_a_killed_worker_is_replaced_for_everyone_waiting(project, victim):
    first, family = start_frozen(project, "slow.cpp")
    second = project.start("slow.cpp", LEAN)
    eventually(lambda: metric(project.stack, "requests_merged_total") == 1)
    handles = [os.pidfd_open(pid) for pid in family]
    os.kill(next(pid for pid in family if family[pid] == victim), signal.SIGKILL)
    all_end(handles)
    assert (first.wait(120), second.wait(120)) == (0, 0)
    assert sorted(project.results()[1:]) == ["built", "hit"]
    assert metric(project.stack, "retries_total") == 1


def test_a_slow_build_is_awaited_past_the_time_allowed_to_a_silent_pool(project):
    client, family = start_frozen(project, "slow.cpp")
    assert not select.select([client.stderr], [], [], 4.5)[0]
    os.kill(next(pid for pid in family if family[pid] == "cc1plus"), signal.SIGCONT)
    assert client.wait(120) == 0
    assert project.results() == ["built", "built"]


def test_a_killed_client_takes_its_build_with_it(project):
    client, family = start_frozen(project, "slow.cpp")
    handles = [os.pidfd_open(pid) for pid in family]
    client.kill()
    client.wait()
    all_end(handles)
    assert metric(project.stack, "jobs_cancelled_total") == 1


@pytest.mark.parametrize(
    ("limit", "value", "source"),
    [
        ("time", "4 s", ENDLESS),
        ("memory", "200 MiB", "int a[] = {\n" + doubling("1,", 40) + "};"),
        ("output", "1 MiB", "char a[4 << 20] = {1};"),
    ],
    ids=["time", "memory", "output"],
)
def test_a_limit_stops_only_the_build_that_passes_it(project, limit, value, source):
    project.stack.configure(f'[compile]\nworkers = 2\njob_{limit}_limit = "{value}"\n')
    project.write({"bad.cpp": source})
    bad = project.start("bad.cpp", LEAN)
    assert project.build() == ("built", 1)
    message = bad.communicate(timeout=120)[1]
    assert bad.returncode == 1
    assert f"{limit} limit of {value}; raise compile.job_{limit}_limit" in message


def test_many_clients_build_each_kernel_once_within_the_pools_cpus(project):
    project.run("taskset", "-c", min(os.sched_getaffinity(0)), BIN / "stoker", "up")
    project.run(BIN / "stoker", "build", "k.cpp", "-o", "k.so")
    assert metric(project.stack, "workers_limit") == 1
    project.write({f"{n}.cpp": returning(n) for n in range(3)})
    clients = [project.start(f"{n}.cpp") for _ in range(8) for n in range(3)]
    assert [client.wait(120) for client in clients] == [0] * 24
    assert sorted(project.results()) == ["built"] * 3 + ["hit"] * 21
    assert [value_of(project.folder / f"{n}.cpp.so") for n in range(3)] == [0, 1, 2]
    assert metric(project.stack, "builds_total") == 4
    assert metric(project.stack, "workers") == 0
    assert descendants(project.stack.pid("compile")) == {}


def test_a_pool_in_a_container_keeps_to_its_quota_of_cpus(project):
    hierarchies = (line.split(":")[1] for line in Path("/proc/self/cgroup").read_text().split())
    project.write({f"cgroup/{name}/cpu.max": "100000 100000" for name in hierarchies})
    container = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", "cgroup", "/sys/fs/cgroup"]
    project.run(*container, BIN / "stoker", "up")
    assert metric(project.stack, "workers_limit") == 1


def test_a_hung_cache_and_pool_are_waited_for_once(project):
    assert project.build() == ("built", 1)
    stack = project.stack
    with stopped(stack.pid("cache")), contextlib.ExitStack() as held:
        pool = stack.pid("compile")
        assert project.build("-DNEW") == ("built", 1)
        held.enter_context(stopped(pool))
        assert project.build() == ("local", 1)
        for _ in range(100):
            project.cxx("-c", "k.cpp")
    records = project.records()[-100:]
    assert {(r["result"], r["cache_error"]) for r in records} == {("local", True)}
    # Had each waited for a deadline, it would have taken 2 s or more.
    assert sum(record["seconds"] > 2 for record in records) < 5
    eventually(lambda: project.build() == ("hit", 1))
    eventually(lambda: project.build("-DAGAIN")[0] == "built")


def test_a_product_that_the_cache_has_no_room_for_is_still_delivered(stack, tmp_path):
    stack.configure('[cache]\nsize_cap = "16 MiB"\n')
    project = Project(stack, tmp_path, {"k.cpp": returning(1)})
    (tmp_path / "noise").write_bytes(os.urandom(15 << 20))
    project.run("ld", "-r", "-z", "noexecstack", "-b", "binary", "noise", "-o", "noise.o")
    assert [project.build("noise.o") for _ in range(2)] == [("built", 1)] * 2
    assert metric(stack, "store_errors_total") == 2


def test_a_build_needs_neither_daemons_nor_a_home(project):
    project.env["STOKER_AUTOSTART"] = "0"
    assert project.build() == ("local", 1)
    project.env = project.env | {
        "STOKER_AUTOSTART": "1",
        "STOKER_HOME": str(project.folder / "k.cpp/x"),
    }
    assert project.build() == ("local", 1)


def test_clearing_the_cache_under_running_builds_harms_none(project):
    assert project.build() == ("built", 1)
    for _ in range(5):
        clients = [project.start("k.cpp") for _ in range(3)]
        project.stack.cli("cache", "clear")
        assert value_of(project.folder / "k.so") == 1
        assert [client.wait(120) for client in clients] == [0] * 3
        assert value_of(project.folder / "k.cpp.so") == 1
    assert project.results().count("built") > 1


def test_a_cleaner_in_the_pools_scratch_folder_changes_no_result(project):
    project.write({"k.cpp": returning("N + M", "#include <n.h>")})
    project.write({"a/n.h": "#define N 10", "b/n.h": "#define N 20"})
    assert project.build("-Ia", "-Ib", "-DM=1") == ("built", 11)
    (scratch,) = project.stack.home.glob("hosts/*/compile/scratch")
    next(scratch.rglob("a/n.h")).unlink()
    assert project.build("-Ia", "-Ib", "-DM=2") == ("built", 12)
    shutil.rmtree(scratch)
    assert project.build("-Ia", "-Ib", "-DM=3") == ("built", 13)


def test_without_a_sandbox_only_a_private_pool_starts_unasked(project):
    project.script("bin/bwrap", "echo 'bwrap: no user namespaces' >&2; exit 1")
    project.env["PATH"] = f"{project.folder}/bin:{project.stack.env['PATH']}"
    shared = project.run(BIN / "stoker-compile", check=False, timeout=60)
    assert shared.returncode == 1
    assert "no user namespaces" in shared.stderr
    assert "compile.allow_unconfined" in shared.stderr

    project.write(
        {"k.cpp": returning("N", "#include <cassert>\n#include <n.h>"), "b/n.h": "#define N 1"}
    )
    assert project.build("-Ib", "-g1") == ("built", 1)
    assert "unconfined: bwrap: no user" in project.stack.cli("run", "--", "true").stderr
    assert metric(project.stack, "sandboxed") == 0

    unconfined = (project.folder / "k.so").read_bytes()
    project.stack.cli("down")
    shutil.rmtree(project.stack.home / "hosts")
    del project.env["PATH"]
    assert project.build("-Ib", "-g1") == ("built", 1)
    assert metric(project.stack, "sandboxed") == 1
    assert "unconfined" not in project.stack.cli("run", "--", "true").stderr
    assert (project.folder / "k.so").read_bytes() == unconfined


def test_heavy_leading_headers_are_precompiled_and_follow_edits(project):
    padding = "// padding\n" * 400_000
    flags = ["-Ib", "-include", "b/forced.h"]
    project.write({"b/forced.h": "enum { F = 100 };"})
    for base in (10, 20):
        project.write({"b/big.h": f"{padding}enum {{ N = {base} }};\n#warning from the header\n"})
        for n in range(3):
            project.write(
                {"k.cpp": returning(f"F + N + {n} + 1000 * __LINE__", "#include <big.h>")}
            )
            assert "from the header" in project.cxx(*SHARED, "k.cpp", *flags, "-o", "k.so").stderr
            assert value_of(project.folder / "k.so") == 2100 + base + n
    assert project.results() == ["built"] * 6
    assert metric(project.stack, "precompiled_builds_total") == 4


def test_headers_precompiled_ahead_serve_the_first_build_and_store_nothing(project):
    heavy = "// padding\n" * 400_000 + "enum { N = 7 };\n"
    project.write({"b/big.h": heavy, "k.cpp": returning("N", "#include <big.h>")})
    command = [*SHARED, "k.cpp", "-Ib", "-o", "k.so"]
    project.cxx("--stoker-precompile", *command)
    assert not (project.folder / "k.so").exists()
    assert metric(project.stack, "builds_total") == 0
    assert json.loads(project.stack.cli("cache", "ls", "--json").stdout)["entries"] == []

    project.cxx(*command)
    assert value_of(project.folder / "k.so") == 7
    assert project.results() == ["built"]
    assert metric(project.stack, "precompiled_builds_total") == 1


@pytest.mark.parametrize(
    ("pragma", "source"),
    [
        ("pack(push, 1)", "struct S { char a; long b; }; long f() { return sizeof(S); }"),
        ("GCC visibility push(hidden)", "long f() { return 1; }"),
        ('GCC optimize("O1")', "long f(long a) { return a / 3; }"),
        ('GCC diagnostic ignored "-Wunused-variable"', "void f() { int unused; }"),
    ],
    ids=["pack", "visibility", "optimize", "diagnostic"],
)
def test_a_pragma_that_a_heavy_header_leaves_in_force_still_holds(
    shared_stack, tmp_path, pragma, source
):
    project = Project(shared_stack, tmp_path)
    project.write({"b/big.h": "// padding\n" * 400_000 + f"#pragma {pragma}\n"})
    for n in range(2):
        project.write({"k.cpp": f"#include <big.h>\n{source} int v{n};"})
        flags = ["-c", "k.cpp", "-Ib", "-Wall", "-Werror"]
        project.cxx(*flags)
        project.run("g++", *flags, "-o", "real.o")
        assert (tmp_path / "k.o").read_bytes() == (tmp_path / "real.o").read_bytes()
    assert project.results() == ["built"] * 2


def test_a_file_system_that_is_busy_and_slow_to_show_files_fails_no_build(project):
    source = REPOSITORY / "tests/python/support/faults/lagging_nfs.cpp"
    project.run("g++", *SHARED, source, "-o", "nfs.so")
    project.env["LD_PRELOAD"] = str(project.folder / "nfs.so")
    project.write({"k.cpp": returning("N", "#include <n.h>"), "b/n.h": "#define N 6"})
    for flag in ("-O1", "-O2"):  # The second pool finds what the first could not remove.
        clients = [project.start("k.cpp", "-Ib", flag) for _ in range(8)]
        assert [client.wait(120) for client in clients] == [0] * 8
        assert value_of(project.folder / "k.cpp.so") == 6
        assert project.stack.status()["compile"]["healthy"]
        project.stack.cli("down")
        assert list(project.stack.home.glob("hosts/*/compile/scratch/*"))
