"""Whoever may open a file next finds it there, and an interrupted save can be made again."""

import inspect
import os
import signal
import threading
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support.adapters.lightning_runs import SCORES, Model, batches, make_trainer
from support.private_stack import eventually

import stoker
from stoker._adapters import dcp_copy_barrier
from stoker._adapters.pending import pending
from stoker._checkpoint.save.staging import Staging
from stoker.dcp import StorageWriter
from stoker.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")


def test_save_returns_once_the_file_is_there_or_raises_why_not(tmp_path, storage):
    storage.hold("a.pt")
    releaser = threading.Thread(target=lambda: (storage.await_fault(), storage.release()))
    releaser.start()
    handle = stoker.save(1, path := tmp_path / "a.pt")
    assert torch.load(path) == 1 and handle.done()
    releaser.join()
    storage.fail("a.pt")
    with pytest.raises(stoker.StorageError):
        stoker.save(2, path)
    assert torch.load(path) == 1


def test_save_takes_the_arguments_of_torch_save(tmp_path):
    stock = list(inspect.signature(torch.save).parameters)
    assert list(inspect.signature(stoker.save).parameters)[: len(stock)] == stock
    stoker.save(obj=1, f=(path := tmp_path / "a.pt"), _disable_byteorder_record=True)
    with zipfile.ZipFile(path) as archive:
        assert "archive/byteorder" not in archive.namelist()
    assert stoker.load(f=path) == 1
    stoker.save(2, path=path, wait=False)
    stoker.save(torch.ones(2), path, _use_new_zipfile_serialization=False)
    assert not zipfile.is_zipfile(path) and stoker.load(path).tolist() == [1, 1]
    assert os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.parametrize("call", ["stoker.save", "dcp.save"])
def test_a_handler_saves_after_the_copy_that_it_interrupted(tmp_path, monkeypatch, call):
    weight, copy = torch.ones(4), Staging._copy_now

    def save(name):
        if call == "stoker.save":
            stoker.save({"w": weight}, tmp_path / name)
        else:
            dcp.save({"w": weight}, storage_writer=StorageWriter(tmp_path / name))

    def load(name):
        if call == "stoker.save":
            return torch.load(tmp_path / name)["w"].tolist()
        dcp.load(state := {"w": torch.zeros(4)}, checkpoint_id=tmp_path / name)
        return state["w"].tolist()

    def signal_and_copy(*arguments):
        monkeypatch.setattr(Staging, "_copy_now", copy)
        signal.raise_signal(signal.SIGUSR1)
        copy(*arguments)

    monkeypatch.setattr(Staging, "_copy_now", signal_and_copy)
    previous = signal.signal(signal.SIGUSR1, lambda *_: (weight.add_(1), save("handler")))
    try:
        save("outer")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (load("outer"), load("handler")) == ([1] * 4, [2] * 4)


def test_an_async_save_that_is_interrupted_before_its_copy_stores_nothing(
    tmp_path, storage, monkeypatch
):
    monkeypatch.setattr(dcp_copy_barrier, "_POLLS_BEFORE_HANDLERS", 1)
    storage.hold("held")
    for name in ("held1", "held2"):
        stoker.save(name, tmp_path / name, wait=False)
    state, writer = {"w": torch.ones(4)}, StorageWriter(tmp_path / "run")

    def interrupt():
        eventually(
            lambda: pending.writer()._order._waiting and writer._barrier._caller_waits.is_set()
        )
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        dcp.async_save(state, storage_writer=writer)
    state["w"] += 1
    storage.release()
    writer._barrier.worker.join()
    assert not (tmp_path / "run/.metadata").exists()
    dcp.async_save(state, storage_writer=writer).result()
    dcp.load(loaded := {"w": torch.zeros(4)}, checkpoint_id=tmp_path / "run")
    assert loaded["w"].tolist() == [2] * 4


@pytest.mark.parametrize("reader", ["a logger", "a subclass"])
def test_what_uploads_lightnings_checkpoints_reads_each_as_it_is_saved(tmp_path, reader):
    epochs = []

    class Uploader(CSVLogger):
        def after_save_checkpoint(self, callback):
            epochs.append(torch.load(callback.best_model_path)["epoch"])

    class Copier(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            epochs.append(torch.load(filepath)["epoch"])

    kind = Copier if reader == "a subclass" else ModelCheckpoint
    trainer = make_trainer(kind(tmp_path, filename="latest"))
    if reader == "a logger":
        trainer.logger = Uploader(tmp_path / "logs")
    trainer.fit(Model(), batches())
    assert epochs == list(range(len(SCORES)))


def test_lightning_replaces_a_link_and_leaves_its_target(tmp_path):
    torch.save({"run": "other"}, tmp_path / "other.ckpt")
    (link := tmp_path / "last.ckpt").symlink_to("other.ckpt")
    CheckpointIO().save_checkpoint({"run": "this"}, link)
    assert {path.name: torch.load(path)["run"] for path in tmp_path.iterdir()} == {
        "other.ckpt": "other",
        "last.ckpt": "this",
    }
