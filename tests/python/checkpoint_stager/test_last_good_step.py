"""A step goes only when a better one is durable."""

import contextlib
import json
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import flip_byte_of
from support.checkpoint.jobs import run_job
from support.checkpoint.numbered_steps import listed, restored, save_steps, state_of
from support.faults.faulty_storage import Storage
from support.private_stack import REPOSITORY
from support.stores.mock_store import MockStore, use_endpoint
from torch.distributed.fsdp import fully_shard

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*(lock|torch.distributed)")


def new_training():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "best": torch.zeros(1)}


def train(state, checkpoints, steps, bad_batch=None):
    for step in steps:
        batch = torch.full((2, 4), torch.nan if step == bad_batch else 1.0)
        state["model"](batch).pow(2).mean().backward()
        state["optim"].step()
        state["optim"].zero_grad()
        checkpoints.save(step, state)


@pytest.mark.parametrize("finder", ["restore", "verify"])
def test_steps_that_were_found_damaged_do_not_count_toward_keep(tmp_path, stack, finder):
    save_steps(tmp_path, [10, 20, 30])
    for step in (20, 30):
        flip_byte_of(tmp_path / f"step-{step}", state_of(step)["w"])
    if finder == "verify":
        assert stack.cli("checkpoint", "verify", tmp_path, check=False).returncode == 1
    else:
        with pytest.warns(RuntimeWarning, match="skipped step [23]0"):
            assert restored(tmp_path) == 10
    with stoker.Checkpointer(tmp_path, keep=2) as checkpoints:
        checkpoints.save(35, state_of(35)).wait()
        assert restored(tmp_path, step=10) == 10
        checkpoints.save(36, state_of(36))
    assert list(listed(stack, tmp_path)) == [36, 35]


@pytest.mark.parametrize("fate", ["removed", "damaged manifest", "no manifest"])
def test_an_old_folder_that_is_no_longer_a_step_does_not_count_toward_keep(tmp_path, stack, fate):
    with stoker.Checkpointer(tmp_path, keep=20) as checkpoints:
        for step in range(20):
            checkpoints.save(step, state_of(step)).wait()
    assert (tmp_path / ".stoker/settled.json").exists()
    if fate == "removed":
        (tmp_path / "step-5/scores.txt").touch()
        stack.cli("checkpoint", "rm", tmp_path, 5)
    else:
        (manifest := tmp_path / "step-5/stoker.json").write_text("x")
        if fate == "no manifest":
            manifest.unlink()
        stack.cli("checkpoint", "verify", tmp_path, check=False)
    save_steps(tmp_path, [20], keep=20)
    assert list(listed(stack, tmp_path).values()).count("committed") == 20


def test_a_mismatch_after_a_damaged_step_says_that_the_state_has_changed(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state_of(1))
        checkpoints.save(2, state_of(2) | {"ema": torch.ones(4)})
    flip_byte_of(tmp_path / "step-2", state_of(2)["w"])
    told = r"(?s)partly overwritten.*fails its checksum.*ema"
    with stoker.Checkpointer(tmp_path) as checkpoints, pytest.raises(stoker.Corrupt, match=told):
        checkpoints.restore(state_of(0) | {"ema": torch.zeros(4)})


@pytest.mark.parametrize("budget", ["1 GiB", "1 KiB"], ids=["staged", "written through"])
def test_diverged_steps_never_push_out_the_last_finite_one(tmp_path, stack, budget):
    stack.configure(f'[stager]\nmemory_budget = "{budget}"\n')
    with stoker.Checkpointer(tmp_path, keep=2) as checkpoints, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "saves are written straight")
        train(state := new_training(), checkpoints, range(6), bad_batch=5)
        with pytest.warns(RuntimeWarning, match="step 5 has NaNs in 'model.0.weight'") as told:
            train(state, checkpoints, range(6, 9))
    assert len(told) == 1
    assert listed(stack, tmp_path) == {8: "diverged", 7: "diverged", 4: "committed"}

    with stoker.Checkpointer(tmp_path, keep=2) as checkpoints:
        state = new_training()
        assert checkpoints.restore(state, step=8) == 8
        assert state["model"][0].weight.isnan().all()
        with pytest.warns(RuntimeWarning, match="skipped step [78]: .* diverged|written straight"):
            assert checkpoints.restore(state) == 4
            train(state, checkpoints, [5])
    assert listed(stack, tmp_path) == {5: "committed", 4: "committed"}


@pytest.mark.filterwarnings("ignore:step 0 has")
def test_a_diverged_save_leaves_the_sound_one_of_its_number_to_be_restored(tmp_path):
    with stoker.Checkpointer(tmp_path, keep=1) as checkpoints:
        train(state := new_training(), checkpoints, [0])
        sound = state["model"][0].weight.clone()
        train(state, checkpoints, [0], bad_batch=0)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        with pytest.warns(RuntimeWarning, match="skipped step 0: .* diverged"):
            assert checkpoints.restore(state) == 0
        assert torch.equal(state["model"][0].weight, sound)
        with pytest.warns(RuntimeWarning, match="open that folder"):
            checkpoints.restore(state, step=0, rewind=True)
            checkpoints.restore(state)
        assert torch.equal(state["model"][0].weight, sound)
    stoker.Checkpointer(tmp_path / "step-0").restore(state, step=0)
    assert state["model"][0].weight.isnan().all()


@pytest.mark.filterwarnings("ignore:step . has NaNs")
@pytest.mark.parametrize("earlier", ["stock", "link"])
def test_a_stock_or_linked_step_outlasts_a_save_of_its_number_with_nans(tmp_path, stack, earlier):
    (run := tmp_path / "run").mkdir()
    if earlier == "stock":
        dcp.save(state_of(2), checkpoint_id=run / "step-2")
    else:
        save_steps(tmp_path / "other", [2])
        (run / "step-2").symlink_to(tmp_path / "other/step-2")
    with stoker.Checkpointer(run, keep=1) as checkpoints:
        state = state_of(0)
        assert checkpoints.restore(state) == 2
        state["w"][7] = torch.nan
        checkpoints.save(2, state)
    newest, kept = json.loads(stack.cli("checkpoint", "ls", run, "--json").stdout)["steps"]
    assert newest["path"] == str(run / "step-2") and restored(kept["path"]) == 2


@pytest.fixture(params=["hard links", "no hard links", "s3"])
def run(request, stack, tmp_path, monkeypatch):
    """A run's directory, in each kind of store that has its own way to copy a step."""
    with contextlib.ExitStack() as cleanup:
        if request.param == "s3":
            use_endpoint(monkeypatch, tmp_path, cleanup.enter_context(MockStore()).endpoint)
            cleanup.callback(stack.cli, "down")
        elif request.param == "no hard links":
            cleanup.callback((storage := Storage(stack)).crash)
            storage.refuse_links()
        yield "s3://bucket/run" if request.param == "s3" else str(tmp_path / "run")


@pytest.mark.filterwarnings("ignore:step . has NaNs")
def test_a_step_saved_again_with_a_stray_nan_keeps_both_saves_until_a_clean_one(stack, run):
    def saves():
        steps = json.loads(stack.cli("checkpoint", "ls", run, "--json").stdout)["steps"]
        return [(step["step"], step["path"]) for step in steps]

    def value_in(directory):
        stoker.Checkpointer(directory).restore(state := {"w": None})
        return state["w"]

    clean = torch.arange(5e6)
    stray = clean.where(clean != 7, torch.nan)
    with stoker.Checkpointer(run, keep=1) as checkpoints:
        for step, value in [(1, -clean), (2, clean), (2, stray)]:
            checkpoints.save(step, {"w": value}).wait()
        newest, earlier = saves()
        assert (newest[0], earlier[0]) == (2, 2)
        assert value_in(run)[7].isnan() and torch.equal(value_in(earlier[1]), clean)
        assert "before the NaNs" in stack.cli("checkpoint", "ls", run).stdout
        stack.cli("checkpoint", "verify", run)

        checkpoints.save(3, {"w": stray}).wait()
        assert saves()[1:] == [earlier]
        checkpoints.save(4, {"w": clean}).wait()
    assert [step for step, _ in saves()] == [4]


@pytest.mark.filterwarnings("ignore:step . has NaNs")
def test_a_step_that_was_never_searched_is_not_taken_for_one_without_nans(tmp_path, stack):
    never_searched = REPOSITORY / "tests/python/formats/checkpoints/0.1.0/step-0"
    for step in (0, 1):
        shutil.copytree(never_searched, tmp_path / f"step-{step}")
    with stoker.Checkpointer(tmp_path, keep=1) as checkpoints:
        for step in (2, 3):
            checkpoints.save(step, {"w": torch.full((4,), torch.nan)}).wait()
        assert set(listed(stack, tmp_path)) == {3, 1, 0}
        checkpoints.save(4, {"w": torch.ones(4)})
    assert set(listed(stack, tmp_path)) == {4}


@pytest.mark.filterwarnings("ignore:step . has NaNs")
def test_a_rewind_to_a_diverged_step_lasts(tmp_path, stack):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        train(new_training(), checkpoints, range(3), bad_batch=1)
    stack.cli("checkpoint", "rewind", tmp_path, 1)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(new_training()) == 1


@pytest.mark.filterwarnings("ignore:step . has NaNs")
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_nans_are_found_in_eight_bit_floats(tmp_path, stack, dtype):
    with stoker.Checkpointer(tmp_path, keep=1) as checkpoints:
        for step, value in enumerate([0, 1, torch.nan, torch.nan]):
            checkpoints.save(step, {"w": torch.full((9,), float(value)).to(getattr(torch, dtype))})
    assert set(listed(stack, tmp_path)) == {3, 1}


def test_the_step_before_nans_is_stored_though_it_was_meant_for_memory(tmp_path, stack):
    with (
        pytest.warns(RuntimeWarning, match="NaNs"),
        stoker.Checkpointer(tmp_path, storage_every=100) as checkpoints,
    ):
        train(new_training(), checkpoints, range(1, 9), bad_batch=5)
    assert listed(stack, tmp_path) == {8: "diverged", 4: "committed"}


def test_a_stray_nan_or_an_infinity_never_costs_a_step(tmp_path, stack):
    state = new_training() | {"placeholder": torch.tensor(torch.nan)}
    with stoker.Checkpointer(tmp_path, keep=1) as checkpoints:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*NaN")
            state["best"] += torch.inf
            train(state, checkpoints, range(3))
        state["model"][1].bias.data[0] = torch.nan
        with pytest.warns(RuntimeWarning, match="step 3 has NaNs in 'model.1.bias', which had"):
            for step in (3, 4):
                checkpoints.save(step, state).wait()
        assert checkpoints.restore(state) == 4
    assert listed(stack, tmp_path) == {4: "committed", 2: "committed"}


FLOATS = {
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize <= 2
} - {torch.float4_e2m1fn_x2}


@pytest.mark.parametrize("dtype", sorted(FLOATS, key=str), ids=str)
def test_nans_are_exactly_what_pytorch_calls_so(tmp_path, dtype):
    bits = torch.arange(256**dtype.itemsize).to([torch.uint8, torch.int16][dtype.itemsize - 1])
    is_nan = bits.view(dtype).float().isnan()
    nans = bits[is_nan][[0, -1]]
    names = "finite", "lowest", "highest"
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {name: torch.ones(1) for name in names})
        tensors = [part.clone().view(dtype) for part in (bits[~is_nan], nans[:1], nans[1:])]
        checkpoints.save(2, dict(zip(names, tensors, strict=True)))
        with pytest.warns(RuntimeWarning, match="NaNs in 'lowest' and 1 more,"):
            checkpoints.save(3, {})


def diverge_when_sharded(rank, directory):
    model = fully_shard(new_training()["model"])
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    with stoker.Checkpointer(directory, keep=1) as checkpoints:
        train(state, checkpoints, range(5), bad_batch=2)
    with stoker.Checkpointer(directory) as checkpoints:
        return checkpoints.restore(state)


def test_a_sharded_job_goes_back_to_its_last_finite_step_on_every_rank(tmp_path):
    assert run_job(2, diverge_when_sharded, tmp_path) == [1, 1]


def test_a_newer_stock_step_is_restored_and_an_unclear_order_is_named(tmp_path, stack):
    save_steps(tmp_path, [100])
    dcp.save(state_of(50), checkpoint_id=tmp_path / "step-50")
    with pytest.raises(stoker.InvalidArgument, match=r"step-50 after .*step-100"):
        restored(tmp_path)
    dcp.save(state_of(500), checkpoint_id=tmp_path / "step-500", use_collectives=False)
    stack.cli("checkpoint", "rewind", tmp_path, 100)
    assert restored(tmp_path) == 100
    dcp.save(state_of(600), checkpoint_id=tmp_path / "step-600", use_collectives=False)
    assert restored(tmp_path) == 600


def test_a_job_whose_home_was_deleted_still_restores_its_newest_step(tmp_path, stack):
    with stoker.Checkpointer(tmp_path, storage_every=100) as checkpoints:
        checkpoints.save(1, state_of(1))
        (stack.home / "hosts").rename(stack.home / "gone")
        checkpoints.save(2, state_of(2))
        assert checkpoints.restore(state_of(0)) == 2
        (stack.home / "gone").rename(stack.home / "hosts")


def test_a_rewind_fails_if_its_step_cannot_be_stored(tmp_path, stack):
    storage = Storage(stack)
    checkpoints = stoker.Checkpointer(tmp_path, storage_every=100)
    checkpoints.save(1, state_of(1)).wait()
    checkpoints.save(1, state_of(2))
    storage.fail(".distcp")
    try:
        with pytest.raises(stoker.StorageError):
            checkpoints.restore(state_of(0), step=1, rewind=True)
        assert not (tmp_path / ".stoker/rewinds.json").exists()
    finally:
        with contextlib.suppress(stoker.Error):
            checkpoints.close()
        storage.crash()


def test_ls_marks_a_step_in_memory_whose_write_failed(tmp_path, stack):
    storage = Storage(stack)
    try:
        with pytest.raises(stoker.StorageError), stoker.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(1, state_of(1)).wait()
            storage.fail(".distcp")
            checkpoints.save(2, state_of(2)).wait()
        lines = stack.cli("checkpoint", "ls", tmp_path).stdout.splitlines()
        assert [line.split()[0] for line in lines if "its write failed" in line] == ["2"]
    finally:
        storage.crash()


def test_a_rewind_by_the_command_leaves_its_record_readable_and_speaks_of_no_state(tmp_path, stack):
    save_steps(tmp_path, [10, 20, 30])
    flip_byte_of(tmp_path / "step-10", state_of(10)["w"])
    refusal = stack.cli("checkpoint", "rewind", tmp_path, "10", check=False).stderr
    assert "try one of [30, 20]" in refusal and "overwritten" not in refusal
    stack.run("sh", "-c", 'umask 077; stoker checkpoint rewind "$0" 20', tmp_path)
    for name in ("owner", "rewinds.json"):
        assert (tmp_path / ".stoker" / name).stat().st_mode & 0o777 == 0o644
