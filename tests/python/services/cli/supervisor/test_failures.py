"""What `stoker run` says of a failure, and how the job goes on after it."""

import signal
from pathlib import Path

import pytest
from support.private_stack import BIN, eventually
from support.supervised_job import PYTHON, TRAINER, SupervisedJob, causes, is_gone, torchrun


def test_each_failure_is_named_and_accounted_for(shared_stack, tmp_path):
    command = [*PYTHON, TRAINER, 12, "1:4:0:fail", "2:6:0:crash", "3:9:0:die"]
    with SupervisedJob(shared_stack, ["--restarts=5"], command, cwd=tmp_path) as job:
        report = job.finish()
        assert "rank 0 ended with exit status 1 (ValueError: bad batch); restart 1" in job.errors
        assert "rank 0 ended with SIGSEGV" in job.errors
    attempts = report["attempts"]
    assert causes(report) == [("exit", 0), ("signal", 0), ("signal", 0), ("finished", None)]
    steps = [(each["resumed_from"], each["last_step"]) for each in attempts]
    assert steps == [(None, 3), (2, 5), (4, 8), (8, 11)]
    assert [each["seconds_lost"] > 0 for each in attempts] == [True, True, True, False]
    assert 0 < report["goodput"] < 1


def test_a_job_that_fails_at_one_step_is_given_up(shared_stack, tmp_path):
    command = [*PYTHON, TRAINER, 12, "*:4:0:fail"]
    with SupervisedJob(shared_stack, ["--restarts=50"], command, cwd=tmp_path) as job:
        assert causes(job.finish(1)) == [("exit", 0)] * 4
        assert "giving up: 3 attempts in a row got no further than step 3" in job.errors


# Each keeps its own progress in a file, gets further with each attempt, and fails four times.
ADVANCING = {
    "heartbeats": "stoker.heartbeat()",
    "folds with one seed": "train(data=done, steps=5 - done)",
    "a probe that stays": "probe = train(data=0, steps=2); train(data=0, steps=12, seed=done)",
}
ADVANCING_SCRIPT = """
import pathlib, stoker
def train(data, steps, seed=0):
    import torch
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        model(torch.ones(2) * data).sum().backward()
        optimizer.step()
    return optimizer
done = len(pathlib.Path("done").read_text())
{}
pathlib.Path("done").write_text("x" * (done + 1))
assert done == 4
"""


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=[] if k == "heartbeats" else pytest.mark.full) for k in ADVANCING],
)
def test_a_job_that_advances_in_its_own_way_is_not_given_up(shared_stack, tmp_path, kind):
    (tmp_path / "done").touch()
    command = [*PYTHON, "-c", ADVANCING_SCRIPT.format(ADVANCING[kind])]
    with SupervisedJob(shared_stack, ["--restarts=9"], command, cwd=tmp_path) as job:
        assert job.finish()["restarts"] == 4


def test_an_exception_that_a_pipeline_hides_is_pointed_out(shared_stack):
    script = "python -c 'import stoker; stoker.heartbeat(); 1 / 0' | cat"
    assert "set -o pipefail" in shared_stack.cli("run", "--", "sh", "-c", script).stderr


def test_the_first_rank_to_fail_is_named_and_not_those_that_lost_it(shared_stack, tmp_path):
    command = [*torchrun(2), TRAINER, 10, "1:4:1:fail", "2:7:1:die"]
    with SupervisedJob(shared_stack, ["--restarts=2"], command, cwd=tmp_path) as job:
        assert causes(job.finish()) == [("exit", 1), ("signal", 1), ("finished", None)]
        assert "rank 1 ended with exit status 1 (ValueError: bad batch)" in job.errors


def test_the_ranks_of_a_killed_torchrun_do_not_train_on(shared_stack, tmp_path):
    command = [*torchrun(2), TRAINER, 10, "1:4:*:wait_for_go"]
    with SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path) as job:
        ranks = job.await_lines("waiting", 2)
        job.kill_rank(Path(f"/proc/{ranks[0]}/stat").read_text().rsplit(")", 1)[1].split()[1])
        job.await_lines("began 2")
        assert all(map(is_gone, ranks))
        assert [cause for cause, _ in causes(job.finish())] == ["signal", "finished"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_preempted_job_saves_and_is_not_restarted(shared_stack, tmp_path, number):
    command = [*torchrun(2), TRAINER, 1_000_000, "1:4:0:sleep"]
    with SupervisedJob(shared_stack, ["--restarts=3"], command, cwd=tmp_path) as job:
        job.await_lines("trouble")
        job.signal(number)
        assert job.process.wait(120) != 0
        (attempt,) = job.finish(job.process.returncode)["attempts"]
    assert attempt["cause"] == "stopped"
    assert (tmp_path / f"checkpoints/step-{attempt['last_step']}").is_dir()


def test_an_out_of_memory_kill_is_told_from_another_sigkill(stack, tmp_path, limited):
    stack.cli("up")
    command = [*PYTHON, TRAINER, 10, "1:3:0:die", "2:5:0:grow"]
    with SupervisedJob(stack, ["--restarts=2"], command, cwd=tmp_path, prefix=limited(1024)) as job:
        assert causes(job.finish()) == [("signal", 0), ("out_of_memory", 0), ("finished", None)]


@pytest.mark.full
def test_a_job_under_accelerate_is_restarted_from_standbys(shared_stack, tmp_path):
    (tmp_path / "two.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2\n")
    launch = [BIN / "accelerate", "launch", "--config_file=two.yaml", "--main_process_port=29617"]
    command = [*launch, TRAINER, 10, "1:4:1:wait_for_go"]
    with SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path) as job:
        (rank,) = job.await_lines("waiting")
        job.await_standbys(3)
        job.kill_rank(rank)
        report = job.finish()
        eventually(lambda: not job.standbys())
    assert causes(report) == [("signal", 1), ("finished", None)]
    assert report["attempts"][1]["standby"]
