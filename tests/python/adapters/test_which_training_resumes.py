"""A restart resumes only the same training, and only from where it ends as it would have."""

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from support.adapters import lightning_runs
from support.adapters.huggingface_runs import BEST, make_trainer
from support.adapters.lightning_runs import Model, batches
from support.checkpoint.exactness import assert_same

from stoker._adapters import job_log
from stoker._patches.checkpoints import wrapping

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def train(tmp_path, attempt):
    """Acts out a training that saves the named files, and returns those that it could resume."""

    def train(folder, *names, finishes=False):
        training = job_log.begin_training(Model(), {"folder": folder})
        found = [path.name for path in job_log.that_arrived(training.saves())]
        for step, name in enumerate(names):
            training.note(str(path := tmp_path / name), str(path), step)
            if not path.exists():
                torch.save(1, path)
        if finishes:
            training.finish(len(names) - 1)
        return found

    attempt(1)
    return train


def test_each_training_of_a_script_continues_its_own(tmp_path, attempt, train):
    (tmp_path / "an older job's").touch()
    train("a", "a1", "a2", finishes=True)
    train("b", "b1", "an older job's")
    attempt(2)
    assert [train("a"), train("b")] == [["a1"], ["b1"]]
    attempt(3)
    assert train("b") == ["b1"]
    attempt(4)
    with pytest.warns(RuntimeWarning, match="settings differ"):
        assert train("c") == []


@pytest.mark.parametrize("has_second_begun", [False, True])
def test_a_training_like_one_that_finished_is_not_resumed(attempt, train, has_second_begun):
    train("same", "a1", "a2", finishes=True)
    if has_second_begun:
        train("same", "b1")
    attempt(2)
    with pytest.warns(RuntimeWarning, match="not resuming"):
        assert train("same", "c1") == []
    attempt(3)
    assert train("same") == ["c1"]


def crash(*_):
    raise ZeroDivisionError


def test_a_trainer_does_not_resume_from_the_fold_that_the_script_skips(tmp_path, attempt):
    attempt(1)
    make_trainer(tmp_path / "fold0", max_steps=4).train()
    with pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path / "fold1", {3: crash}, max_steps=4).train()
    attempt(2)
    (trainer := make_trainer(tmp_path / "fold1", max_steps=4)).train()
    assert trainer.steps == [3, 4]


def test_a_trainer_that_was_to_stop_early_stops_at_the_same_step(tmp_path, attempt):
    def make(crashes):
        trainer = make_trainer(tmp_path / "out", max_steps=12, **BEST)
        trainer.add_callback(transformers.EarlyStoppingCallback(2, 100.0))
        if crashes:
            trainer._finalize_training = crash
        return trainer

    attempt(1)
    with pytest.raises(ZeroDivisionError):
        (first := make(crashes=True)).train()
    attempt(2)
    (second := make(crashes=False)).train()
    assert (first.steps[-1], second.steps) == (6, [5, 6])


@pytest.fixture
def fit(tmp_path, monkeypatch, attempt):
    """Fits as under `--checkpoints`, and returns the epochs that ran, and the weights."""
    name = "_restore_modules_and_callbacks"
    monkeypatch.setattr(_CheckpointConnector, name, getattr(_CheckpointConnector, name))
    wrapping.wrap(_CheckpointConnector, name, "lightning_plugin", unless=lambda _: False)

    def fit(*callbacks, root="run", dies_in=None):
        epochs = []

        def begin(trainer, _):
            epochs.append(trainer.current_epoch)
            if trainer.current_epoch == dies_in:
                crash()

        noter = LambdaCallback(on_train_epoch_start=begin)
        trainer = lightning_runs.make_trainer(noter, *callbacks, default_root_dir=tmp_path / root)
        trainer.logger = CSVLogger(tmp_path / root)
        trainer.fit(model := Model(), batches())
        return epochs, model.state_dict()

    attempt(1)
    return fit


def test_lightning_does_not_resume_from_the_fold_that_the_script_skips(attempt, fit):
    _, unbroken = fit(root="fold0")
    with pytest.raises(ZeroDivisionError):
        fit(root="fold1", dies_in=3)
    attempt(2)
    epochs, weights = fit(root="fold1")
    assert epochs == [3, 4]
    assert_same(weights, unbroken)


@pytest.mark.parametrize(("patience", "last_epoch"), [(1, 2), (9, 4)])
def test_lightning_runs_its_last_epoch_again(attempt, fit, patience, last_epoch):
    def callbacks(**hooks):
        stopper = EarlyStopping("score", patience=patience)
        return LambdaCallback(**hooks), stopper, ModelCheckpoint(save_top_k=-1)

    with pytest.raises(ZeroDivisionError):
        fit(*callbacks(on_train_end=crash))
    attempt(2)
    assert fit(*callbacks())[0] == [last_epoch]


def test_lightning_keeps_its_best_model_though_the_logger_has_moved(tmp_path, attempt, fit):
    def worst():
        return ModelCheckpoint(monitor="score", mode="max", save_top_k=2, save_last=True)

    with pytest.raises(ZeroDivisionError):
        fit(worst(), dies_in=3)
    attempt(2)
    fit(callback := worst())
    assert sorted(map(float, callback.best_k_models.values())) == [3, 4]
    assert [path.parent.name for path in tmp_path.rglob("checkpoints")] == ["version_0"]
