"""The stager's memory never kills a job, and neither does a limit that it meets."""

import os
import resource
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from support.checkpoint.exactness import assert_same
from support.checkpoint.numbered_steps import listed, restored, script
from support.private_stack import BIN, eventually
from support.stores.mock_store import MockStore, use_endpoint

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*lock")

MIB = 1 << 20


def slot_bytes(stack):
    return sum(v for k, v in stack.metrics("stager").items() if "stager_slot_bytes" in k)


def slots_of(pid):
    """The resident bytes of the slots that a process maps."""
    return sum(m.rss for m in psutil.Process(pid).memory_maps() if "stoker-slot" in m.path)


@pytest.fixture
def shown_cgroup(stack, tmp_path):
    """Starts a stager that sees a cgroup of 1 GiB. The function sets how much is free."""
    (cgroup := tmp_path / "cgroup").mkdir()
    (cgroup / "memory.max").write_text(f"{1024 * MIB}\n")

    def set_free(mebibytes):
        (draft := cgroup / "draft").write_text(f"{(1024 - mebibytes) * MIB}\n")
        draft.replace(cgroup / "memory.current")

    set_free(1024)
    container = ["bwrap", "--dev-bind", "/", "/", "--bind", cgroup, "/sys/fs/cgroup"]
    with subprocess.Popen([*container, BIN / "stoker-stager"], env=stack.env):
        eventually(lambda: stack.status()["stager"]["healthy"])
        yield set_free
        stack.cli("down")


@pytest.mark.parametrize(("free", "slots"), [(1000, 2), (120, 1), (70, 0)])
def test_a_job_gets_only_the_slots_that_leave_it_room(tmp_path, stack, shown_cgroup, free, slots):
    shown_cgroup(free)
    job = script("""
        with stoker.Checkpointer("run") as checkpoints:
            state = {"w": torch.zeros(8 << 20)}
            for step in range(4):
                checkpoints.save(step, state)
                state["w"] += 1
            checkpoints.restore(state)
        assert state["w"].eq(3).all()
    """)
    result = stack.run(*job, cwd=tmp_path)
    assert stack.metrics("stager")["stoker_stager_slots_made_total"] == slots
    assert result.stderr.count("straight to storage") == (slots == 0)
    assert list(listed(stack, tmp_path / "run")) == [3, 2, 1, 0]


def test_stored_slots_are_given_back_when_memory_runs_short(tmp_path, stack, shown_cgroup):
    job = script("""
        with stoker.Checkpointer("run") as checkpoints:
            for step in range(3):
                checkpoints.save(step, {"w": torch.ones(4 << 20) * step}).wait()
            print(flush=True)
            input()
            checkpoints.save(3, state_of(3))
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(job, cwd=tmp_path, env=stack.env, **pipes) as trainer:
        trainer.stdout.readline()
        assert slots_of(trainer.pid) >= 16 * MIB
        shown_cgroup(10)
        eventually(lambda: slot_bytes(stack) == 0 and slots_of(trainer.pid) < MIB)
        trainer.communicate(b"\n")
    assert (trainer.returncode, restored(tmp_path / "run")) == (0, 3)


def test_a_job_that_fits_its_cgroup_with_torch_save_fits_with_stoker(tmp_path, stack, limited):
    job = script("""
        state = {"w": torch.ones(100 << 20)}
        with stoker.Checkpointer("run", keep=1) as checkpoints:
            checkpoints.restore(state)
            for step in range(3):
                activations = torch.ones(100 << 20)
                del activations
                checkpoints.save(step, state)
    """)
    stack.run(*limited(1250), *job, cwd=tmp_path)
    assert list(listed(stack, tmp_path / "run")) == [2]


@pytest.mark.parametrize("place", ["directory", "bucket"])
def test_every_kind_of_tensor_is_written_through_exactly(tmp_path, stack, monkeypatch, place):
    stack.configure('[stager]\nmemory_budget = "1 MiB"\n')
    shared = torch.rand(1500, 1000)
    state = {
        "shared": [shared, shared],
        "transposed": shared.t(),
        "long rows": torch.rand(1_200_000, 2).t(),
        "conjugate": torch.rand(5, dtype=torch.complex64).conj(),
        "odd": [torch.zeros(0), torch.tensor(3), torch.ones(3, dtype=torch.bool)],
        "epoch": 7,
    }
    with MockStore() as store:
        use_endpoint(monkeypatch, tmp_path, store.endpoint)
        run = tmp_path if place == "directory" else "s3://bucket/run"
        with stoker.Checkpointer(run) as checkpoints:
            with pytest.warns(RuntimeWarning, match="straight to storage"):
                checkpoints.save(1, state)
            checkpoints.restore(loaded := {})
        assert_same(loaded, state)
        stack.cli("checkpoint", "verify", run)


@pytest.mark.parametrize(("ending", "is_kept"), [("", False), ("sys.exit(3)", True)])
def test_slots_go_when_their_job_succeeds_or_its_directory_is_deleted(
    tmp_path, stack, ending, is_kept
):
    job = f"checkpoints = stoker.Checkpointer('run'); checkpoints.save(1, state_of(1)); {ending}"
    stack.run(*script(job), cwd=tmp_path, check=False)
    if is_kept:
        with stoker.Checkpointer(tmp_path / "run") as checkpoints:
            assert (checkpoints.restore({}), checkpoints.restored_from) == (1, "memory")
        stack.run("rm", "-r", tmp_path / "run")
    eventually(lambda: slot_bytes(stack) == 0)


def test_a_forked_loader_keeps_no_slot_alive(tmp_path, stack):
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"w": torch.ones(4 << 20)}).wait()
        list(loader)
    [worker] = loader._iterator._workers
    descriptors = Path(f"/proc/{worker.pid}/fd").iterdir()
    slots = [path for path in descriptors if "stoker-slot" in os.readlink(path)]
    assert slots and slots_of(worker.pid) == 0
    eventually(lambda: sum(path.stat().st_blocks * 512 for path in slots) < MIB)


def test_restore_warns_of_what_would_fail_or_slow_the_first_save(tmp_path, stack, monkeypatch):
    stack.configure('[stager]\nmemory_budget = "1 KiB"\n')
    with pytest.warns(RuntimeWarning, match="straight to storage.*memory_budget"):
        assert restored(tmp_path / "run") is None
    (tmp_path / "not a folder").touch()
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "not a folder/home"))
    with pytest.warns(RuntimeWarning, match="no save will.*not a folder"):
        assert restored(tmp_path / "run") is None


def test_a_dead_jobs_step_outlasts_a_time_when_the_stager_gets_no_thread_or_memory(tmp_path, stack):
    job = script("""
        checkpoints = stoker.Checkpointer("run", storage_every=100)
        checkpoints.save(5, state_of(5))
        print(flush=True)
        input()
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(job, cwd=tmp_path, env=stack.env, **pipes) as trainer:
        trainer.stdout.readline()
        stager = psutil.Process(stack.pid("stager"))
        # Neither a new thread's stack nor its heap then fits. This limit binds root too.
        stager.rlimit(resource.RLIMIT_AS, (stager.memory_info().vms, -1))
        trainer.kill()
    time.sleep(2)
    stager.rlimit(resource.RLIMIT_AS, (-1, -1))
    eventually((tmp_path / "run/step-5/stoker.json").exists)
    assert stager.status() != psutil.STATUS_ZOMBIE
    assert restored(tmp_path / "run") == 5
