"""What a script does to its own checkpoints works as it does with the stock library."""

import os
import shutil
import subprocess

import pytest
import torch
import transformers
from accelerate import Accelerator
from safetensors import safe_open
from safetensors.torch import save_file
from support.adapters.huggingface_runs import WORST, flip, make_trainer

import stoker
from stoker._adapters.folders.commit import Commit
from stoker._adapters.pending import FileSaveHandle
from stoker.accelerate import stage_saves
from stoker.huggingface import Trainer, get_last_checkpoint


def release_on(monkeypatch, storage, kind, method):
    """The held files can come only if something waits for them."""
    wait = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *args: (storage.release(), wait(*args))[1])


def accelerated():
    accelerator = stage_saves(Accelerator(cpu=True))
    return accelerator, accelerator.prepare(torch.nn.Linear(2, 2))


def on_save(action):
    class Editor(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            action(f"{args.output_dir}/checkpoint-{state.global_step}")

    return Editor()


@pytest.mark.parametrize("copy", [shutil.copytree, lambda *a: subprocess.call(["cp", "-r", *a])])
def test_a_copy_made_during_a_save_has_the_weights(tmp_path, storage, monkeypatch, copy):
    class Copier(Trainer):
        def _save(self, output_dir, *args, **kwargs):
            super()._save(output_dir, *args, **kwargs)
            copy(output_dir, tmp_path / "backup")

    storage.hold("model.safetensors")
    release_on(monkeypatch, storage, FileSaveHandle, "wait")
    make_trainer(tmp_path / "out", cls=Copier, max_steps=2).train()
    assert (tmp_path / "backup/model.safetensors").exists()


def test_native_readers_and_writers_wait_for_a_pending_file(tmp_path, storage, monkeypatch):
    accelerator, _ = accelerated()
    release_on(monkeypatch, storage, Commit, "outcome")
    storage.hold("model.safetensors")
    accelerator.save_state(tmp_path / "a")
    with safe_open(tmp_path / "a/model.safetensors", "pt") as file:
        assert file.keys() == ["bias", "weight"]
    accelerator.load_state(tmp_path / "a")
    storage.hold("pytorch_model.bin")
    accelerator.save_state(tmp_path / "b", safe_serialization=False)
    torch.save("mine", path := tmp_path / "b/pytorch_model.bin")
    assert torch.load(path) == "mine"


def test_an_export_over_a_saved_state_is_loaded(tmp_path):
    accelerator, model = accelerated()
    accelerator.save_state(tmp_path)
    save_file({"weight": torch.eye(2), "bias": torch.ones(2)}, tmp_path / "model.safetensors")
    accelerator.load_state(tmp_path)
    assert model.weight.equal(torch.eye(2))


def test_a_callback_may_remove_the_optimizer_but_damage_is_still_found(tmp_path):
    trainer = make_trainer(tmp_path, save_total_limit=2, **WORST)
    trainer.add_callback(on_save(lambda folder: os.remove(f"{folder}/optimizer.pt")))
    trainer.train()
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-8"]
    flip(tmp_path / "checkpoint-8/model.safetensors")
    with pytest.raises(stoker.Corrupt, match="safetensors"):
        make_trainer(tmp_path).train(str(tmp_path / "checkpoint-8"))


def test_a_restart_takes_an_edited_config_and_not_a_lost_optimizer(tmp_path, attempt):
    def edit(folder):
        with open(f"{folder}/config.json", "a") as file:
            file.write("\n")
        if folder.endswith("-4"):
            os.remove(f"{folder}/optimizer.pt")

    attempt(1)
    (trainer := make_trainer(tmp_path / "out", {5: lambda: 1 / 0})).add_callback(on_save(edit))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    attempt(2)
    (trainer := make_trainer(tmp_path / "out")).train()
    assert trainer.steps[0] == 3


def test_the_earlier_save_has_the_files_of_its_hooks(tmp_path, storage):
    def save_hook(_models, _weights, folder):
        (folder / "hook").mkdir(exist_ok=True)
        (folder / "hook/step").write_text(steps.pop(0))

    steps, (accelerator, _) = ["first", "second"], accelerated()
    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    storage.fail("model.safetensors")
    accelerator.save_state(tmp_path)
    with pytest.raises(stoker.StorageError):
        accelerator.load_state(tmp_path)
    assert (tmp_path / "hook/step").read_text() == "first"


def test_a_folder_that_the_stock_trainer_saved_again_is_taken_as_it_is(tmp_path):
    make_trainer(tmp_path, max_steps=4).train()
    make_trainer(tmp_path, cls=transformers.Trainer, max_steps=4, save_steps=4).train()
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")
