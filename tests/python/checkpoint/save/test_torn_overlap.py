"""With overlap, a write that PyTorch's version counter misses never commits a torn step."""

import errno
import mmap
import threading

import pytest
import torch
from support.checkpoint.page_watching import needs_page_watch

import stoker
from stoker._checkpoint.save import host_overlap
from stoker._checkpoint.save.staging import Staging

SIZE = 100_003


@pytest.fixture
def may_copy(monkeypatch):
    event, finish = threading.Event(), Staging._finish
    monkeypatch.setattr(Staging, "_finish", lambda *given: event.wait(60) and finish(*given))
    return event


def step_of_another_optimizer(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], fused=True).step()


def read_from_a_file(weight):
    with open("/dev/zero", "rb", buffering=0) as file:
        file.readinto(weight.detach().numpy()[SIZE // 2 :][:1])


WRITES = {
    "all through data": lambda weight: weight.data.mul_(2),
    "the first element": lambda weight: weight.data[0].add_(1),
    "one in the middle": lambda weight: weight.data[SIZE // 2].add_(1),
    "the last element": lambda weight: weight.data[-1].add_(1),
    "a NumPy view": lambda weight: weight.detach().numpy().put(54_321, 7),
    "a fused step": step_of_another_optimizer,
    "a system call": read_from_a_file,
}


def save_and_write(directory, weight, write, may_copy):
    """Returns what was stored, or None if the save failed."""
    address, model = weight.data_ptr(), torch.nn.ParameterDict({"w": weight})
    weight = model["w"]
    with stoker.Checkpointer(directory, overlap=torch.optim.SGD([weight])) as checkpoints:
        handle = checkpoints.save(1, model)
        write(weight)
        may_copy.set()
        try:
            handle.wait()
        except stoker.InvalidArgument as error:
            assert "w changed while it was being copied" in str(error)
        assert weight.data_ptr() == address
        checkpoints.restore(state := {})
    return state.get("w")


@needs_page_watch
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_any_write_before_the_copy_fails_the_save(tmp_path, may_copy, write):
    assert save_and_write(tmp_path, torch.ones(SIZE, requires_grad=True), write, may_copy) is None


def test_writes_to_a_tensors_neighbours_do_not_fail_the_save(tmp_path, may_copy):
    memory = torch.ones(SIZE + 2)
    weight = torch.from_numpy(memory.numpy()[1:-1]).requires_grad_()
    saved = save_and_write(tmp_path, weight, lambda _: memory[:: SIZE + 1].zero_(), may_copy)
    assert torch.equal(saved, torch.ones(SIZE))


@needs_page_watch
@pytest.mark.parametrize("written", [False, True])
def test_pages_that_were_never_touched_are_watched_too(tmp_path, may_copy, written):
    memory = mmap.mmap(-1, 4 * SIZE, flags=mmap.MAP_PRIVATE)
    weight = torch.frombuffer(memory, dtype=torch.float32).requires_grad_()
    write = WRITES["one in the middle"] if written else torch.sum
    assert (save_and_write(tmp_path, weight, write, may_copy) is None) == written


def refuse():
    raise OSError(errno.EPERM, "not in this container")


@pytest.mark.parametrize("kind", ["small", "strided", "shared", "no userfaultfd"])
def test_memory_that_cannot_be_watched_is_copied_at_once(tmp_path, may_copy, monkeypatch, kind):
    weight = torch.ones(10, 10) if kind == "small" else torch.ones(300, 300)
    if kind == "strided":
        weight = weight.t()
    elif kind == "shared":
        weight.share_memory_()
    elif kind == "no userfaultfd":
        monkeypatch.setattr(host_overlap, "PageWatch", refuse)
    saved = save_and_write(tmp_path, weight.requires_grad_(), lambda w: w.data.add_(1), may_copy)
    assert saved.eq(1).all()
