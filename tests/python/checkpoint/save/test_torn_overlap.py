"""With overlap, a write that PyTorch's version counter misses never commits a torn step."""

import errno
import mmap
import threading

import pytest
import torch
from support.checkpoint.page_watching import needs_page_watch

import stoker
from stoker._checkpoint.save import device_digest, overlap
from stoker._checkpoint.save.layout import Transfer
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
        monkeypatch.setattr(overlap, "PageWatch", refuse)
    saved = save_and_write(tmp_path, weight.requires_grad_(), lambda w: w.data.add_(1), may_copy)
    assert saved.eq(1).all()


DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
DEVICE_WRITES = {
    name: write for name, write in WRITES.items() if "element" in name or " in " in name
}
DEVICE_WRITES |= {"none": lambda _: None, "every sign": lambda weight: weight.data.neg_()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DEVICE_WRITES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_devices_digests_see_a_write_that_is_undone_after_the_copy(
    monkeypatch, device, name, dtype
):
    """The sums are the same on any device, so host memory can take the path of a GPU's."""
    monkeypatch.setattr(device_digest, "_PIECE_BYTES", 4 * device_digest._ROW_BYTES)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    weight = torch.rand(SIZE + 1, device=device).to(dtype)[1:]
    original = weight.clone()
    guard = overlap.OverlapGuard([Transfer(0, 0, False)], [weight])
    slot = torch.zeros(64 + weight.nbytes, dtype=torch.uint8)
    DEVICE_WRITES[name](weight)
    guard.copy_from_device(weight.device, slot, [64])
    weight.copy_(original)
    assert guard.changed_on(weight.device) == (None if name == "none" else 0)
    assert torch.equal(slot[64:].view(dtype), original.cpu()) == (name == "none")
