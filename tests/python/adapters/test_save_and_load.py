import collections
import io
import os
import pickle
import signal
import stat
import sys
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import KILLED, die, run_job
from support.private_stack import eventually

import stoker


class Custom:
    def __init__(self, weight):
        self.weight = weight


def varied_state():
    base = torch.arange(24.0).reshape(4, 6)
    return {
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "views": [base, base.t(), base[1:, ::2]],
        "dtypes": [base.to(d) for d in (torch.bfloat16, torch.float8_e4m3fn, torch.uint16)],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "empty": (torch.empty(0, 3), torch.empty(0, dtype=torch.int8)),
        "sparse": base.to_sparse(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "plain": collections.OrderedDict({1: None, "é": b"\0"}),
    }


@pytest.mark.parametrize("mmap", [False, True])
def test_stock_torch_reads_the_file(tmp_path, mmap):
    path = tmp_path / "état final.pt"
    stoker.save(varied_state(), path).wait()
    for load in (torch.load, stoker.load):
        loaded = load(path, mmap=mmap)
        assert_same(loaded, varied_state())
        assert len({view.untyped_storage().data_ptr() for view in loaded["views"]}) == 1
    assert os.listdir(tmp_path) == [path.name]


def test_records_are_those_of_torch_save(tmp_path):
    (tagged := torch.ones(2)).tag = "kept"
    unusual = [tagged, torch.ones(2, requires_grad=True), torch.tensor([1 + 2j]).conj().imag]
    state = varied_state() | {"meta": torch.empty(3, device="meta"), "unusual": unusual}
    stoker.save(state, tmp_path / "ours.pt").wait()
    torch.save(state, tmp_path / "stock.pt")
    with zipfile.ZipFile(tmp_path / "ours.pt") as ours, zipfile.ZipFile(tmp_path / "stock.pt") as z:
        names = [name.removeprefix("stock/") for name in z.namelist() if "/." not in name]
        assert {n: ours.read(f"archive/{n}") for n in names} == {
            n: z.read(f"stock/{n}") for n in names
        }


def test_load_follows_torchs_rule_for_weights_only(tmp_path, monkeypatch):
    stoker.save(Custom(torch.ones(2)), path := tmp_path / "a.pt")
    with pytest.raises(pickle.UnpicklingError, match="Custom"):
        stoker.load(path)
    assert stoker.load(path, weights_only=False).weight.tolist() == [1, 1]
    with torch.serialization.safe_globals([Custom]):
        assert stoker.load(path, "meta").weight.is_meta
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError):
        stoker.load(path, weights_only=False)


def test_the_file_appears_later_with_the_values_at_the_call(tmp_path, storage):
    weights, path = torch.ones(1000), tmp_path / "a.pt"
    storage.hold("a.pt")
    handle = stoker.save(weights, path, wait=False)
    weights += 1
    storage.await_fault()
    assert not handle.done() and not path.exists()
    with pytest.raises(stoker.Timeout):
        handle.wait(0.01)
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(stoker.load, path)
        storage.release()
        assert loading.result().eq(1).all()
    assert handle.done()


def test_saving_over_a_mapped_file_keeps_both_intact(tmp_path):
    torch.save({"w": torch.arange(100_000)}, path := tmp_path / "a.pt")
    mapped = stoker.load(path, mmap=True)
    stoker.save({"first": torch.zeros(5000), "w": mapped["w"]}, path).wait()
    assert torch.equal(mapped["w"], torch.arange(100_000))
    assert torch.equal(stoker.load(path)["w"], torch.arange(100_000))


def train(_rank, path, kill_at):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    try:
        saved = stoker.load(path)
    except FileNotFoundError:
        first = 0
    else:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optim"])
        torch.set_rng_state(saved["rng"])
        first = saved["step"] + 1
    for step in range(first, 6):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optim": optimizer.state_dict(), "step": step}
        stoker.save(state | {"rng": torch.get_rng_state()}, path, wait=False)
        if step == kill_at:
            die()
    return first, model.state_dict()


def test_a_killed_run_resumes_from_its_last_save(tmp_path, storage):
    storage.hold("killed.pt")
    assert run_job(1, train, tmp_path / "killed.pt", 1) == [KILLED]
    assert not (tmp_path / "killed.pt").exists()
    storage.release()
    first, resumed = train(0, tmp_path / "killed.pt", None)
    assert first == 2
    assert_same(resumed, train(0, tmp_path / "whole.pt", None)[1])


@pytest.mark.parametrize("save", [stoker.save, torch.save])
def test_no_flipped_bit_or_cut_loads_as_other_values(tmp_path, save):
    state = {"a": torch.arange(1.0, 5.0), "b": torch.arange(5.0, 9.0), "step": 7}
    save(state, path := tmp_path / "a.pt")
    stoker.load(path)
    good = path.read_bytes()
    damaged = [good[:size] for size in range(0, len(good), 3)]
    for bit in (0x01, 0x10):
        damaged += [good[:at] + bytes([good[at] ^ bit]) + good[at + 1 :] for at in range(len(good))]
    caught = 0
    for data in damaged:
        try:
            assert_same(stoker.load(io.BytesIO(data)), state)
        except stoker.Corrupt:
            caught += 1
        except RuntimeError as error:  # Framing that only PyTorch's reader looks at.
            assert "PytorchStreamReader" in str(error) or "inline_container" in str(error)
    assert caught > len(damaged) / 3


@pytest.mark.parametrize("count", [10_000, 300_001])
def test_damage_is_reported_with_the_file_and_record(tmp_path, count):
    stoker.save(torch.zeros(count), path := tmp_path / "a.pt").wait()
    assert stoker.load(path).shape == (count,)
    with open(path, "r+b") as file:
        file.seek(4 * count)
        file.write(b"\1")
    with pytest.raises(stoker.Corrupt, match=r"a\.pt.*data/0"):
        stoker.load(path, mmap=True)


def test_load_takes_the_other_files_that_torch_takes(tmp_path):
    torch.save(torch.ones(2), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(2), tmp_path / "unsummed.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    for name in ("old.pt", "unsummed.pt"):
        assert stoker.load(str(tmp_path / name)).tolist() == [1, 1]


def test_a_failed_save_keeps_the_old_file_and_is_raised_once(tmp_path, storage):
    stoker.save(1, path := tmp_path / "a.pt").wait()
    storage.fail("a.pt")
    failed = stoker.save(2, path, wait=False)
    eventually(failed.done)
    with pytest.raises(stoker.StorageError, match=r"a\.pt"):
        stoker.save(3, tmp_path / "b.pt")
    assert (stoker.load(path), stoker.load(tmp_path / "b.pt")) == (1, 3)
    stoker.save(4, path, wait=False)
    with pytest.raises(stoker.StorageError, match=r"a\.pt"):
        stoker.load(path)
    storage.release()
    stoker.save(5, path)
    assert stoker.load(path) == 5
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt"]


def test_a_save_outlives_its_stager(tmp_path, storage):
    storage.hold("a.pt")
    stoker.save(torch.ones(3), tmp_path / "a.pt", wait=False)
    storage.await_fault()
    storage.crash()
    assert stoker.load(tmp_path / "a.pt").tolist() == [1, 1, 1]


EXITING = """
import atexit, sys, stoker
late = sys.argv[1] + "/late.pt"
atexit.register(lambda: (stoker.save(2, late, wait=False), print("handlers ran")))
stoker.save(1, sys.argv[1] + "/good.pt", wait=False)
stoker.save(1, sys.argv[1] + "/bad.pt", wait=False)
"""


def test_exit_waits_and_fails_if_a_save_was_lost(tmp_path, stack, storage):
    storage.fail("bad.pt")
    result = stack.run(sys.executable, "-c", EXITING, tmp_path, check=False)
    assert sorted(os.listdir(tmp_path)) == ["good.pt", "late.pt"]
    assert (result.returncode, result.stdout) == (1, "handlers ran\n")
    assert "bad.pt" in result.stderr and "Traceback" not in result.stderr


def test_bad_paths_are_refused_at_the_call(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent") as missing:
        stoker.save(1, tmp_path / "absent/a.pt")
    assert isinstance(pickle.loads(pickle.dumps(missing.value)), stoker.NotFound)
    for path in (tmp_path, f"{tmp_path}/new/", "", "a\0b", None, 3):
        with pytest.raises(stoker.InvalidArgument):
            stoker.save(1, path)
    with pytest.raises(stoker.Unsupported, match="URL"):
        stoker.save(1, "s3://bucket/a.pt")
    assert os.listdir(tmp_path) == []


def save_as_ordinary_user(_rank, path):
    save, user = stoker.save, os.geteuid()
    os.seteuid(user or 65534)
    with pytest.raises(stoker.PermissionDenied, match=r"a\.pt"):
        save(1, f"{path}/a.pt")
    os.seteuid(user)


def test_a_read_only_directory_is_refused_at_the_call():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o555)
        assert run_job(1, save_as_ordinary_user, folder) == [None]


def test_links_pipes_and_open_files_are_written_through(tmp_path):
    (tmp_path / "link.pt").symlink_to("target.pt")
    stoker.save(1, tmp_path / "link.pt").wait()
    assert (tmp_path / "link.pt").is_symlink() and torch.load(tmp_path / "target.pt") == 1
    os.mkfifo(pipe := tmp_path / "pipé")
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(pipe.read_bytes)
        assert stoker.save(2, pipe).done()
        assert stoker.load(io.BytesIO(reading.result())) == 2
    assert stat.S_ISFIFO(pipe.stat().st_mode)
    with open(tmp_path / "open.pt", "wb") as file:
        stoker.save(3, file).wait()
    assert stoker.load(tmp_path / "open.pt") == 3


def test_threads_and_signal_handlers_may_save(tmp_path, storage):
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(lambda n: stoker.save(torch.full((999,), n), tmp_path / f"{n}"), range(12))
        )
    assert [int(stoker.load(tmp_path / f"{n}")[-1]) for n in range(12)] == list(range(12))

    # Two held files take both slots, so the third save is interrupted as it waits for one.
    def handler(*_):
        if stoker._adapters.pending.pending.writer()._order._waiting and not handled.is_set():
            handled.set()
            storage.release()
            stoker.save("handler", tmp_path / "handler.pt")

    def signal_until_handled():
        eventually(lambda: os.kill(os.getpid(), signal.SIGUSR1) or handled.is_set())

    handled = threading.Event()
    storage.hold("held")
    for name in ("held1", "held2"):
        stoker.save(name, tmp_path / name, wait=False)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with ThreadPoolExecutor() as threads:
            threads.submit(signal_until_handled)
            stoker.save("third", tmp_path / "third.pt")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [stoker.load(tmp_path / f"{n}.pt") for n in ("handler", "third")] == ["handler", "third"]


def save_around_a_fork(_rank, folder):
    stoker.save("before", folder / "before", wait=False)
    if (child := os.fork()) == 0:
        stoker.save("child", folder / "child")
        os._exit(0)
    os.waitpid(child, 0)
    stoker.save("after", folder / "after")


def test_a_forked_child_saves_on_its_own(tmp_path):
    run_job(1, save_around_a_fork, tmp_path)
    for name in ("before", "child", "after"):
        assert stoker.load(tmp_path / name) == name


def test_slots_are_reused_and_the_budget_is_named(tmp_path, stack):
    stack.configure('[stager]\nmemory_budget = "8MiB"\n')
    for step in range(20):
        stoker.save(torch.full((100_000,), step), tmp_path / "a.pt")
    assert stoker.load(tmp_path / "a.pt")[0] == 19
    assert stack.metrics("stager")["stoker_stager_slots_made_total"] <= 2
    with pytest.warns(RuntimeWarning, match="straight to storage.*memory_budget"):
        stoker.save(torch.arange(3_000_000), tmp_path / "a.pt", wait=False)
    assert torch.equal(torch.load(tmp_path / "a.pt"), torch.arange(3_000_000))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_keep_their_device(tmp_path):
    state = {"w": torch.randn(1000, 8, device="cuda").t(), "step": torch.tensor(1)}
    stoker.save(state, tmp_path / "a.pt")
    assert_same(stoker.load(tmp_path / "a.pt"), state)
