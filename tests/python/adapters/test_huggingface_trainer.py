import json
import os
import shutil
import zlib

import pytest
import torch
import transformers
from support.adapters.huggingface_runs import WORST, flip, gpt2, make_trainer
from support.adapters.ranks import as_launched, turn_on_fsdp
from support.adapters.small_model import weights_of
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import KILLED, die, run_job
from transformers import GPT2LMHeadModel, TrainerCallback

import stoker
from stoker.huggingface import Trainer, get_last_checkpoint


def train(rank, folder, storage=None, size=1, cls=Trainer, fsdp=None):
    """With `storage`, dies just after saving step 4, which is then still in memory."""
    as_launched(rank, size)
    actions = storage and {4: lambda: rank or storage.hold("checkpoint-4"), 5: die}
    trainer = make_trainer(folder, actions, cls, save_total_limit=1)
    assert trainer.args.world_size == size
    if fsdp:
        turn_on_fsdp(trainer.accelerator, fsdp)
        trainer.is_fsdp_enabled = True
    trainer.train(
        resume_from_checkpoint=folder.exists() and bool(os.listdir(folder)) and not storage
    )
    return trainer.steps, weights_of(trainer.model) if fsdp else trainer.model.state_dict()


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(0, tmp_path_factory.mktemp("stock"), cls=transformers.Trainer)[1]


def test_a_killed_run_resumes_from_its_last_save(tmp_path, storage, uninterrupted):
    assert run_job(1, train, tmp_path, storage) == [KILLED]
    assert (tmp_path / "checkpoint-2/optimizer.pt").exists()
    written = os.listdir(tmp_path / "checkpoint-4")
    assert not {"model.safetensors", "optimizer.pt", "trainer_state.json"} & set(written)
    storage.release()
    steps, resumed = train(0, tmp_path)
    assert steps == [5, 6, 7, 8]
    assert_same(resumed, uninterrupted)
    assert os.listdir(tmp_path) == ["checkpoint-8"]


@pytest.mark.full
@pytest.mark.parametrize("fsdp", [None, "SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_two_killed_ranks_resume(tmp_path, storage, fsdp):
    assert run_job(2, train, tmp_path / "killed", storage, 2, Trainer, fsdp) == [KILLED] * 2
    large = "optimizer.pt", "optimizer.bin", "optimizer_0/.metadata"
    assert not any((tmp_path / "killed/checkpoint-4" / name).exists() for name in large)
    storage.release()
    steps, resumed = run_job(2, train, tmp_path / "killed", None, 2, Trainer, fsdp)[1]
    assert steps == [5, 6, 7, 8]
    stock = run_job(2, train, tmp_path / "whole", None, 2, transformers.Trainer, fsdp)
    assert_same(resumed, stock[1][1])


def test_a_save_lost_with_its_node_is_passed_over(tmp_path, storage, uninterrupted):
    assert run_job(1, train, tmp_path, storage) == [KILLED]
    storage.crash()
    with pytest.raises(stoker.Corrupt, match="checkpoint-4 lacks"):
        make_trainer(tmp_path).train(str(tmp_path / "checkpoint-4"))
    with pytest.warns(RuntimeWarning, match="skipped checkpoint-4"):
        steps, resumed = train(0, tmp_path)
    assert steps[0] == 3
    assert_same(resumed, uninterrupted)


def test_stock_transformers_reads_the_folders_and_the_reverse(tmp_path, uninterrupted):
    make_trainer(tmp_path / "ours é", save_total_limit=3).train()
    assert sorted(os.listdir(tmp_path / "ours é")) == [f"checkpoint-{n}" for n in (4, 6, 8)]
    model = GPT2LMHeadModel.from_pretrained(tmp_path / "ours é/checkpoint-8")
    assert_same(model.state_dict(), uninterrupted)
    assert model.lm_head.weight is model.transformer.wte.weight
    saved = torch.load(tmp_path / "ours é/checkpoint-8/training_args.bin", weights_only=False)
    assert saved.save_total_limit == 3
    stock = make_trainer(tmp_path / "stock", cls=transformers.Trainer)
    stock.train(str(tmp_path / "ours é/checkpoint-4"))
    assert_same(stock.model.state_dict(), uninterrupted)
    (tmp_path / "stock/checkpoint-8/trainer_state.json").unlink()
    with pytest.warns(RuntimeWarning, match="skipped checkpoint-8"):
        steps, resumed = train(0, tmp_path / "stock")
    assert steps == [7, 8]
    assert_same(resumed, uninterrupted)


def test_damaged_checkpoints_are_passed_over_or_refused(tmp_path, uninterrupted):
    make_trainer(tmp_path).train()
    flip(tmp_path / "checkpoint-8/model.safetensors")
    flip(tmp_path / "checkpoint-6/rng_state.pth")
    os.truncate(tmp_path / "checkpoint-4/optimizer.pt", 2000)
    with pytest.warns(RuntimeWarning) as skipped:
        assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    assert len(skipped) == 3
    with pytest.raises(stoker.Corrupt, match=r"model\.safetensors"):
        make_trainer(tmp_path).train(str(tmp_path / "checkpoint-8"))
    flip(tmp_path / "checkpoint-2/trainer_state.json")
    with pytest.warns(RuntimeWarning), pytest.raises(stoker.Corrupt, match="is intact"):
        make_trainer(tmp_path).train(True)
    assert get_last_checkpoint(tmp_path / "absent") is None
    with pytest.raises(ValueError, match="No valid checkpoint"):
        make_trainer(tmp_path / "new").train(True)


def test_a_newer_list_of_files_is_refused_by_version(tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/stoker-files.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(stoker.Unsupported, match="version 2"):
        get_last_checkpoint(tmp_path)


def test_a_failed_save_is_raised_and_keeps_the_last_good_checkpoint(tmp_path, storage):
    storage.fail("checkpoint-4/optimizer.pt")
    with pytest.raises(stoker.StorageError, match="checkpoint-4"):
        make_trainer(tmp_path, save_total_limit=1).train()
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    storage.fail("checkpoint-2/model.safetensors")
    before = (tmp_path / "checkpoint-2/optimizer.pt").read_bytes()
    with pytest.raises(stoker.StorageError, match="checkpoint-2"):
        make_trainer(tmp_path, learning_rate=1.0).train()
    assert get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    assert (tmp_path / "checkpoint-2/optimizer.pt").read_bytes() == before


def test_a_checkpoint_whose_replacement_was_lost_is_still_found(tmp_path):
    make_trainer(tmp_path, max_steps=2).train()
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "replaced-checkpoint-2")
    (tmp_path / "checkpoint-2/model.safetensors").unlink()
    with pytest.warns(RuntimeWarning, match="skipped checkpoint-2"):
        (trainer := make_trainer(tmp_path, save_total_limit=1)).train(True)
    assert trainer.steps[0] == 3
    assert os.listdir(tmp_path) == ["checkpoint-8"]


OPTIONS = {
    "best": WORST | {"save_total_limit": 2},
    "only the best": WORST | {"save_total_limit": 1},
    "epochs, model only": {"save_strategy": "epoch", "save_only_model": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_give_what_they_give_the_stock_trainer(tmp_path, options):
    def outcome(folder, cls):
        (trainer := make_trainer(folder, cls=cls, **options)).train()
        trainer.save_model(str(folder / "final"))
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
        return sorted(name for name in names if "stoker" not in name), trainer.model.state_dict()

    assert_same(outcome(tmp_path / "a", Trainer), outcome(tmp_path / "b", transformers.Trainer))
    assert (tmp_path / "a/final/model.safetensors").exists()


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(16, 4)

    def forward(self, input_ids, labels):
        return {"loss": self.table(input_ids).square().mean()}


class OwnFormat(GPT2LMHeadModel):
    def save_pretrained(self, *arguments, **options):
        super().save_pretrained(*arguments, **options)


def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


MODELS = {
    "pretrained": (gpt2, "model.safetensors"),
    "plain": (Plain, "model.safetensors"),
    "own method": (lambda: OwnFormat(gpt2().config), "model.safetensors"),
    "lora": (lora, "adapter_model.safetensors"),
}


@pytest.mark.parametrize(("model", "name"), MODELS.values(), ids=MODELS)
def test_the_weights_are_staged_as_the_file_that_stock_writes(tmp_path, model, name):
    (
        whole := make_trainer(tmp_path / "stock", None, transformers.Trainer, model, max_steps=4)
    ).train()
    make_trainer(tmp_path, model=model, max_steps=4).train()
    weights = (tmp_path / "stock/checkpoint-2" / name).read_bytes()
    assert (tmp_path / "checkpoint-2" / name).read_bytes() == weights
    listed = json.loads((tmp_path / "checkpoint-2/stoker-files.json").read_text())["files"]
    assert listed[name] == {"size": len(weights), "crc32": zlib.crc32(weights), "staged": True}
    assert set(listed) == set(os.listdir(tmp_path / "stock/checkpoint-2"))
    (resumed := make_trainer(tmp_path, model=model, max_steps=4)).train(f"{tmp_path}/checkpoint-2")
    assert resumed.steps == [3, 4]
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


def test_callbacks_and_pushes_see_a_whole_folder(tmp_path):
    seen = []

    class Reader(TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen.append(os.listdir(f"{args.output_dir}/checkpoint-{state.global_step}"))

    class Pusher(transformers.Trainer):
        def _push_from_checkpoint(self, checkpoint_folder):
            seen.append(os.listdir(checkpoint_folder))

    trainer = make_trainer(tmp_path / "a", max_steps=2)
    trainer.add_callback(Reader())
    trainer.train()
    trainer = make_trainer(tmp_path / "b", cls=type("Both", (Trainer, Pusher), {}), max_steps=2)
    trainer.args.push_to_hub = True
    trainer.train()
    read, pushed = map(set, seen)
    assert {"optimizer.pt", "model.safetensors"} <= read
    assert {"optimizer.pt", "model.safetensors"} <= pushed


def test_resuming_from_the_output_directory_or_from_nothing_says_what_to_pass(tmp_path):
    trainer = make_trainer(tmp_path)
    with pytest.raises(stoker.InvalidArgument, match=r"to start afresh.*get_last_checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    (tmp_path / "checkpoint-2").mkdir()
    with pytest.raises(stoker.InvalidArgument, match="holds checkpoints and is not one"):
        trainer.train(resume_from_checkpoint=tmp_path)
