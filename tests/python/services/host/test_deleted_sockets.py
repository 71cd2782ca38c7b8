"""Daemons whose sockets, locks or folders are deleted under them, as cleaners of old files do."""

import os
import select
import shutil
import signal
import subprocess

import pytest
from support.checkpoint.numbered_steps import listed, restored, save_steps, state_of
from support.private_stack import BIN, eventually

import stoker
from stoker._native import cache

pytestmark = pytest.mark.filterwarnings("ignore:.*lock")

FILES = {
    "sockets": "hosts/*/run/*.[rs][pi][cd]*",
    "one socket": "hosts/*/run/*.rpc",
    "locks": "hosts/*/run/*.lock",
    "all files": "hosts/*/run/*",
}
FOLDERS = {"run folder": "hosts/*/run", "home": "hosts"}


def delete(stack, what):
    paths = list(stack.home.glob((FILES | FOLDERS)[what]))
    assert paths
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def pids(stack):
    return {name: daemon["pid"] for name, daemon in stack.status().items()}


@pytest.mark.parametrize("what", FILES)
def test_up_mends_the_daemons_that_are_running(stack, what):
    stack.cli("up")
    before = pids(stack)
    delete(stack, what)
    stack.cli("up")
    assert pids(stack) == before
    assert stack.run("stoker-stager", check=False, timeout=60).returncode == 1


@pytest.mark.parametrize("what", FILES | FOLDERS)
def test_a_step_that_is_only_in_memory_is_found_and_its_job_goes_on(stack, tmp_path, what):
    with stoker.Checkpointer(tmp_path, storage_every=100) as checkpoints:
        checkpoints.save(1, state_of(1))
        stager = stack.pid("stager")
        for look, expected in [
            (lambda: restored(tmp_path), 1),
            (lambda: listed(stack, tmp_path), {1: "staged"}),
            (lambda: stack.pid("stager"), stager),
        ]:
            delete(stack, what)
            assert look() == expected
            stack.cli("up")
        assert stack.pid("stager") == stager
        checkpoints.save(2, state_of(2))
    assert restored(tmp_path) == 2


@pytest.mark.parametrize("what", ["locks", *FOLDERS])
def test_down_still_finds_the_stager_and_has_it_write(stack, tmp_path, what):
    with stoker.Checkpointer(tmp_path, storage_every=100) as checkpoints:
        checkpoints.save(1, state_of(1))
        stager = os.pidfd_open(stack.pid("stager"))
        delete(stack, what)
        stack.cli("down")
        assert select.select([stager], [], [], 0)[0]
        os.close(stager)
        assert listed(stack, tmp_path) == {1: "committed"}


def test_a_cache_in_use_keeps_its_store_without_its_run_folder(stack):
    client = cache.Client(timeout=60)
    client.put("k/old", b"v")
    before = stack.pid("cache")
    delete(stack, "run folder")
    assert cache.Client(timeout=60).get("k/old").value == b"v"
    assert stack.pid("cache") == before


def test_a_deleted_home_gets_an_empty_cache_at_once(stack):
    client = cache.Client(timeout=60)
    client.put("k/old", b"v")
    delete(stack, "home")
    lookup = cache.Client(timeout=60).get("k/old")
    assert (lookup.value, lookup.error) == (None, None)


def test_an_open_device_outlasts_the_agents_sockets(stack):
    with stoker.device("cpu") as device:
        before = stack.pid("agent")
        delete(stack, "run folder")
        with stoker.device("cpu"):
            device.synchronize()
        assert stack.pid("agent") == before


def test_an_idle_daemon_makes_its_sockets_again_unasked(stack):
    with subprocess.Popen([BIN / "stoker-stager"], stderr=subprocess.DEVNULL) as stager:
        try:
            eventually(lambda: stack.status()["stager"]["healthy"])
            delete(stack, "all files")
            eventually(lambda: len(list(stack.home.glob("hosts/*/run/stager.*"))) == 3)
        finally:
            stager.terminate()


def test_no_second_stager_starts_beside_one_that_is_slow_to_answer(stack, tmp_path):
    with stoker.Checkpointer(tmp_path / "first") as checkpoints:
        checkpoints.save(1, state_of(1))
        stager = stack.pid("stager")
        os.kill(stager, signal.SIGSTOP)
        try:
            delete(stack, "run folder")
            up = subprocess.Popen([BIN / "stoker", "up"], stdout=subprocess.DEVNULL)
            eventually(lambda: len(list(stack.home.glob("hosts/*/run/*.side"))) >= 3)
        finally:
            os.kill(stager, signal.SIGCONT)
        assert up.wait() == 0
        save_steps(tmp_path / "second", [1])
        assert stack.pid("stager") == stager
