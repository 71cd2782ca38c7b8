"""`stoker checkpoint ls`, `verify`, `export` and `rm`."""

import json
import os

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import assert_same, flip_byte_of, random_bits
from support.checkpoint.jobs import run_job
from support.faults.unsafe_pickle import MakesDirectory
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import stoker


@pytest.fixture
def run(tmp_path):
    directory = tmp_path / "my rün"
    with stoker.Checkpointer(directory) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"w": weights(step), "epoch": step})
    return directory


@pytest.fixture
def command(shared_stack):
    return lambda *arguments, **options: shared_stack.cli("checkpoint", *arguments, **options)


def weights(step):
    return torch.arange(1000.0) + 1000 * step


def test_ls_tells_every_kind_of_step_apart(run, command):
    with stoker.Checkpointer(run, storage_every=100) as checkpoints:
        checkpoints.save(3, {"w": weights(3)})
        (run / "step-1" / "stoker.json").unlink()
        dcp.save({"w": weights(0)}, checkpoint_id=run / "step-0")
        (run / "step-9").mkdir()
        (run / "step-9" / "0123456789abcdef-1-0.distcp-draft").touch()
        steps = json.loads(command("ls", run, "--json").stdout)["steps"]
        table = command("ls", run).stdout
    expected = [(3, "staged"), (2, "committed"), (1, "written"), (0, "foreign"), (9, "incomplete")]
    assert [(step["step"], step["status"]) for step in steps] == expected
    assert [line.split()[:2] for line in table.splitlines()[1:]] == [
        [str(step), status] for step, status in expected
    ]
    assert steps[1]["bytes"] == next((run / "step-2").glob("*.distcp")).stat().st_size


def test_verify_names_the_damage_and_the_newest_intact_step(run, command):
    assert command("verify", run).stdout == "step 2: intact\nstep 1: intact\n"
    file = flip_byte_of(run / "step-2", weights(2))

    result = command("verify", run, check=False)
    assert result.returncode == 1
    assert f"'w' fails its checksum in {file}" in result.stdout
    assert "newest intact step is 1" in result.stdout
    report = json.loads(command("verify", run, "--json", check=False).stdout)
    assert [step["status"] for step in report["steps"]] == ["damaged", "intact"]
    assert report["newest_intact"] == 1
    command("verify", run, "--step", 1)
    assert command("verify", run / "step-2", check=False).returncode == 1


@pytest.mark.parametrize("name", ["*.distcp", "*-0.json", ".metadata", "stoker.json"])
def test_verify_finds_any_file_cut_short(run, command, name):
    (file,) = (run / "step-1").glob(name)
    os.truncate(file, file.stat().st_size // 2)
    result = command("verify", run, check=False)
    assert result.returncode == 1
    assert file.name in result.stdout


def test_what_is_no_checkpoint_fails_and_wrong_usage_is_told_apart(tmp_path, run, command):
    for arguments in (["ls", tmp_path / "absent"], ["verify", tmp_path], ["ls", run, "--step", 7]):
        result = command(*arguments, check=False)
        assert result.returncode == 1
        assert str(arguments[1]) in result.stderr
    assert command("export", run, check=False).returncode == 2


def test_export_writes_what_safetensors_reads_and_runs_no_pickle(tmp_path, command):
    dtypes = [torch.bool, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.complex64]
    model = {str(dtype): random_bits((3, 5), dtype) for dtype in dtypes}
    model |= {"empty": torch.ones(0, 2), "é": torch.tensor(3), "t": torch.randn(2, 3).t()}
    with stoker.Checkpointer(tmp_path / "run") as checkpoints, pytest.warns(UserWarning):
        checkpoints.save(
            5, {"model": model, "other": weights(0), "trap": MakesDirectory(tmp_path / "ran")}
        )

    arguments = ["run", "--prefix", "model.", "-o", "out.safetensors", "--json"]
    report = json.loads(command("export", *arguments, cwd=tmp_path).stdout)
    assert (report["step"], report["tensors"]) == (5, len(model))
    loaded = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert_same({key: loaded[key] for key in model}, {k: t.contiguous() for k, t in model.items()})
    command("verify", tmp_path / "run")
    command("export", tmp_path / "run", "-o", tmp_path / "all.safetensors")
    assert not (tmp_path / "ran").exists()


def save_sharded(rank, directory):
    matrix = distribute_tensor(weights(0).view(10, 100), init_device_mesh("cpu", (2,)), [Shard(1)])
    with stoker.Checkpointer(directory) as checkpoints:
        checkpoints.save(0, {"matrix": matrix, "own": torch.tensor(rank)})


def test_export_joins_shards_and_takes_one_ranks_own_tensors(tmp_path, command):
    run_job(2, save_sharded, tmp_path)
    command("export", tmp_path, "--rank", 1, "-o", tmp_path / "out")
    loaded = safetensors.torch.load_file(tmp_path / "out")
    assert torch.equal(loaded["matrix"], weights(0).view(10, 100))
    assert loaded["own"] == 1


def test_export_of_a_damaged_step_leaves_the_old_file(run, command):
    output = run.parent / "out"
    output.write_text("old")
    flip_byte_of(run / "step-2", weights(2))
    result = command("export", run, "-o", output, check=False)
    assert (result.returncode, output.read_text()) == (1, "old")
    assert "'w' fails its checksum" in result.stderr
    assert sorted(os.listdir(run.parent)) == [run.name, "out"]
    command("export", run, "--step", 1, "-o", output)
    assert torch.equal(safetensors.torch.load_file(output)["w"], weights(1))


def test_export_writes_a_tied_weight_once(tmp_path, command):
    def network():
        layers = torch.nn.Sequential(torch.nn.Embedding(512, 64), torch.nn.Linear(64, 512))
        layers[1].weight = layers[0].weight
        return layers

    saved, loaded = network(), network()
    with stoker.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(0, {"early": saved[0].weight, "model": saved})
    command("export", tmp_path / "run", "--prefix", "model.", "-o", tmp_path / "out")
    assert sorted(safetensors.torch.load_file(tmp_path / "out")) == ["0.weight", "1.bias"]
    safetensors.torch.load_model(loaded, tmp_path / "out")
    assert_same(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize(("ties", "shard_size"), [(True, "5GiB"), (False, "8KiB")])
def test_export_like_makes_a_folder_that_from_pretrained_loads(tmp_path, command, ties, shard_size):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 99, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, tie_word_embeddings=ties)
    like, out = tmp_path / "base modél", tmp_path / "out"
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(like)
    (like / "merges.txt").write_text("a b")
    model = transformers.GPT2LMHeadModel(config)
    # `from_pretrained` knows nothing of these ties, unless the config has the first.
    model.lm_head.weight = model.transformer.wte.weight
    model.transformer.h[1].mlp = model.transformer.h[0].mlp
    with stoker.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(0, {"model": model, "optim": torch.optim.SGD(model.parameters())})

    arguments = [tmp_path / "run", "--like", like, "--shard-size", shard_size, "-o", out]
    assert (
        "must end in a dot" in command("export", *arguments, "--prefix=model", check=False).stderr
    )
    assert (
        "as in --prefix model." in command("export", *arguments, "--prefix", "", check=False).stderr
    )
    command("export", *arguments, "--prefix=model.")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (loaded.lm_head.weight is loaded.transformer.wte.weight) == ties
    assert (out / "merges.txt").read_text() == "a b"
    assert (out / "model.safetensors").exists() == ties
    assert (out / "model.safetensors.index.json").exists() != ties
    assert "is not empty" in command("export", *arguments, "--prefix=model.", check=False).stderr


def test_rm_removes_every_step_named_or_none_and_only_their_files(run, command):
    (run / "step-1/notes.txt").write_text("mine")
    (run / "step-3").symlink_to(run / "step-2")
    assert "no step 7" in command("rm", run, 1, 7, check=False).stderr
    assert [each.step for each in stoker.list_steps(run)] == [1, 2, 3]
    command("rm", run, 1, 3)
    assert [each.step for each in stoker.list_steps(run)] == [2]
    assert os.listdir(run / "step-1") == ["notes.txt"]
    command("verify", run)


def test_a_step_that_is_removed_beside_its_job_is_not_restored_from_memory(tmp_path, command):
    state = {"w": weights(0)}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"w": weights(step)}).wait()
        command("rm", tmp_path, 2)
        assert checkpoints.restore(state) == 1
        checkpoints.save(2, state)


def test_files_of_stoker_save_are_listed_and_verified(tmp_path, command):
    for number, name in enumerate(["epoch=0-step=10.ckpt", "best.PT"]):
        stoker.save({"w": weights(number)}, tmp_path / name)
    listed = json.loads(command("ls", tmp_path, "--json").stdout)["steps"]
    assert {each["step"] for each in listed} == {10, None}
    assert command("verify", tmp_path / "best.PT").stdout == "best.PT: intact\n"

    contents = bytearray((tmp_path / "best.PT").read_bytes())
    contents[contents.index(weights(1).numpy().tobytes())] ^= 1
    (tmp_path / "best.PT").write_bytes(contents)
    result = command("verify", tmp_path, check=False)
    assert result.returncode == 1
    assert "best.PT: damaged" in result.stdout
    assert "step=10.ckpt: intact" in result.stdout


def test_a_step_with_leading_zeros_is_decimal(tmp_path, command):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in (0, 64, 100):
            checkpoints.save(step, {"w": weights(0)})
    assert "step 100: intact" in command("verify", tmp_path, "--step=0100").stdout
    command("rm", tmp_path, "000100", "000")
    assert [each.step for each in stoker.list_steps(tmp_path)] == [64]


def test_export_does_not_write_over_a_file_of_a_step(run, command):
    assert command("export", run, "-o", run / "step-2/.metadata", check=False).returncode == 1
    command("verify", run)


def test_a_file_that_was_saved_without_checksums_is_not_called_damaged(tmp_path, command):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(weights(0), tmp_path / "bare.pt")
    assert "bare.pt: foreign, not checked" in command("verify", tmp_path, check=False).stdout


def test_a_librarys_folders_are_listed_verified_and_removed(tmp_path, command):
    accelerate = pytest.importorskip("accelerate")
    accelerator = stoker.accelerate.stage_saves(accelerate.Accelerator(cpu=True))
    model = torch.nn.Linear(100, 100)
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for step in range(1, 5):
        accelerator.save_state(tmp_path / f"checkpoint-{step}")
    flipped = tmp_path / "checkpoint-1/model.safetensors"
    contents = bytearray(flipped.read_bytes())
    contents[-1] ^= 1
    flipped.write_bytes(contents)
    (tmp_path / "checkpoint-2/model.safetensors").unlink()
    (tmp_path / "checkpoint-3/random_states_0.pkl").unlink()

    report = json.loads(command("verify", tmp_path, "--json", check=False).stdout)
    statuses = {each["step"]: each["status"] for each in report["steps"]}
    assert statuses == {1: "damaged", 2: "incomplete", 3: "damaged", 4: "intact"}
    command("rm", tmp_path, 1, 2, 3)
    assert os.listdir(tmp_path) == ["checkpoint-4"]
