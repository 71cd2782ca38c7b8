"""What the stager writes, as stock PyTorch and zip readers see it."""

import io
import pickle
import warnings
import zipfile
from array import array

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from stoker._native import checkpoint as native

DTYPES = sorted(
    name
    for name in {
        str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)
    }
    if not name.startswith("q")
)


def stage(writer, step, items, tensors, values=(), **options):
    plan = items if isinstance(items, native.Plan) else native.Plan(items)
    save = writer.begin(step, plan, values, **options)
    save.copy(array("Q", [tensor.data_ptr() for tensor in tensors]))
    save.seal()
    return save


def stock_load(state, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It remarks on having no process group.
        dcp.load(state, checkpoint_id=path)
    return state


def records(path):
    metadata = dcp.FileSystemReader(path).read_metadata()
    for index, info in metadata.storage_data.items():
        with open(path / info.relative_path, "rb") as file:
            file.seek(info.offset)
            yield index.fqn, io.BytesIO(file.read(info.length))


@pytest.mark.filterwarnings("ignore:.*Complex")
def test_every_dtype_is_a_valid_zip_that_torch_loads_safely(stack, tmp_path):
    raw = {
        name: torch.randint(2, (2, 3 * getattr(torch, name).itemsize), dtype=torch.uint8)
        for name in DTYPES
    }
    writer = native.Writer(str(tmp_path))
    stage(writer, 1, [native.Item(name, dtype=name, shape=(2, 3)) for name in raw], raw.values())
    writer.close()

    found = dict(records(tmp_path / "step-1"))
    assert sorted(found) == DTYPES
    for name, record in found.items():
        assert zipfile.ZipFile(record).testzip() is None
        record.seek(0)
        tensor = torch.load(record, weights_only=True)
        assert (tensor.dtype, tensor.shape) == (getattr(torch, name), (2, 3))
        assert bytes(tensor.untyped_storage()) == raw[name].numpy().tobytes()


def test_stock_dcp_joins_ranks_pieces_and_sees_the_lowest_ranks_values(stack, tmp_path):
    whole = torch.arange(24.0).reshape(4, 6)
    attempt = native.new_attempt()
    writers = [
        native.Writer(str(tmp_path), attempt=attempt, rank=r, world_size=3) for r in range(3)
    ]
    saves = []
    for rank, (start, size) in enumerate([(0, 0), (0, 4), (4, 2)]):
        piece = {"dtype": "float32", "shape": (4, 6), "offsets": (0, start), "sizes": (4, size)}
        items = [
            native.Item("model.w", **piece, path=("model", "w")),
            native.Item("model.tied", **piece, alias_of=0, path=("model", "tied")),
            native.Item("seed", dtype="int64", per_rank=True),
            native.Item("empty.0", dtype="float32", shape=(0, 2), per_rank=True, path=("empty", 0)),
            native.Item("note", "pickle", per_rank=True),
        ]
        mine = whole[:, start : start + size].contiguous()
        tensors = [mine, mine, torch.tensor(rank + 7), torch.empty(0, 2)]
        saves.append(stage(writers[rank], 5, items, tensors, [pickle.dumps(f"é{rank}", 2)]))
    for save, writer in zip(saves, writers, strict=True):
        save.wait()
        writer.close()

    template = {
        "model": {"w": torch.zeros(4, 6), "tied": torch.zeros(4, 6)},
        "seed": torch.tensor(0),
        "empty": [torch.zeros(0, 2)],
        "note": "",
    }
    dcp_to_torch_save(tmp_path / "step-5", tmp_path / "whole.pt")
    converted = torch.load(tmp_path / "whole.pt")
    for state in (stock_load(template, tmp_path / "step-5"), converted):
        assert torch.equal(state["model"]["w"], whole)
        assert torch.equal(state["model"]["tied"], whole)
        assert state["seed"] == 7
        assert state["note"] == "é0"
        assert state["empty"][0].shape == (0, 2)


def write_archive(path, entries):
    writer = native.Writer(None)
    plan = native.Plan.archive([(name, data.numel()) for name, data in entries.items()])
    stage(writer, 0, plan, entries.values(), path=str(path)).wait()
    writer.close()


def test_an_archive_with_more_entries_than_plain_zip_allows_is_readable(stack, tmp_path):
    numbers = torch.arange(70_000).to(torch.uint8)
    entries = {f"data/{i}": numbers[i : i + 1] for i in range(len(numbers))}
    write_archive(
        tmp_path / "many.pt", entries | {"version": torch.tensor([ord("3")], dtype=torch.uint8)}
    )

    assert zipfile.ZipFile(tmp_path / "many.pt").read("archive/data/69999") == bytes([69_999 % 256])
    assert torch._C.PyTorchFileReader(str(tmp_path / "many.pt")).get_record("data/300") == b"\x2c"


@pytest.mark.full
def test_a_tensor_over_4_gib_is_readable(stack, tmp_path):
    large = torch.zeros((4 << 30) + 5, dtype=torch.uint8)
    large[-1] = 9
    writer = native.Writer(str(tmp_path), slots=1)
    stage(writer, 1, [native.Item("large", dtype="uint8", shape=large.shape)], [large])
    writer.close()

    large[-1] = 0
    assert stock_load({"large": large}, tmp_path / "step-1")["large"][-1] == 9
    (data,) = (tmp_path / "step-1").glob("*.distcp")
    assert zipfile.ZipFile(data).testzip() is None
    data.unlink()
