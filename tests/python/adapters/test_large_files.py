"""A large `stoker.save` that waits needs no slot, and is as safe as one that has a slot."""

import itertools
import os
import subprocess
import threading
import warnings

import pytest
import torch
from support.checkpoint.numbered_steps import script
from support.private_stack import eventually

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*lock")


def large_state(seed=0):
    """Its records end at odd places in the buffer that carries them."""
    generator = torch.Generator().manual_seed(seed)
    sizes = (3, 9_000_001, 0, 524_288, 1_234_567)
    return [torch.rand(size, generator=generator) for size in sizes]


def holds(path, state):
    return all(itertools.starmap(torch.equal, zip(stoker.load(path), state, strict=True)))


def slots_made(stack):
    return sum(v for k, v in stack.metrics("stager").items() if "slots_made" in k)


def test_only_a_save_that_does_not_wait_has_a_slot_made(tmp_path, stack):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*straight to storage")
        for seed in range(2):
            stoker.save(state := large_state(seed), path := tmp_path / "a.pt")
            assert holds(path, state)
    assert slots_made(stack) == 0
    stoker.save(large_state(2), path, wait=False)
    stoker.save(state := large_state(3), path)
    assert holds(path, state) and slots_made(stack) > 0


def test_a_failed_write_is_raised_and_leaves_the_old_file(tmp_path, storage):
    stoker.save(old := large_state(), path := tmp_path / "a.pt")
    storage.fail("a.pt")
    with pytest.raises(stoker.StorageError, match=r"a\.pt"):
        stoker.save(large_state(1), path)
    assert holds(path, old)
    assert os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.parametrize("moment", ["hold_creation", "hold"])
def test_a_save_outlives_the_stager_that_was_writing_it(tmp_path, storage, moment):
    getattr(storage, moment)(".tmp" if moment == "hold_creation" else "a.pt")
    killer = threading.Thread(target=lambda: (storage.await_fault(), storage.crash()))
    killer.start()
    stoker.save(state := large_state(), path := tmp_path / "a.pt")
    killer.join()
    assert holds(path, state)
    assert os.listdir(tmp_path) == ["a.pt"]


def test_a_stalled_save_holds_up_no_other_file_in_its_folder(tmp_path, stack, storage):
    storage.hold("a.pt")
    saver = threading.Thread(target=stoker.save, args=(large_state(), tmp_path / "a.pt"))
    saver.start()
    storage.await_fault()
    stack.run(*script("stoker.save(1, sys.argv[1])"), tmp_path / "b.pt")
    assert not (tmp_path / "a.pt").exists()
    storage.release()
    saver.join()
    assert holds(tmp_path / "a.pt", large_state())


def test_a_dead_trainers_stream_does_not_land_on_its_restarts_file(tmp_path, stack, storage):
    storage.hold_sync(".tmp")
    job = script("stoker.save(torch.zeros(9_000_000), sys.argv[1])")
    with subprocess.Popen([*job, tmp_path / "a.pt"], env=stack.env) as trainer:
        storage.await_fault()
        trainer.kill()
    (tmp_path / "a.pt").write_text("newer")
    storage.release()
    eventually(lambda: os.listdir(tmp_path) == ["a.pt"])
    assert (tmp_path / "a.pt").read_bytes() == b"newer"


def test_a_jobs_first_save_removes_the_drafts_that_were_abandoned_long_ago(tmp_path):
    old, fresh, users = ".0123456789abcdef-1-0.tmp", ".0123456789abcdef-2-0.tmp", ".notes.tmp"
    for name in (old, fresh, users):
        (tmp_path / name).touch()
        if name != fresh:
            os.utime(tmp_path / name, (1, 1))
    stoker.save(1, tmp_path / "a.pt")
    assert set(os.listdir(tmp_path)) == {"a.pt", fresh, users}
