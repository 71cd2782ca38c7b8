"""The Trainer removes only its own checkpoints, and only once better ones are durable."""

import os
import shutil

import pytest
from support.adapters.huggingface_runs import WORST, flip, make_trainer
from support.faults.read_faults import fail_reads

import stoker
from stoker._checkpoint import exit_status
from stoker.huggingface import Trainer, get_last_checkpoint


@pytest.fixture(scope="module")
def _earlier_run(tmp_path_factory):
    make_trainer(folder := tmp_path_factory.mktemp("earlier"), max_steps=4).train()
    return folder


@pytest.fixture
def run(_earlier_run, tmp_path):
    """Holds checkpoints 2 and 4, which this process does not know."""
    return shutil.copytree(_earlier_run, tmp_path / "run")


def steps_in(folder):
    return sorted(name.removeprefix("checkpoint-") for name in os.listdir(folder))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["optimizer.pt", "stoker-files.json", "rng_state.pth"])
def test_an_unreadable_checkpoint_is_not_passed_over(run, monkeypatch, name):
    fail_reads(monkeypatch, f"checkpoint-4/{name}", times=6, after=int(name == "optimizer.pt"))
    with pytest.raises(stoker.StorageError, match="checkpoint-4"):
        get_last_checkpoint(run)
    assert get_last_checkpoint(run) == str(run / "checkpoint-4")


def test_an_unreadable_checkpoint_is_not_removed_to_make_way(run, monkeypatch):
    fail_reads(monkeypatch, "checkpoint-4/stoker-files.json", times=99)
    with pytest.raises(stoker.StorageError):
        make_trainer(run, max_steps=4, save_steps=4).train()
    assert (run / "checkpoint-4/optimizer.pt").exists()


def test_a_damaged_checkpoint_does_not_count_toward_the_limit(run):
    flip(run / "checkpoint-4/model.safetensors")
    trainer = make_trainer(run, max_steps=6, save_steps=6, save_total_limit=2)
    trainer.train()
    assert steps_in(run) == ["2", "4", "6"]


def test_nothing_is_changed_through_a_link(run, tmp_path):
    (own := tmp_path / "own").mkdir()
    (run / "checkpoint-4/optimizer.pt").unlink()
    for name in os.listdir(run):
        (own / name).symlink_to(run / name)
    before = contents(run)
    make_trainer(own, max_steps=6, save_total_limit=2).train()
    assert contents(run) == before
    assert steps_in(own) == ["4", "6"]


def test_folders_that_this_run_has_not_seen_stay(run):
    def another_job_saves():
        for name in ("checkpoint-100", "checkpoint-best"):
            shutil.copytree(run / "checkpoint-4", run / name)

    make_trainer(run, {5: another_job_saves}, max_steps=6, save_total_limit=1).train(True)
    assert steps_in(run) == ["100", "6", "best"]


def test_the_last_checkpoint_stays_if_the_best_has_been_damaged(tmp_path):
    options = WORST | {"load_best_model_at_end": False, "save_total_limit": 1, "max_steps": 5}
    actions = {5: lambda: os.remove(tmp_path / "checkpoint-2/scheduler.pt")}
    trainer = make_trainer(tmp_path, actions, **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-5")


def test_a_subclass_finds_the_files_once_the_method_that_it_extends_returns(tmp_path):
    class Copier(Trainer):
        def _save_checkpoint(self, *arguments):
            super()._save_checkpoint(*arguments)
            shutil.copy(tmp_path / "checkpoint-2/optimizer.pt", tmp_path / "copy.bin")

    make_trainer(tmp_path, cls=Copier, max_steps=2).train()
    assert stoker.load(tmp_path / "copy.bin")


def test_a_failure_behind_the_trainers_own_exception_is_kept_for_the_exit(
    tmp_path, storage, monkeypatch
):
    monkeypatch.setattr(exit_status._exit, "unreported", unreported := {})
    # The write must not fail any sooner, or the save itself would raise that.
    storage.hold(name := "checkpoint-2/optimizer.pt")
    with pytest.warns(RuntimeWarning, match="failed too"), pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path, {3: lambda: (storage.fail(name), 1 / 0)}).train()
    assert ["checkpoint-2" in message for message in unreported.values()] == [True]
