import json
import os
import shutil
import subprocess
import threading

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from support.adapters.huggingface_runs import flip
from support.adapters.ranks import as_launched, turn_on_fsdp
from support.adapters.small_model import loss_at, make_model, weights_of
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import KILLED, die, run_job

import stoker
from stoker._adapters import safetensors_file
from stoker.accelerate import stage_saves


class Loop:
    def __init__(self, staged=True, fsdp=None, **project):
        self.accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration(**project))
        if fsdp:
            turn_on_fsdp(self.accelerator, fsdp)
        if staged:
            stage_saves(self.accelerator)
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        self.save, self.load = self.accelerator.save_state, self.accelerator.load_state

    def train(self, *steps):
        for step in steps:
            self.accelerator.backward(loss_at(self.model, step, self.accelerator.process_index))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return weights_of(self.model)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def numbered(folder, **options):
    return Loop(project_dir=str(folder), automatic_checkpoint_naming=True, **options)


def save_and_die(rank, size, folder, storage, fsdp):
    as_launched(rank, size)
    (loop := Loop(fsdp=fsdp)).train(0, 1)
    storage.hold("run") if rank == 0 else None
    # Without sharding, many scripts save on one rank only.
    if rank == 0 or fsdp:
        loop.save(folder)
    loop.train(2)
    loop.accelerator.wait_for_everyone()
    die()


def finish(rank, size, folder, fsdp):
    """Returns the weights of a resumed run, of one that stock resumed, and of an unbroken one."""
    as_launched(rank, size)
    results = []
    for staged in (True, False):
        (loop := Loop(staged, fsdp)).load(folder)
        results.append(loop.train(2, 3))
    return *results, Loop(False, fsdp).train(0, 1, 2, 3)


@pytest.mark.parametrize(
    ("size", "fsdp"),
    [
        (1, None),
        *(
            pytest.param(2, fsdp, marks=pytest.mark.full)
            for fsdp in (None, "SHARDED_STATE_DICT", "FULL_STATE_DICT")
        ),
    ],
)
def test_a_killed_loop_resumes_from_what_only_the_stager_had(tmp_path, storage, size, fsdp):
    folder = tmp_path / "run"
    assert run_job(size, save_and_die, size, folder, storage, fsdp) == [KILLED] * size
    listed = json.loads((folder / "stoker-files.json").read_text())["files"]
    assert sum(not (folder / name).exists() for name in listed) == 2
    storage.release()
    results = finish(0, 1, folder, None) if size == 1 else run_job(2, finish, 2, folder, fsdp)[1]
    assert_same(results[0], results[2])
    assert_same(results[1], results[2])


def fail_on_the_last_rank(rank, folder, storage):
    as_launched(rank, 2)
    loop = Loop(fsdp="SHARDED_STATE_DICT")
    saved = loop.train(0)
    loop.save(folder)
    loop.load(folder)
    storage.fail("-1.distcp") if rank == 0 else None
    loop.train(1)
    loop.save(folder)
    with pytest.raises(stoker.Error):
        loop.load(folder)
    loop.accelerator.wait_for_everyone()
    storage.release()
    loop.load(folder)
    assert_same(weights_of(loop.model), saved)
    saved = loop.train(2)
    loop.save(folder)
    loop.train(3)
    loop.load(folder)
    assert_same(weights_of(loop.model), saved)
    loop.accelerator.wait_for_everyone()
    if rank == 0:
        flip(next(folder.glob("optimizer_0/*-1.distcp")))
    with pytest.raises(stoker.Corrupt, match="distcp"):
        loop.load(folder)


@pytest.mark.full
def test_one_ranks_failed_shard_is_raised_on_all_and_the_older_save_stays(tmp_path, storage):
    assert run_job(2, fail_on_the_last_rank, tmp_path / "run", storage) == [None, None]


def test_the_files_are_stocks_and_damage_is_found(tmp_path):
    for name, staged in (("stock", False), ("ours é", True)):
        (loop := Loop(staged)).train(0)
        loop.save(tmp_path / name)
    ours, stock = contents(tmp_path / "ours é"), contents(tmp_path / "stock")
    assert ours.keys() - {"stoker-files.json"} == stock.keys()
    assert ours["model.safetensors"] == stock["model.safetensors"]
    flip(tmp_path / "ours é/model.safetensors")
    with pytest.raises(stoker.Corrupt, match=r"model\.safetensors"):
        loop.load(tmp_path / "ours é")


USES = {
    "open": lambda folder: torch.load(folder / "optimizer.bin")["state"],
    "open from Rust": lambda folder: safetensors.torch.load_file(folder / "model.safetensors"),
    "ask": lambda folder: (folder / "optimizer.bin").exists(),
    "list": lambda folder: "optimizer.bin" in os.listdir(folder),
    "move": lambda folder: "optimizer.bin" in os.listdir(folder.rename(folder.with_name("b"))),
    "remove": lambda folder: os.remove(folder / "optimizer.bin") is None,
    "run": lambda folder: subprocess.call(["test", "-f", folder / "optimizer.bin"]) == 0,
}


def test_a_script_that_uses_a_pending_file_waits_for_it(tmp_path, storage, monkeypatch):
    (loop := Loop()).train(0)
    join = threading.Thread.join
    for name, use in USES.items():
        storage.hold(f"{name}/model.safetensors")
        loop.save(folder := tmp_path / name)
        (folder / "notes.txt").write_text("A file of the script's own need not wait.")
        with monkeypatch.context() as patch:  # The files can come only if the use waits.
            patch.setattr(threading.Thread, "join", lambda *a: (storage.release(), join(*a)))
            assert use(folder), name


def test_a_script_cannot_remove_the_older_folder_after_a_failed_save(tmp_path, storage):
    (loop := Loop()).save(tmp_path / "a")
    storage.fail("b/optimizer.bin")
    loop.save(tmp_path / "b")
    with pytest.raises(stoker.StorageError, match="b/optimizer"):
        shutil.rmtree(tmp_path / "a", ignore_errors=True)
    with pytest.raises(stoker.StorageError, match="b/optimizer"):
        loop.save(tmp_path / "c")
    assert os.listdir(tmp_path) == ["a"]
    loop.load(tmp_path / "a")


@pytest.mark.parametrize("is_first_staged", [True, False])
def test_saving_into_a_folder_again_keeps_what_it_had_until_it_is_durable(
    tmp_path, storage, is_first_staged
):
    (tmp_path / "notes.txt").write_text("mine")
    Loop(is_first_staged).save(tmp_path)
    before = contents(tmp_path)
    (loop := Loop()).train(0)
    storage.fail("optimizer.bin")
    loop.save(tmp_path)
    with pytest.raises(stoker.StorageError):
        loop.load(tmp_path)
    assert contents(tmp_path) == before
    storage.release()
    saved = loop.train(1)
    loop.save(tmp_path)
    assert contents(tmp_path).keys() == before.keys() | {"stoker-files.json"}
    (loop := Loop()).load(tmp_path)
    assert_same(weights_of(loop.model), saved)


def save_twice_and_die(_rank, folder, storage):
    (loop := Loop()).train(0)
    loop.save(folder)
    loop.load(folder)
    loop.train(1)
    storage.hold("optimizer.bin")
    loop.save(folder)
    storage.await_fault()
    die()


def test_a_folder_whose_second_save_was_lost_with_its_node_gives_the_first(tmp_path, storage):
    assert run_job(1, save_twice_and_die, tmp_path, storage) == [KILLED]
    storage.crash()
    with pytest.warns(RuntimeWarning, match="took the earlier save"):
        (loop := Loop()).load(tmp_path)
    assert_same(weights_of(loop.model), Loop(False).train(0))


def test_numbered_folders_are_pruned_only_behind_a_durable_one(tmp_path, storage):
    loop = numbered(tmp_path, total_limit=1)
    storage.fail("checkpoint_2/optimizer.bin")
    weights = [(loop.train(step), loop.save())[0] for step in range(3)]
    with pytest.raises(stoker.StorageError, match="checkpoint_2"):
        loop.load()
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]
    (tmp_path / "checkpoints/checkpoint_10").mkdir()
    with pytest.warns(RuntimeWarning, match="skipped checkpoint_10"):
        loop.load()
    assert_same(weights_of(loop.model), weights[1])
    with pytest.raises(ValueError, match="already exists"):
        numbered(tmp_path, iteration=1).save()


def test_a_file_that_gets_no_slot_has_its_checksum_too(tmp_path, stack):
    stack.configure('[stager]\nmemory_budget = "1MiB"\n')
    accelerator = stage_saves(Accelerator(cpu=True))
    model = accelerator.prepare(torch.nn.Linear(1024, 1024))
    with pytest.warns(RuntimeWarning, match="straight to storage"):
        accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["weight"].equal(model.weight)


def test_every_dtype_is_laid_out_as_safetensors_does_and_the_unusual_is_left_to_it():
    tensors = {f"é{dtype}": torch.arange(3).to(dtype) for dtype in safetensors_file._DTYPES}
    tensors |= {"scalar": torch.tensor(1.0), "empty": torch.ones(0, 2), "row": torch.eye(2)[1]}
    for metadata in (None, {"format": 'p"t'}):
        pieces = safetensors_file.pieces(tensors, metadata)
        assert torch.cat(pieces).numpy().tobytes() == safetensors.torch.save(tensors, metadata)
    shared = torch.ones(2, 2)
    for unusual in ({"a": shared, "b": shared[1]}, {"a": shared.t()}, {"a": 1}):
        assert safetensors_file.pieces(unusual, None) is None
