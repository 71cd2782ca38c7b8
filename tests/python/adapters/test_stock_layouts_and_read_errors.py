"""What stock DCP wrote is read whole or refused by name, and an error in reading is not damage."""

import errno
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.jobs import run_job
from support.faults.read_faults import fail_reads
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import stoker
from stoker._checkpoint.restore.restoration import Options, Restoration
from stoker._checkpoint.restore.sources.stock import StockSource
from stoker._checkpoint.state.origins import Origins
from stoker.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def through_source(path):
    state = {"w": torch.zeros(8), "epoch": 0}
    origins = Origins(state, from_restore=True)
    restoration = Restoration(StockSource(str(path)), state, origins, Options())
    restoration.match(str(path))
    restoration.read()
    restoration.apply()
    return state


def through_reader(path):
    state = {"w": torch.zeros(8), "epoch": 0}
    StorageReader(path).read_metadata()  # DCP would keep only the text of this call's errors.
    try:
        dcp.load(state, storage_reader=StorageReader(path))
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None
    return state


def save_stock(path, value=1.0, **options):
    dcp.save({"w": torch.full((8,), value), "epoch": 3}, checkpoint_id=path, **options)


@pytest.mark.parametrize("load", [through_source, through_reader])
def test_one_ranks_checkpoint_without_collectives_is_read_and_checked(tmp_path, load):
    save_stock(tmp_path, use_collectives=False)
    assert StorageReader(tmp_path).exists()
    state = load(tmp_path)
    assert (state["w"].tolist(), state["epoch"]) == ([1] * 8, 3)
    data, ones = (tmp_path / "__0_0.distcp").read_bytes(), torch.ones(8).numpy().tobytes()
    (tmp_path / "__0_0.distcp").write_bytes(data.replace(ones, ones[::-1]))
    with pytest.raises(stoker.Corrupt):
        load(tmp_path)


def save_and_load_shards(rank, path):
    mesh = init_device_mesh("cpu", (2,))
    saved, loaded = (
        distribute_tensor(t, mesh, [Shard(0)]) for t in (torch.arange(8.0), torch.zeros(8))
    )
    dcp.save({"w": saved, "epoch": rank}, checkpoint_id=path, use_collectives=False)
    dcp.load(state := {"w": loaded, "epoch": None}, storage_reader=StorageReader(path))
    return loaded.to_local().tolist(), state["epoch"]


def test_several_ranks_files_are_read_only_by_as_many_ranks(tmp_path):
    assert run_job(2, save_and_load_shards, tmp_path) == [([0, 1, 2, 3], 0), ([4, 5, 6, 7], 1)]
    for lost in (None, "__1.metadata", "__1_0.distcp"):
        if lost:
            os.remove(tmp_path / lost)
        for load in (through_source, through_reader):
            with pytest.raises(stoker.Unsupported, match="use_collectives=False"):
                load(tmp_path)


@pytest.mark.parametrize("load", [through_source, through_reader])
@pytest.mark.parametrize("name", [".metadata", ".distcp"])
def test_a_passing_read_error_is_retried(tmp_path, monkeypatch, load, name):
    save_stock(tmp_path)
    fail_reads(monkeypatch, name, times=2)
    assert load(tmp_path)["w"].eq(1).all()


@pytest.mark.parametrize("name", [".metadata", ".distcp"])
@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES, errno.ESTALE])
def test_an_unreadable_stock_step_is_not_passed_over(tmp_path, monkeypatch, name, number):
    for step in (1, 2):
        save_stock(tmp_path / f"step-{step}", step * 1.0)
    fail_reads(monkeypatch, "step-2/" + name.replace(".distcp", "__0_0"), 99, number)
    with stoker.Checkpointer(tmp_path) as checkpoints, pytest.raises(stoker.StorageError):
        checkpoints.restore({"w": torch.zeros(8), "epoch": 0})
    with pytest.raises(stoker.StorageError, match=os.strerror(number)):
        through_reader(tmp_path / "step-2")


@pytest.mark.parametrize("after", [0, 1, 2, 5])
def test_an_error_at_any_read_of_a_file_is_retried_and_is_not_damage(tmp_path, monkeypatch, after):
    torch.save(torch.ones(3), path := tmp_path / "a.pt")
    fail_reads(monkeypatch, "a.pt", times=6, after=after)
    with pytest.raises(stoker.StorageError, match=r"cannot read .*a\.pt: Input/output"):
        stoker.load(path)
    assert stoker.load(path).tolist() == [1, 1, 1]


def load_with_one_ranks_first_look_failing(rank, path):
    class Flaky(StorageReader):
        looks = 0

        def _find(self):
            self.looks += 1
            if rank == 1 and self.looks == 1:
                raise stoker.StorageError("not just now")
            return super()._find()

    dcp.save({"w": torch.ones(8)}, storage_writer=StorageWriter(path))
    with pytest.raises(dcp.CheckpointException, match="not just now"):
        dcp.load({"w": torch.zeros(8)}, storage_reader=Flaky(path))


def test_one_ranks_failure_to_read_the_metadata_raises_on_all(tmp_path):
    assert run_job(2, load_with_one_ranks_first_look_failing, tmp_path) == [None, None]
