"""Daemons whose installation is deleted, rebuilt, upgraded or moved while they run."""

import json
import os
import select
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.checkpoint.numbered_steps import listed, restored, save_steps, script, state_of
from support.private_stack import BIN, DAEMONS, eventually
from support.stores.mock_store import MockStore, use_endpoint

import stoker
from stoker._native import cache

pytestmark = pytest.mark.filterwarnings("ignore:.*lock")

PROGRAMS = ["stoker", "stoker-executor", *(f"stoker-{daemon}" for daemon in DAEMONS)]
DOUBLE = 'extern "C" void twice(float* x) { *x *= 2; }'


def install(folder):
    folder.mkdir(exist_ok=True)
    for name in PROGRAMS:
        (folder / name).unlink(missing_ok=True)
        shutil.copy2(BIN / name, folder)


@pytest.fixture
def other(stack, tmp_path):
    """The programs of another installation, which has started the stack's daemons."""
    install(tmp_path / "other")
    stack.run(tmp_path / "other/stoker", "up")
    return tmp_path / "other"


def pids(stack):
    return {name: daemon["pid"] for name, daemon in stack.status().items()}


def program_of(stack, daemon):
    return Path(f"/proc/{stack.pid(daemon)}/exe").readlink()


def doubles(device):
    x = device.tensor(torch.ones(1))
    device.kernel(DOUBLE, "twice")(x)
    device.synchronize()
    return torch.from_dlpack(x).item() == 2


@pytest.mark.parametrize("change", ["deleted", "moved", "upgraded"])
def test_status_shows_outdated_daemons_and_up_replaces_them(stack, other, change):
    cache.Client(timeout=60).put("k/old", b"v")
    before = pids(stack)
    if change == "upgraded":
        install(other)
    elif change == "deleted":
        shutil.rmtree(other)
    else:
        other.rename(other.with_name("moved"))
    for name, daemon in stack.status().items():
        assert not daemon["healthy"]
        assert f"{other}/stoker-{name} has been deleted, moved or replaced" in daemon["problem"]
    programs = other if change == "upgraded" else BIN
    stack.run(programs / "stoker", "up")
    for name in DAEMONS:
        assert stack.pid(name) != before[name]
        assert program_of(stack, name) == programs / f"stoker-{name}"
    assert cache.Client(timeout=60).get("k/old").value == b"v"


def test_each_client_replaces_the_daemon_that_it_needs(stack, other, tmp_path):
    shutil.rmtree(other)
    with stoker.device("cpu") as device:
        assert doubles(device)
    save_steps(tmp_path / "run", [1])
    for name in DAEMONS:
        assert program_of(stack, name) == BIN / f"stoker-{name}"


def test_run_replaces_the_cache_though_the_pool_is_connected_to_it(stack, other, tmp_path):
    (tmp_path / "k.cpp").write_text(DOUBLE)
    stack.cli("build", tmp_path / "k.cpp", "--target=cpu", "-o", tmp_path / "k.so")
    eventually(lambda: stack.metrics("cache")["stoker_sessions"] > 0)
    shutil.rmtree(other)
    stack.cli("run", "--", "true")
    for name in ("cache", "compile"):
        assert program_of(stack, name) == BIN / f"stoker-{name}"


def test_many_clients_at_once_replace_each_daemon_once(stack, other):
    shutil.rmtree(other)
    with ThreadPoolExecutor(6) as pool:
        reports = set(pool.map(lambda _: stack.cli("up", "--json").stdout, range(6)))
    assert len(reports) == 1
    for name in DAEMONS:
        assert stack.log(name).count(" is ready ") == 2


def test_two_installations_leave_each_others_daemons_alone(stack, other, tmp_path):
    before = pids(stack)
    stack.cli("up")
    save_steps(tmp_path / "run", [1])
    stack.run(other / "stoker", "up")
    assert pids(stack) == before
    stack.cli("down")
    stack.cli("up")
    before = pids(stack)
    install(other)
    stack.run(other / "stoker", "up")
    assert pids(stack) == before


def test_a_client_that_may_not_start_a_daemon_uses_the_outdated_one(
    stack, other, tmp_path, monkeypatch
):
    before = pids(stack)
    shutil.rmtree(other)
    monkeypatch.setenv("STOKER_AUTOSTART", "0")
    save_steps(tmp_path / "run", [1])
    assert pids(stack) == before


def test_a_stager_stays_for_its_job_and_is_replaced_afterwards(stack, other, tmp_path):
    stager = stack.pid("stager")
    with stoker.Checkpointer(tmp_path / "run", storage_every=100) as checkpoints:
        checkpoints.save(1, state_of(1))
        shutil.rmtree(other)
        assert "it serves on while it is in use" in stack.cli("up").stderr
        assert listed(stack, tmp_path / "run") == {1: "staged"}
        checkpoints.save(2, state_of(2))
        assert stack.pid("stager") == stager
    del checkpoints
    eventually(lambda: not stack.status()["stager"]["healthy"])
    assert restored(tmp_path / "run") == 2
    assert program_of(stack, "stager") == BIN / "stoker-stager"


def test_a_stager_stays_while_it_has_the_only_copy_of_a_dead_jobs_step(
    stack, other, tmp_path, monkeypatch
):
    stager = stack.pid("stager")
    job = script("""
        checkpoints = stoker.Checkpointer("s3://bucket/run", storage_every=100)
        checkpoints.save(1, state_of(1))
        os.kill(os.getpid(), 9)
    """)
    with MockStore() as store:
        use_endpoint(monkeypatch, tmp_path, store.endpoint)
        store.fault = lambda request: (
            (503, "ServiceUnavailable") if "step-1" in request.key else None
        )
        assert stack.run(*job, check=False).returncode == -9
        shutil.rmtree(other)
        stack.cli("up")
        assert stack.pid("stager") == stager
        store.fault = lambda _: None
        eventually(lambda: stack.cli("up") and stack.pid("stager") != stager)
        assert restored("s3://bucket/run") == 1


def test_an_agent_keeps_its_open_devices_while_a_new_one_takes_over(stack, other):
    old = os.pidfd_open(stack.pid("agent"))
    with stoker.device("cpu") as device:
        (models,) = stack.home.glob("hosts/*/agent/models")
        (models / "loaded").touch()
        shutil.rmtree(other)
        for _ in range(2):
            with stoker.device("cpu") as newer:
                assert doubles(newer)
        assert program_of(stack, "agent") == BIN / "stoker-agent"
        assert doubles(device)
        assert (models / "loaded").exists()
    del device
    assert select.select([old], [], [], 60)[0]
    os.close(old)
    assert json.loads(stack.cli("up", "--json").stdout)["daemons"]["agent"]["healthy"]
