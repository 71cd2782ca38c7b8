"""Steps, snapshots and failures, as a trainer on one rank sees them."""

import itertools
import os
import re
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import flip_byte_of
from support.checkpoint.jobs import KILLED, die, run_job
from support.checkpoint.training import new_run, train
from support.private_stack import eventually

import stoker
from stoker._checkpoint.restore.sources import opening
from stoker._checkpoint.save import saver

# Without its capabilities, root is held to permissions and limits like anyone else.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []


def steps_in(directory):
    return sorted(int(path.name.removeprefix("step-")) for path in directory.glob("step-*"))


def weights(step):
    return {"w": torch.arange(4096.0) + 10_000 * step}


def save_steps(directory, steps, **options):
    with stoker.Checkpointer(directory, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, weights(step))


def restored(directory, **options):
    with stoker.Checkpointer(directory) as checkpoints:
        step = checkpoints.restore(state := weights(-1), **options)
    assert torch.equal(state["w"], weights(-1 if step is None else step)["w"])
    return step


def test_without_a_checkpoint_the_state_is_left_alone(tmp_path):
    assert restored(tmp_path / "not yet" / "thère") is None
    with pytest.raises(stoker.NotFound, match="no complete step 3"):
        restored(tmp_path, step=3)


def test_the_state_may_change_as_soon_as_save_returns(tmp_path):
    state = {"w": torch.ones(1 << 22), "counter": torch.tensor(0), "seen": [0]}
    addresses = [state["w"].data_ptr(), state["counter"].data_ptr()]
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in range(4):
            checkpoints.save(step, state)
            state["w"] += 1
            state["counter"] += 1
            state["seen"].append(step + 1)
    assert [state["w"].data_ptr(), state["counter"].data_ptr()] == addresses
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in range(4):
            checkpoints.restore(state, step=step)
            assert state["w"].eq(step + 1).all()
            assert (state["counter"].item(), state["seen"]) == (step, list(range(step + 1)))


def test_a_reused_plan_follows_new_memory_and_a_new_form_is_planned_again(tmp_path, monkeypatch):
    plans = []
    layout = saver.Layout
    monkeypatch.setattr(saver, "Layout", lambda *args: plans.append(1) or layout(*args))
    a, b = torch.zeros(2, 2), torch.arange(4.0).view(2, 2)
    states = [
        {"x": a, "y": a, "note": ""},
        {"x": b, "y": b, "note": "longer" * 1000},
        {"x": a, "y": b, "note": ""},
        {"x": a, "y": b.t(), "note": ""},
        {"x": a.int(), "y": b.t(), "note": ""},
        {"x": a.view(4), "z": b, "note": ""},
    ]
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step, state in enumerate(states):
            checkpoints.save(step, state).wait()
        assert len(plans) == len(states) - 1
        for step, state in enumerate(states):
            checkpoints.restore(loaded := {}, step=step)
            assert repr(loaded) == repr(state)


def test_a_hundred_saves_leak_no_memory_or_descriptors(tmp_path, stack):
    state = {"w": torch.ones(1 << 20), "t": torch.ones(512, 512).t()}
    with stoker.Checkpointer(tmp_path, keep=1) as checkpoints:

        def usage_after(steps):
            handles = [checkpoints.save(step, state) for step in steps]
            handles[-1].wait()
            processes = psutil.Process(), psutil.Process(stack.pid("stager"))
            return [(p.memory_info().rss, p.num_fds()) for p in processes]

        before, after = usage_after(range(10)), usage_after(range(10, 110))
    assert stack.metrics("stager")["stoker_stager_slots_made_total"] == 2
    for (memory, descriptors), (later_memory, later_descriptors) in zip(before, after, strict=True):
        assert later_memory - memory < 20 << 20
        assert later_descriptors <= descriptors + 4


def test_keep_and_keep_every_choose_what_stays(tmp_path):
    save_steps(tmp_path, range(1, 9), keep=2, keep_every=3)
    assert steps_in(tmp_path) == [3, 6, 7, 8]


def test_storage_every_writes_some_steps_and_the_last(tmp_path):
    save_steps(tmp_path, [1, 2, 3, 4, 5, 9, 10, 11], storage_every=4)
    assert steps_in(tmp_path) == [4, 9, 11]


def test_newest_means_most_recently_saved(tmp_path):
    save_steps(tmp_path, [1, 2, 5])
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(weights(0), step=1) == 1
        checkpoints.save(3, weights(3))
    assert restored(tmp_path) == 3
    assert restored(tmp_path, step=5) == 5


def test_a_run_that_forgot_to_restore_does_not_overwrite(tmp_path):
    save_steps(tmp_path, [5])
    with pytest.raises(stoker.Error, match="overwrite"):
        save_steps(tmp_path, [0])
    save_steps(tmp_path, [0], overwrite=True)
    assert restored(tmp_path) == 0


def train_and_die(rank, directory, options):
    state = new_run(1)
    checkpoints = stoker.Checkpointer(directory, **options)
    checkpoints.restore(state)
    for step in range(1, 4):
        train(state, 1)
        checkpoints.save(step, state)
    die()


@pytest.mark.parametrize("options", [{}, {"storage_every": 100}], ids=["durable", "memory only"])
def test_a_step_survives_sigkill_the_moment_that_save_returns(tmp_path, options):
    assert run_job(1, train_and_die, tmp_path, options) == [KILLED]
    expected = train(new_run(1), 6)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(state := new_run(2)) == 3
        assert checkpoints.restored_from == "memory"
    assert train(state, 3) == expected
    assert (tmp_path / "step-3" / ".metadata").exists()


def test_a_deleted_run_is_not_resumed_from_memory(tmp_path):
    run_job(1, train_and_die, tmp_path / "run", {})
    with stoker.Checkpointer(tmp_path / "run") as checkpoints:
        assert checkpoints.restore(new_run(2)) == 3
    shutil.rmtree(tmp_path / "run")
    assert restored(tmp_path / "run") is None


def test_an_exception_leaves_the_last_step_in_memory(tmp_path):
    with pytest.raises(ZeroDivisionError), stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, weights(1))
        raise ZeroDivisionError
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert (checkpoints.restore(weights(0)), checkpoints.restored_from) == (1, "memory")


def truncate(step_directory, _):
    (file,) = step_directory.glob("*.distcp")
    os.truncate(file, 5000)
    return file


@pytest.mark.parametrize("damage", [flip_byte_of, truncate])
def test_damage_is_named_and_an_older_step_is_taken(tmp_path, damage):
    save_steps(tmp_path, [1, 2])
    file = damage(tmp_path / "step-2", weights(2)["w"])
    with pytest.raises(stoker.Corrupt, match=r"try \[1\]") as raised:
        restored(tmp_path, step=2)
    assert file.name in str(raised.value)
    assert " w" in str(raised.value).replace("'", "").replace('"', "")
    with pytest.warns(RuntimeWarning, match="skipped step 2"):
        assert restored(tmp_path) == 1
    damage(tmp_path / "step-1", weights(1)["w"])
    with pytest.raises(stoker.Corrupt, match=r"no checkpoint in .* is intact"):
        restored(tmp_path)


@pytest.mark.parametrize("text", ["", "{"], ids=["empty", "invalid"])
def test_a_step_with_a_damaged_manifest_is_skipped_with_a_warning(tmp_path, text):
    save_steps(tmp_path, [1, 2])
    (tmp_path / "step-2" / "stoker.json").write_text(text)
    with pytest.warns(RuntimeWarning, match="skipped step 2"):
        assert restored(tmp_path) == 1


def test_a_copied_directory_and_a_single_step_can_be_restored(tmp_path):
    save_steps(tmp_path / "run", [1, 2])
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert restored(tmp_path / "copy") == 2
    assert restored(tmp_path / "copy" / "step-1") == 1


def test_a_failure_reaches_the_trainer_once_and_the_next_save_works(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, weights(0)).wait()
        for step in (1, 3, 5):
            (tmp_path / f"step-{step}").write_text("in the way")
        with pytest.raises(stoker.Error, match="step-1"):
            checkpoints.save(1, weights(1)).wait()
        checkpoints.save(2, weights(2)).wait()

        eventually(checkpoints.save(3, weights(3)).done)
        with pytest.raises(stoker.Error, match="step-3"):
            checkpoints.save(4, weights(4))
        with pytest.raises(stoker.Error, match="step-5"):
            checkpoints.save(5, weights(5))
            checkpoints.close()
    assert restored(tmp_path, step=4) == 4


def test_a_script_that_never_closes_waits_at_exit_and_reports_failure(tmp_path, shared_stack):
    script = (
        "import os, stoker, torch\n"
        "stoker.Checkpointer('dropped').save(1, {'w': torch.ones(1 << 24)})\n"
        "kept = stoker.Checkpointer('kept', storage_every=10)\n"
        "kept.save(1, {'w': torch.ones(1 << 24)})\n"
        "failing = stoker.Checkpointer('failing')\n"
        "os.mkdir('failing'); open('failing/step-1', 'w').close()\n"
        "failing.save(1, {})\n"
    )
    result = shared_stack.run(sys.executable, "-c", script, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert (tmp_path / "dropped/step-1/stoker.json").exists()
    assert (tmp_path / "kept/step-1/stoker.json").exists()
    assert "failing/step-1 was not saved" in result.stderr


def save_without_pause(rank, directory):
    with stoker.Checkpointer(directory, keep=1) as checkpoints:
        for step in itertools.count(1):
            checkpoints.save(step, weights(step))
            if (directory / "stop").exists():
                return


def test_a_reader_always_finds_a_step_while_a_writer_prunes(tmp_path):
    save_steps(tmp_path, [0])
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        writer = pool.submit(run_job, 1, save_without_pause, tmp_path)
        try:
            seen = set()
            while len(seen) < 100 and not writer.done():
                seen.add(restored(tmp_path))
        finally:
            (tmp_path / "stop").touch()
        writer.result()
    assert None not in seen


def test_a_step_pruned_between_listing_and_opening_gives_way_to_the_next(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    open_candidate = opening.open_step

    def prune_then_open(candidate, *arguments):
        if candidate.step == 1:
            save_steps(tmp_path, [2], keep=1)
        return open_candidate(candidate, *arguments)

    monkeypatch.setattr(opening, "open_step", prune_then_open)
    assert restored(tmp_path) == 2


def test_slots_for_a_fresh_optimizers_state_are_ready_before_the_first_save(tmp_path, stack):
    model = torch.nn.Linear(1024, 1024)
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state)
        eventually(lambda: stack.status()["stager"]["healthy"])
        eventually(lambda: stack.metrics("stager")["stoker_stager_slots_made_total"] == 2)
        model(torch.ones(1024)).sum().backward()
        state["optim"].step()
        for step in range(3):
            checkpoints.save(step, state)
        assert stack.metrics("stager")["stoker_stager_slots_made_total"] == 2


def test_a_full_volume_is_named_with_the_bytes_needed_and_available(tmp_path, stack):
    script = (
        "import sys, stoker, torch\n"
        "with stoker.Checkpointer(sys.argv[1]) as checkpoints:\n"
        "    try:\n"
        "        checkpoints.save(0, {'w': torch.ones(32 << 20)}).wait()\n"
        "    except stoker.StorageError as error:\n"
        "        print(error)\n"
        "    checkpoints.save(1, {'w': torch.ones(8 << 20)}).wait()\n"
    )
    small = ["--size", 64 << 20, "--tmpfs"]
    sandbox = ["bwrap", "--dev-bind", "/", "/", *small, "/dev/shm", *small, tmp_path]
    result = stack.run(*sandbox, sys.executable, "-c", script, tmp_path)
    assert re.search(r"128 MiB for .*/step-0/.*No space.*\(6[34].* MiB available\)", result.stdout)


def test_a_read_only_directory_is_named_in_the_error(tmp_path, stack):
    directory = tmp_path / "read only"
    directory.mkdir(mode=0o555)
    script = (
        "import sys, stoker\n"
        "with stoker.Checkpointer(sys.argv[1]) as checkpoints:\n"
        "    checkpoints.save(0, {'epoch': 0})\n"
    )
    result = stack.run(*UNPRIVILEGED, sys.executable, "-c", script, directory, check=False)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("stoker.")
    assert str(directory) in last_line


def test_a_refusal_to_lock_memory_is_reported_once(tmp_path, stack):
    starts_the_stager = (
        "import sys; from stoker._native import checkpoint as native\n"
        "native.Writer(sys.argv[1]).begin(0, native.Plan([])).abort('')"
    )
    limited = ["prlimit", "--memlock=65536", *UNPRIVILEGED]
    stack.run(*limited, sys.executable, "-c", starts_the_stager, tmp_path / "other")
    with warnings.catch_warnings(record=True) as caught, stoker.Checkpointer(tmp_path) as run:
        warnings.simplefilter("always")
        for step in range(3):
            run.save(step, {"w": torch.ones(1 << 20)})
    assert len([w for w in caught if "lock" in str(w.message)]) == 1
    assert steps_in(tmp_path) == [0, 1, 2]


def test_a_stager_that_dies_is_replaced(tmp_path, stack):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, weights(1)).wait()
        stack.kill("stager")
        checkpoints.save(2, weights(2)).wait()
    assert restored(tmp_path) == 2


def test_a_rewind_finds_the_step_that_a_dead_stager_held(tmp_path, stack):
    with stoker.Checkpointer(tmp_path, storage_every=10) as checkpoints:
        checkpoints.save(1, weights(1))
        stack.kill("stager")
        state = weights(0)
        assert checkpoints.restore(state) == 1
    assert torch.equal(state["w"], weights(1)["w"])


def test_a_save_that_was_committed_is_not_written_over_a_later_jobs(tmp_path, stack):
    with stoker.Checkpointer(tmp_path) as earlier:
        earlier.save(1, weights(7))
        stack.cli("down")
        save_steps(tmp_path, [1], overwrite=True)
    assert restored(tmp_path) == 1


def test_a_file_that_was_written_is_not_written_again_by_the_next_stager(tmp_path, stack):
    script = (
        "import subprocess, stoker, torch\n"
        "handle = stoker.save(1, 'model.pt', wait=False)\n"
        "subprocess.run(['stoker', 'down'], check=True)\n"
        "torch.save(2, 'model.pt')\n"
        "handle.wait()\n"
    )
    stack.run(sys.executable, "-c", script, cwd=tmp_path)
    assert torch.load(tmp_path / "model.pt") == 2


def test_a_run_whose_only_manifest_is_lost_does_not_start_again_from_nothing(tmp_path):
    save_steps(tmp_path, [1])
    (tmp_path / "step-1" / "stoker.json").unlink()
    assert restored(tmp_path) == 1
    for file in (tmp_path / "step-1").glob("*.json"):
        file.unlink()
    with pytest.raises(stoker.Corrupt, match="step-1 has no stoker"):
        restored(tmp_path)


def test_a_step_that_stock_dcp_wrote_over_gives_the_new_values(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, weights(7))
    dcp.save(weights(1), checkpoint_id=tmp_path / "step-1")
    assert restored(tmp_path) == 1


def test_a_step_in_a_folder_of_another_name_is_found(tmp_path):
    save_steps(tmp_path, [1, 2])
    (tmp_path / "step-2").rename(tmp_path / "checkpoint_2")
    assert restored(tmp_path) == 2
    (tmp_path / "checkpoint_2").rename(tmp_path / "bad-step-2")
    assert restored(tmp_path) == 1


def test_a_checkpointer_starts_afresh_once_restore_has_found_its_directory_gone(tmp_path):
    with stoker.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(5, weights(5)).wait()
        shutil.rmtree(tmp_path / "run")
        assert checkpoints.restore(weights(0)) is None
        checkpoints.save(0, weights(0))
    assert steps_in(tmp_path / "run") == [0]


def test_a_partial_restore_leaves_nothing_of_a_damaged_step(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, weights(1))
        checkpoints.save(2, weights(2) | {"new": weights(5)["w"]})
    flip_byte_of(tmp_path / "step-2", weights(5)["w"])
    state = weights(0) | {"new": torch.zeros(4096)}
    with stoker.Checkpointer(tmp_path) as checkpoints, pytest.warns(RuntimeWarning):
        assert checkpoints.restore(state, partial=True) == 1
    assert not state["new"].any()


def fork_like_a_loader(rank, directory):
    with stoker.Checkpointer(directory / "parent") as checkpoints:
        checkpoints.save(1, weights(1))
        if (child := os.fork()) == 0:
            status = 1
            try:
                with pytest.raises(stoker.InvalidArgument, match="fork"):
                    checkpoints.save(9, weights(9))
                checkpoints.close()
                save_steps(directory / "child", [7])
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2))) == 4
        checkpoints.save(2, weights(2)).wait()


def test_a_forked_child_leaves_the_parent_alone(tmp_path):
    run_job(1, fork_like_a_loader, tmp_path)
    assert (steps_in(tmp_path / "parent"), steps_in(tmp_path / "child")) == ([1, 2], [7])


def test_a_relative_directory_does_not_follow_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stoker.Checkpointer("run") as checkpoints:
        monkeypatch.chdir("/")
        checkpoints.save(1, weights(1))
    assert steps_in(tmp_path / "run") == [1]


@pytest.mark.parametrize(
    "options",
    [{"keep": 0}, {"keep": 1.5}, {"storage_every": 0}, {"overlap": True}, {"when_behind": "drop"}],
    ids=str,
)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(stoker.InvalidArgument, match=next(iter(options))):
        stoker.Checkpointer(tmp_path, **options)


def test_bad_calls_are_refused(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in (-1, 1.0, "1", True, 2**63):
            with pytest.raises(stoker.InvalidArgument, match="step must be an integer"):
                checkpoints.save(step, {})
        with pytest.raises(stoker.InvalidArgument, match="per_rank must be"):
            checkpoints.restore({}, per_rank="last")
    with pytest.raises(stoker.InvalidArgument, match="closed"):
        checkpoints.save(0, {})


def test_saving_and_restoring_import_nothing_heavy(tmp_path, stack):
    script = (
        "import sys, stoker\n"
        "assert 'torch' not in sys.modules\n"
        "import torch\n"
        "state = {'model': torch.nn.Linear(2, 2), 'rng': stoker.RngState()}\n"
        "with stoker.Checkpointer(sys.argv[1]) as checkpoints:\n"
        "    checkpoints.save(0, state).wait()\n"
        "    checkpoints.restore(state)\n"
        "heavy = {'torch._dynamo', 'torch.distributed.checkpoint', 'torch.distributed.tensor'}\n"
        "print(sorted(heavy & set(sys.modules)))\n"
    )
    assert stack.run(sys.executable, "-c", script, tmp_path).stdout == "[]\n"
