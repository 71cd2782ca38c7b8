"""A job changes only the directory that it sees, and only steps that it has seen."""

import os
import shutil
import signal
import socket
import subprocess

import pytest
from support.checkpoint.numbered_steps import listed, restored, save_steps, script, state_of
from support.private_stack import PrivateStack
from support.stores.mock_store import MockStore, use_endpoint

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*lock")

SHORT_LEASE = '[stager]\nlease_time = "1s"\n'


@pytest.fixture(params=["directory", "bucket"])
def run(request, tmp_path, monkeypatch):
    if request.param == "directory":
        yield tmp_path / "my rün"
        return
    with MockStore() as store:
        use_endpoint(monkeypatch, tmp_path, store.endpoint)
        yield "s3://bucket/run"


@pytest.fixture
def nodes(run, stack, tmp_path, monkeypatch):
    """Two stacks, and a function that opens the run through one of them."""
    with PrivateStack(tmp_path / "other node") as other:

        def open_on(node, **options):
            monkeypatch.setenv("STOKER_HOME", str(node.home))
            return stoker.Checkpointer(run, **options)

        for node in (stack, other):
            node.configure(SHORT_LEASE)
        yield stack, other, open_on


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_containers_that_mount_their_own_folders_at_one_path_stay_apart(tmp_path, stack):
    stack.cli("up")
    job = script("""
        import torch.distributed.checkpoint as dcp, stoker.dcp
        first = int(sys.argv[1])
        with stoker.Checkpointer("mounted/run", keep=1) as checkpoints:
            assert checkpoints.restore(state_of(0)) is None
            for step in (first, first + 1):
                checkpoints.save(step, state_of(step))
        stoker.save(first, "mounted/model.pt")
        dcp.save(state_of(first), storage_writer=stoker.dcp.StorageWriter("mounted/latest"))
    """)
    (tmp_path / "mounted").mkdir()
    for first in (900, 1):
        (own := tmp_path / str(first)).mkdir()
        container = ["bwrap", "--dev-bind", "/", "/", "--bind", own, tmp_path / "mounted"]
        stack.run(*container, "--chdir", tmp_path, *job, first)
    assert not list((tmp_path / "mounted").iterdir())
    for first in (900, 1):
        own = tmp_path / str(first)
        assert listed(stack, own / "run") == {first + 1: "committed"}
        assert stoker.load(own / "model.pt") == first
        assert (own / "latest/stoker.json").exists()


def test_saves_follow_the_path_when_the_directory_is_moved_away(tmp_path, stack):
    with stoker.Checkpointer(tmp_path / "run", keep=1) as checkpoints:
        checkpoints.save(1, state_of(1)).wait()
        (tmp_path / "run").rename(tmp_path / "kept")
        checkpoints.save(2, state_of(2))
    assert (restored(tmp_path / "kept"), restored(tmp_path / "run")) == (1, 2)


def test_another_run_that_is_moved_into_place_is_not_pruned(tmp_path, stack):
    save_steps(tmp_path / "other", [1])
    with stoker.Checkpointer(tmp_path / "run", keep=1) as checkpoints:
        checkpoints.save(5, state_of(5)).wait()
        shutil.rmtree(tmp_path / "run")
        (tmp_path / "other").rename(tmp_path / "run")
        with pytest.raises(stoker.AlreadyExists, match="step 1"):
            checkpoints.save(6, state_of(6))
    assert restored(tmp_path / "run") == 1


def test_a_job_whose_restore_is_out_of_date_must_restore_again(run, stack):
    save_steps(run, [10])
    with stoker.Checkpointer(run, keep=1) as late:
        assert late.restore(state_of(0)) == 10
        save_steps(run, [900, 1000])
        with pytest.raises(stoker.AlreadyExists, match=r"saved step 1000 .* restore again"):
            late.save(11, state_of(11))
        assert list(listed(stack, run)) == [1000, 900, 10]
        assert late.restore(state_of(0)) == 1000
        late.save(1001, state_of(1001))
    assert list(listed(stack, run)) == [1001]


def test_a_second_live_job_is_refused_with_the_name_of_the_holder(run, nodes):
    here, there, open_on = nodes
    with open_on(here) as first, open_on(there) as second:
        first.save(1, state_of(1)).wait()
        second.restore(state_of(0))
        holder = f"process id {here.pid('stager')} on {socket.gethostname()}"
        with pytest.raises(stoker.AlreadyExists, match=holder):
            second.save(2, state_of(-2))
        first.save(2, state_of(2))
    assert restored(run) == 2


def test_a_silent_holder_is_waited_for_and_finds_out_before_it_changes_anything(run, nodes):
    here, there, open_on = nodes
    with open_on(here, keep=1) as stalled:
        stalled.save(1, state_of(1)).wait()
        os.kill(pid := here.pid("stager"), signal.SIGSTOP)
        try:
            with open_on(there) as rival:
                rival.restore(state_of(0))
                with pytest.warns(RuntimeWarning, match=f"waited .* process id {pid}"):
                    rival.save(2, state_of(2))
        finally:
            os.kill(pid, signal.SIGCONT)
        with pytest.raises(stoker.AlreadyExists, match="step 2"):
            stalled.save(3, state_of(3)).wait()
    assert list(listed(here, run)) == [2, 1]


def test_a_holder_that_has_died_on_this_host_is_not_waited_for(run, stack):
    stack.configure('[stager]\nlease_time = "10min"\n')
    saver = script("""
        checkpoints = stoker.Checkpointer(sys.argv[1])
        checkpoints.save(1, state_of(1)).wait()
        print(flush=True)
        input()
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*saver, run], env=stack.env, **pipes) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGSTOP)
        stack.kill("stager")
        job.kill()
    save_steps(run, [2])
    assert restored(run) == 2


@pytest.mark.parametrize("first", [100, 101], ids=["saved again", "pruned"])
@pytest.mark.parametrize("linked", ["step-100", "every file", "step-100 and .stoker"])
def test_nothing_is_changed_through_a_link_to_another_run(tmp_path, stack, first, linked):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    save_steps(base, [100])
    (base / "step-100/config.json").write_text("{}")
    before = files_under(base)
    if linked == "every file":
        subprocess.run(["cp", "--recursive", "--symbolic-link", base, tuned], check=True)
    else:
        tuned.mkdir()
        for name in linked.split(" and "):
            (tuned / name).symlink_to(base / name)
    assert restored(tuned) == 100
    save_steps(tuned, range(first, first + 3), keep=2)
    assert list(listed(stack, tuned)) == [first + 2, first + 1]
    assert files_under(base) == before


def test_a_rewind_lasts_though_the_job_dies_before_it_saves(run, stack):
    job = script("""
        checkpoints = stoker.Checkpointer(sys.argv[1], storage_every=10)
        for step in (10, 20, 21):
            checkpoints.save(step, state_of(step))
        checkpoints.restore(state_of(0), step=10, rewind=True)
        os.kill(os.getpid(), 9)
    """)
    assert stack.run(*job, run, check=False).returncode == -9
    assert restored(run) == 10
    assert restored(run, step=20) == 20
    save_steps(run, [11, 12], keep=3)
    assert list(listed(stack, run)) == [12, 11, 10]


def test_the_rewind_command_is_refused_beside_a_live_job(run, stack):
    stack.configure(SHORT_LEASE)
    with stoker.Checkpointer(run) as live:
        for step in (1, 2, 3):
            live.save(step, state_of(step)).wait()
        assert "another job" in stack.cli("checkpoint", "rewind", run, 1, check=False).stderr
    assert "no complete step 7" in stack.cli("checkpoint", "rewind", run, 7, check=False).stderr
    with stoker.Checkpointer(run) as unaware:
        assert unaware.restore(state_of(0)) == 3
        stack.cli("checkpoint", "rewind", run, 2)
        with pytest.raises(stoker.AlreadyExists, match="rewound"):
            unaware.save(4, state_of(4))
    assert restored(run) == 2
    assert "abandoned" in stack.cli("checkpoint", "ls", run, "--step", 3).stdout


def test_a_rewind_needs_a_step(tmp_path):
    with pytest.raises(stoker.InvalidArgument, match="needs the step"):
        restored(tmp_path, rewind=True)
