"""deploy/slurm/train.sbatch, under a real Slurm."""

import json
import shlex

import pytest
from support.hosts.slurm_cluster import SlurmCluster, why_slurm_cannot_run
from support.private_stack import BIN, REPOSITORY, eventually
from support.recipe_run import RANKS, RecipeRun, paused_step_status

pytestmark = pytest.mark.full

RECIPE = REPOSITORY / "deploy/slurm/train.sbatch"


@pytest.fixture
def nodes():
    return 1


@pytest.fixture
def slurm(tmp_path_factory, stack, nodes):
    if reason := why_slurm_cannot_run():
        pytest.skip(reason)
    with SlurmCluster(tmp_path_factory.mktemp("slurm"), stack, nodes) as cluster:
        yield cluster


@pytest.fixture
def run(tmp_path):
    return RecipeRun(tmp_path)


def status_of_step(slurm, run):
    return paused_step_status(slurm.run("stoker", "checkpoint", "ls", run.checkpoints, "--json"))


def train_until_paused(slurm, run, partition, env=None):
    env = run.env | {"RANKS_PER_NODE": str(RANKS // slurm.nodes)} | (env or {})
    job = slurm.submit(
        f"--partition={partition}", f"--nodes={slurm.nodes}", RECIPE, *run.arguments, env=env
    )
    eventually(lambda: run.paused() or slurm.ended(job), seconds=120)
    assert run.paused()
    # `staged` needs every rank's part in this node's memory.
    is_staged = slurm.nodes == 1 and run.loop == "save"
    assert status_of_step(slurm, run) == ("staged" if is_staged else None)
    return job


def preempt(slurm, run):
    """Returns the stager's pid and the step's status, as the job that took the node saw them."""
    script = (
        "stoker status --json >status.json;"
        f"stoker checkpoint ls {shlex.quote(str(run.checkpoints))} --json >steps.json"
    )
    urgent = slurm.submit(
        "--partition=urgent", f"--nodes={slurm.nodes}", "--exclusive", f"--wrap={script}"
    )
    assert eventually(lambda: slurm.ended(urgent))["JobState"] == "COMPLETED"
    stager = json.loads((slurm.folder / "status.json").read_text())["daemons"]["stager"]
    return stager["pid"], paused_step_status((slurm.folder / "steps.json").read_text())


def before_down(slurm, folder, command):
    """The environment of a job whose `stoker down` runs a shell command first."""
    real = shlex.quote(str(BIN / "stoker"))
    script = f'#!/bin/sh\nif [ "$1" = down ]; then {command}; fi\nexec {real} "$@"\n'
    (folder / "stoker").write_text(script)
    (folder / "stoker").chmod(0o755)
    return {"PATH": f"{folder}:{slurm.stack.env['PATH']}"}


def outcome(slurm, job):
    fields = eventually(lambda: slurm.ended(job), seconds=120)
    return fields["JobState"], int(fields["Restarts"])


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("partition", ["graceful", "abrupt"])
def test_a_preempted_job_is_flushed_requeued_and_resumed_exactly(slurm, run, tmp_path, partition):
    # The first node's flush takes time, as a large one does, so a kill in its midst would show.
    env = before_down(slurm, tmp_path, '[ "$SLURM_NODEID" != 0 ] || sleep 3')
    job = train_until_paused(slurm, run, partition, env)
    assert preempt(slurm, run) == (None, "committed")
    assert outcome(slurm, job) == ("COMPLETED", 1)
    run.assert_resumed_exactly("storage")


def signal_the_daemons(slurm):
    """Completes the likeness to `SignalChildrenProcesses=yes`, which Slurm 22.05 lacks.

    This cluster signals every descendant of a task or of the script, but loses private daemons.
    """
    daemons = json.loads(slurm.run("stoker", "status", "--json", check=False))["daemons"]
    assert daemons["stager"]["pid"]
    pids = [str(each["pid"]) for each in daemons.values() if each["pid"]]
    slurm.run("sh", "-c", 'kill -TERM "$@"', "kill", *pids)


@pytest.mark.parametrize(("nodes", "partition"), [(1, "abrupt"), (2, "abrupt"), (2, "graceful")])
def test_the_step_under_way_is_saved_though_every_process_is_signalled(slurm, tmp_path, partition):
    run = RecipeRun(tmp_path, "steps")
    job = train_until_paused(slurm, run, partition)
    signal_the_daemons(slurm)
    assert preempt(slurm, run) == (None, "committed")
    assert outcome(slurm, job) == ("COMPLETED", 1)
    run.assert_resumed_exactly("storage")
    srun_was_signalled = "forcing job termination" in (slurm.folder / f"job-{job}.log").read_text()
    assert srun_was_signalled == (partition == "abrupt")


def test_a_signal_to_the_scripts_group_saves_the_step_and_requeues(slurm, tmp_path):
    run = RecipeRun(tmp_path, "steps")
    job = train_until_paused(slurm, run, "graceful")
    slurm.run("scancel", "--full", "--signal=TERM", job)
    assert outcome(slurm, job) == ("COMPLETED", 1)
    run.assert_resumed_exactly("storage")


def test_a_stager_that_outlives_the_job_flushes_it_and_serves_its_return(slurm, run, tmp_path):
    # Stands in for a system stager, which `stoker down` leaves alone.
    env = before_down(slurm, tmp_path, "exit 0")
    stager = json.loads(slurm.run("stoker", "up", "--json"))["daemons"]["stager"]["pid"]
    job = train_until_paused(slurm, run, "graceful", env)
    assert preempt(slurm, run)[0] == stager
    eventually(lambda: status_of_step(slurm, run) == "committed")
    assert outcome(slurm, job) == ("COMPLETED", 1)
    run.assert_resumed_exactly("memory")


def test_a_job_near_its_time_limit_is_flushed_and_requeued(slurm, run):
    job = train_until_paused(slurm, run, "graceful")
    # Within the recipe's two minutes of warning. Slurm looks every 30 seconds.
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    eventually(lambda: slurm.job(job)["Restarts"] == "1", seconds=90)
    assert status_of_step(slurm, run) == "committed"


def test_a_cancelled_job_is_flushed_and_not_requeued(slurm, run):
    job = train_until_paused(slurm, run, "graceful")
    slurm.run("scancel", job)
    assert outcome(slurm, job) == ("CANCELLED", 0)
    status = json.loads(slurm.run("stoker", "status", "--json", check=False))
    assert status["daemons"]["stager"]["pid"] is None
    assert status_of_step(slurm, run) == "committed"


def test_a_job_that_keeps_failing_is_not_requeued(slurm):
    env = {"RANKS_PER_NODE": "1", "RESTARTS": "1"}
    job = slurm.submit(RECIPE, "--no-python", "sh", "-c", "echo tried >>attempts; exit 3", env=env)
    assert outcome(slurm, job) == ("FAILED", 0)
    assert (slurm.folder / "attempts").read_text() == "tried\n" * 2
