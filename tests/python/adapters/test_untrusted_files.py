"""A checkpoint's files run no code, and whatever they say ends in Stoker's own error."""

import argparse
import contextlib
import io
import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.faults import fuzzing
from torch.distributed.checkpoint import CheckpointException

import stoker
from stoker._adapters.folders import file_list
from stoker.dcp import StorageReader, StorageWriter
from stoker.huggingface import get_last_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def ran():
    yield fuzzing.CALLS
    fuzzing.CALLS.clear()


def save_with_checkpointer(state, path):
    with stoker.Checkpointer(path.parent) as checkpoints:
        checkpoints.save(1, state)


WRITERS = {
    "Checkpointer": save_with_checkpointer,
    "StorageWriter": lambda state, path: dcp.save(state, storage_writer=StorageWriter(path)),
    "stock": lambda state, path: dcp.save(state, checkpoint_id=path),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_the_reader_runs_a_values_code_only_on_request(tmp_path, ran, write):
    path = tmp_path / "step-1"
    write({"hook": fuzzing.CallsOnUnpickling(), "options": argparse.Namespace(rate=1)}, path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        dcp.load(state := {"options": None}, storage_reader=StorageReader(path))
    assert state["options"].rate == 1
    with pytest.raises(
        CheckpointException, match=r"hook: it needs .*record_call.*weights_only=False"
    ):
        dcp.load({"hook": None}, storage_reader=StorageReader(path))
    assert not ran
    dcp.load({"hook": None}, storage_reader=StorageReader(path, weights_only=False))
    assert ran


def test_the_reader_runs_the_metadatas_code_only_on_request(tmp_path, ran):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.planner_data["w"] = fuzzing.CallsOnUnpickling()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(
        stoker.InvalidArgument, match=r"\.metadata .*record_call.*weights_only=False"
    ):
        StorageReader(tmp_path).read_metadata()
    assert not ran
    StorageReader(tmp_path, weights_only=False).read_metadata()
    assert ran


def test_a_torchscript_program_is_not_taken_for_a_value(tmp_path):
    class SavesAProgram(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), data := io.BytesIO())
            return data

    dcp.save(
        {"epoch": 1}, storage_writer=StorageWriter(tmp_path / "step-1"), planner=SavesAProgram()
    )
    with pytest.raises(CheckpointException, match="TorchScript"):
        dcp.load({"epoch": 0}, storage_reader=StorageReader(tmp_path / "step-1"))
    with (
        stoker.Checkpointer(tmp_path) as checkpoints,
        pytest.raises(stoker.InvalidArgument, match="TorchScript"),
    ):
        checkpoints.restore({"epoch": 0})


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "checkpoint-1"
    folder.mkdir()
    (folder / "trainer_state.json").write_text("{}")
    (folder / "part").mkdir()
    (folder / "part/config.json").write_text("[]")
    torch.save({}, folder / "optimizer.pt")
    names = "trainer_state.json", "part/config.json", "optimizer.pt"
    file_list.write(folder, {name: file_list.describe(folder / name) for name in names})
    assert get_last_checkpoint(tmp_path) == str(folder)
    return folder


@pytest.mark.parametrize("examples", fuzzing.EXAMPLES)
def test_a_damaged_list_of_a_trainers_files_gives_stokers_own_error(folder, examples):
    file = folder / "stoker-files.json"

    def check(data):
        file.write_bytes(data)
        with contextlib.suppress(stoker.Corrupt, stoker.Unsupported):
            get_last_checkpoint(folder.parent)

    fuzzing.fuzz(examples, fuzzing.damaged_json(file.read_bytes()), check)


def test_a_list_cannot_name_a_file_outside_its_folder(folder):
    (folder.parent / "other").write_text("")
    listed = {"version": 1, "files": {"../other": {"size": 0}}}
    (folder / "stoker-files.json").write_text(json.dumps(listed))
    with pytest.raises(stoker.Corrupt, match="not the name of a file in the folder"):
        get_last_checkpoint(folder.parent)


class PickledByName:
    def __init__(self, owner, name):
        self.arguments = owner, name

    def __reduce__(self):
        return getattr, self.arguments


def test_getattr_gives_an_enums_member_and_nothing_else(tmp_path):
    def load_with(owner, name):
        metadata.planner_data["extra"] = PickledByName(owner, name)
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
        return StorageReader(tmp_path).read_metadata().planner_data["extra"]

    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    formats = dcp.metadata._MEM_FORMAT_ENCODING
    assert load_with(formats, "TORCH_CHANNELS_LAST") is formats.TORCH_CHANNELS_LAST
    for owner, name in [(formats, "__class__"), (dict, "mro")]:
        with pytest.raises(stoker.InvalidArgument, match=r"needs builtins\.getattr"):
            load_with(owner, name)
