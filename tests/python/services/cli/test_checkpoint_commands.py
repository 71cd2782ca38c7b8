"""`stoker checkpoint ls`, `verify` and `export`."""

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
    model["tied"] = model["t"]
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
