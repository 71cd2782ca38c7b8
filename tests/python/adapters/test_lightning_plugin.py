import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support.adapters.lightning_runs import Model, batches, make_trainer
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import KILLED, die, run_job

import stoker
from stoker import FileSaveHandle
from stoker.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")


def at_epoch(epoch, action):
    return LambdaCallback(
        on_train_epoch_start=lambda trainer, _: action() if trainer.current_epoch == epoch else None
    )


def train(rank, folder, storage=None, size=1):
    """With `storage`, dies just after the third epoch's saves, which are then still in memory."""
    epochs = []
    callbacks = [
        ModelCheckpoint(folder, save_last=True),
        LambdaCallback(on_train_epoch_start=lambda t, _: epochs.append(t.current_epoch)),
    ]
    if storage is not None:
        callbacks += [at_epoch(2, lambda: rank or storage.hold("epoch=2")), at_epoch(3, die)]
    options = {}
    if size > 1:
        os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}
        options = {"devices": size, "strategy": "ddp"}
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model := Model(), batches(), ckpt_path="last")
    best = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_same(best.state_dict(), model.state_dict())
    return epochs, model.state_dict()


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_killed_fit_resumes_from_its_last_save(tmp_path, storage, size):
    def finish(folder):
        return train(0, folder) if size == 1 else run_job(size, train, folder, None, size)[-1]

    assert run_job(size, train, tmp_path / "killed", storage, size) == [KILLED] * size
    on_disk = [name for name in os.listdir(tmp_path / "killed") if name.startswith("epoch")]
    assert on_disk == [f"epoch=1-step={8 // size}.ckpt"]
    storage.release()
    epochs, resumed = finish(tmp_path / "killed")
    assert epochs == [3, 4]
    assert_same(resumed, finish(tmp_path / "whole")[1])


OPTIONS = {
    "default": [{}],
    "top two under one name": [{"filename": "best", "monitor": "score", "save_top_k": 2}],
    "two callbacks, one folder": [{"monitor": "score"}, {"save_last": True}],
    "every step": [{"filename": "{epoch}", "every_n_train_steps": 1, "save_top_k": -1}],
    "link": [{"save_last": "link", "save_weights_only": True}],
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_files_are_those_of_stock_lightning(tmp_path, options):
    def fit(folder, plugin):
        callbacks = [ModelCheckpoint(folder, **each) for each in options]
        make_trainer(*callbacks, plugin=plugin).fit(Model(), batches())
        return {
            p.name: (p.is_symlink(), torch.load(p)["state_dict"]) for p in sorted(folder.glob("*"))
        }

    assert_same(fit(tmp_path / "ours é", True), fit(tmp_path / "stock", False))


@pytest.mark.parametrize("save_last", [None, "link"])
def test_a_failed_save_is_raised_and_removes_nothing(tmp_path, storage, save_last):
    storage.fail("epoch=4")
    with pytest.raises(stoker.StorageError, match="epoch=4"):
        make_trainer(ModelCheckpoint(tmp_path, save_last=save_last)).fit(Model(), batches())
    epochs = {path.name: torch.load(path)["epoch"] for path in tmp_path.iterdir()}
    assert epochs == {"epoch=3-step=16.ckpt": 3} | ({"last.ckpt": 3} if save_last else {})


def test_an_explicit_save_is_there_on_return_and_damage_is_found(tmp_path):
    trainer = make_trainer(ModelCheckpoint(tmp_path, monitor="score"))
    trainer.fit(model := Model(), batches())
    trainer.save_checkpoint(path := tmp_path / "new/mine.ckpt")
    assert_same(Model.load_from_checkpoint(path).state_dict(), model.state_dict())
    best = torch.load(tmp_path / "epoch=3-step=16.ckpt")["state_dict"]["layer.weight"]
    (result,) = trainer.test(dataloaders=batches(), ckpt_path="best", verbose=False)
    assert result["weight"] == pytest.approx(float(best.sum()))
    weights = torch.load(path)["state_dict"]["layer.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))
    with pytest.raises(stoker.Corrupt, match=r"mine\.ckpt"):
        make_trainer(enable_checkpointing=False).fit(Model(), batches(), ckpt_path=path)


def test_a_callback_that_opens_a_pending_file_waits_for_it(tmp_path, storage, monkeypatch):
    outcome, epochs = FileSaveHandle._outcome, []

    def read():  # The file can come only if this waits.
        monkeypatch.setattr(FileSaveHandle, "_outcome", lambda *a: storage.release() or outcome(*a))
        epochs.append(torch.load(checkpoint.best_model_path)["epoch"])

    storage.hold("epoch=0")
    make_trainer(checkpoint := ModelCheckpoint(tmp_path), at_epoch(1, read)).fit(Model(), batches())
    assert epochs == [0]


def test_urls_are_left_to_lightning_and_fabric_can_use_it(tmp_path):
    plugin = CheckpointIO()
    plugin.save_checkpoint({"step": 1}, "memory://run/a.ckpt")
    assert plugin.load_checkpoint("memory://run/a.ckpt") == {"step": 1}
    plugin.remove_checkpoint("memory://run/a.ckpt")
    fabric = lightning.Fabric(accelerator="cpu", plugins=plugin)
    fabric.save(tmp_path / "a.ckpt", {"step": 2})
    assert fabric.load(tmp_path / "a.ckpt") == {"step": 2}


def fit_in_children(_rank, folder):
    torch.distributed.destroy_process_group()
    os.environ |= {"MASTER_ADDR": "127.0.0.1"}
    trainer = make_trainer(ModelCheckpoint(folder), devices=2, strategy="ddp_spawn")
    trainer.fit(model := Model(), batches())
    best = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_same(best.state_dict(), model.state_dict())


@pytest.mark.full
def test_ddp_spawn(tmp_path):
    run_job(1, fit_in_children, tmp_path)
    assert os.listdir(tmp_path) == ["epoch=4-step=10.ckpt"]
