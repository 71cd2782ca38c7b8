"""`stoker run --checkpoints`, and what the adapters do on a library that has changed."""

import sys

import pytest
from support.adapters.huggingface_runs import make_trainer
from support.adapters.ranks import use_more_libraries
from support.checkpoint.exactness import assert_same
from support.programs import PROGRAMS
from support.supervised_job import PYTHON, SupervisedJob, torchrun

SCRIPT = PROGRAMS / "unedited_script.py"
# A part of the path of the first file that each saves after step 4.
SAVE_OF_STEP_4 = {"lightning": "step=4", "pytorch_lightning": "step=4"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("library", "ranks", "standby"),
    [
        ("transformers", 1, True),
        ("pytorch_lightning", 1, False),
        slow("lightning", 1, True),
        slow("accelerate", 1, True),
        slow("trl", 1, False),
        slow("transformers", 2, False),
        slow("lightning", 2, False),
    ],
)
def test_a_killed_script_resumes_from_what_only_the_stager_had(
    tmp_path, stack, storage, monkeypatch, library, ranks, standby
):
    if library == "trl":
        use_more_libraries(monkeypatch)
    command = [*(PYTHON if ranks == 1 else torchrun(ranks)), SCRIPT, library]
    (stock := tmp_path / "stock").mkdir()
    unbroken = stack.run(*command, cwd=stock, env={"OMP_NUM_THREADS": "1"}).stdout.split()[-1]
    (folder := tmp_path / "job").mkdir()
    (folder / "stop").touch()
    storage.hold(SAVE_OF_STEP_4.get(library, "checkpoint-4"))
    options = ["--checkpoints", "--restarts=1", "--hang-timeout=off"]
    with SupervisedJob(
        stack, options + ["--no-standby"] * (not standby), command, cwd=folder
    ) as job:
        (pid,) = job.await_lines("waiting")
        storage.await_fault()
        if standby:
            job.await_standbys()
        job.kill_rank(pid)
        storage.release()
        report = job.finish()
        assert job.lines("step") == ["1", "2", "3", "4", "5", "5", "6"]
        assert job.lines("weights") == [unbroken]
        assert report["attempts"][1]["standby"] is standby
    assert not list(stack.home.glob("checkpoint-logs/*"))


def steps_of(folder, resume=None, actions=None, **options):
    (trainer := make_trainer(folder, actions, **options)).train(resume)
    return trainer.steps, trainer.model.state_dict()


def test_a_restart_takes_only_what_this_job_wrote(tmp_path, attempt, monkeypatch):
    with monkeypatch.context() as other_job:
        other_job.delenv("STOKER_CHECKPOINTS")
        _, unbroken = steps_of(tmp_path / "out")
    first = str(tmp_path / "out/checkpoint-2")
    for number, crash in ((1, 3), (2, 5)):
        attempt(number)
        with pytest.raises(ZeroDivisionError):
            steps_of(tmp_path / "out", first, {crash: lambda: 1 / 0})
    attempt(3)
    steps, weights = steps_of(tmp_path / "out", first)
    assert steps == [5, 6, 7, 8]
    assert_same(weights, unbroken)


CHANGED = """
import runpy, sys, warnings
from stoker._patches.import_hook import _finder

def rename_parameters(module):
    stock = module.{method}
    module.{method} = lambda *arguments, **named: stock(*arguments, **named)

_finder.watches.insert(0, ("{module}".__eq__, rename_parameters))
warnings.filterwarnings("always", "Stoker")
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("library", "module", "method"),
    [
        ("accelerate", "accelerate.accelerator", "Accelerator.save_state"),
        slow("transformers", "transformers.trainer", "Trainer._save_checkpoint"),
        slow(
            "lightning",
            "lightning.pytorch.callbacks.model_checkpoint",
            "ModelCheckpoint.file_exists",
        ),
    ],
)
def test_a_library_that_differs_gets_one_warning_and_saves_by_itself(
    tmp_path, stack, library, module, method
):
    program = CHANGED.format(module=module, method=method)
    command = "run", "--checkpoints", "--", sys.executable, "-c", program, SCRIPT, library
    assert stack.cli(*command, cwd=tmp_path).stderr.count("does not fit the installed") == 1
    assert list(tmp_path.glob("**/checkpoint-6/model.safetensors")) or list(
        tmp_path.glob("**/*=6.ckpt")
    )
    assert not stack.status()["stager"].get("pid")
