"""The adapters with tensors on a GPU, whose last kernel has yet to run when they are saved."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.cuda_runtime import double
from support.cuda_runtime.launch import on_double

import stoker
import stoker.dcp


def save_file(state, path):
    stoker.save(state, path, wait=False)


def save_with_dcp(state, path):
    dcp.save(state, storage_writer=stoker.dcp.StorageWriter(path))


def save_with_dcp_async(state, path):
    dcp.async_save(state, storage_writer=stoker.dcp.StorageWriter(path))


def load(save, path, template):
    if save is save_file:
        return stoker.load(path)
    dcp.load(template, storage_reader=stoker.dcp.StorageReader(path))
    assert double.counts()["pageable uploads"] == 0
    return template


def blank_state():
    return {
        "plain": torch.zeros(1 << 16, device="cuda"),
        "strided": torch.zeros(100, 200, device="cuda").t(),
        "pinned": torch.zeros(1 << 16).pin_memory(),
    }


@pytest.mark.parametrize("key", ["plain", "strided", "pinned"])
@pytest.mark.parametrize("save", [save_file, save_with_dcp, save_with_dcp_async])
@on_double
def test_a_save_has_what_the_callers_stream_had_queued_and_nothing_later(tmp_path, save, key):
    tensor = blank_state()[key]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.copy_(torch.full(tensor.shape, 7.0, device="cuda"), non_blocking=True)
        save({key: tensor}, tmp_path / "saved")
    tensor.fill_(8)
    torch.cuda.synchronize()
    assert double.counts()["pageable downloads"] == 0
    loaded = load(save, tmp_path / "saved", {key: blank_state()[key]})[key]
    assert loaded.device == tensor.device
    assert loaded.eq(7).all()
