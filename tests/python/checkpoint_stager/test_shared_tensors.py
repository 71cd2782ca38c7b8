"""Unchanged tensors are stored once, and every step stays whole and exact."""

import json
import os
import shutil
import zlib

import pytest
import torch
from support.checkpoint.exactness import flip_byte_of
from support.checkpoint.frozen_weights import (
    MIB,
    assert_restores,
    assert_stock_loads,
    blank_like,
    random_floats,
    save_tuned,
    tuned_state,
)
from support.checkpoint.jobs import run_job
from support.private_stack import PrivateStack
from support.stores import mock_store
from support.stores.mock_store import MockStore, use_endpoint

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*(lock|torch.distributed)")

RUN = "s3://bucket/run"


def total(stack, name):
    return stack.metrics("stager")[f"stoker_stager_{name}_total"]


def data_files(folder):
    return sorted(folder.glob("*.distcp"))


def disk_usage(directory):
    return sum({(s := f.stat()).st_ino: s.st_size for f in directory.glob("*/*.distcp")}.values())


def assert_whole(directory, step, wanted):
    assert_restores(directory, step, wanted)
    assert_stock_loads(directory / f"step-{step}", wanted)


def verdicts(stack, directory):
    result = stack.cli("checkpoint", "verify", directory, "--json", check=False)
    return {step["step"]: step["status"] for step in json.loads(result.stdout)["steps"]}


def marked_steps(directory):
    return {int(file.parent.name.removeprefix("step-")) for file in directory.glob("*/*.damaged")}


def test_later_saves_write_what_changed_and_each_step_outlives_the_others(stack, tmp_path):
    save_tuned(tmp_path, range(4))
    assert total(stack, "written_bytes") < 4 * MIB + 5 * MIB // 16
    assert total(stack, "shared_bytes") > 3 * 4 * MIB
    assert disk_usage(tmp_path) == total(stack, "written_bytes")
    versions = [json.loads((tmp_path / f"step-{n}/stoker.json").read_text()) for n in (0, 1)]
    assert [manifest["version"] for manifest in versions] == [1, 2]
    for step in (1, 0, 3, 2):
        assert set(verdicts(stack, tmp_path).values()) == {"intact"}
        assert_whole(tmp_path, step, tuned_state(step))
        shutil.rmtree(tmp_path / f"step-{step}")


def test_a_restarted_job_and_stager_go_on_sharing_with_a_step_that_is_pruned(stack, tmp_path):
    save_tuned(tmp_path, [1], keep=1)
    for step in (2, 3):
        stack.kill("stager")
        save_tuned(tmp_path, [step], keep=1)
        assert total(stack, "written_bytes") < MIB // 8
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-3"]
    assert_whole(tmp_path, 3, tuned_state(3))


def test_tensors_are_found_by_content_under_other_keys_and_at_other_offsets(stack, tmp_path):
    first = tuned_state(1)
    second = {"new": torch.ones(3, dtype=torch.uint8), "b": first["last"], "a": first["first"]}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, first)
        checkpoints.save(2, second)
    assert total(stack, "shared_bytes") > 4 * MIB
    assert verdicts(stack, tmp_path) == {1: "intact", 2: "intact"}
    assert_whole(tmp_path, 2, second)


def test_a_small_frozen_share_is_set_apart_once_and_then_shared(stack, tmp_path):
    sizes = MIB, 4 * MIB
    save_tuned(tmp_path, range(4), sizes)
    assert disk_usage(tmp_path) == pytest.approx((2 * 6 + 2 * 4) * MIB, rel=0.01)
    assert set(verdicts(stack, tmp_path).values()) == {"intact"}
    assert_whole(tmp_path, 3, tuned_state(3, *sizes))


@pytest.mark.parametrize("why", ["dense", "small", "switched off"])
def test_a_step_that_shares_nothing_is_one_file_of_version_1(stack, tmp_path, why):
    if why == "switched off":
        stack.configure("[stager]\nshare_unchanged = false\n")
    sizes = {"dense": (MIB // 2, 20 * MIB), "small": (MIB // 4, 64)}.get(why, ())
    save_tuned(tmp_path, [1, 2], sizes)
    assert len(data_files(tmp_path / "step-2")) == 1
    assert json.loads((tmp_path / "step-2/stoker.json").read_text())["version"] == 1


def change_but_keep_the_checksum(tensor):
    """Adds CRC-32's own polynomial to the bytes, which no CRC-32 can see."""
    before = zlib.crc32(tensor.numpy())
    tensor.view(torch.uint8)[400:405] ^= torch.tensor([0x41, 0x06, 0x71, 0xDB, 1]).to(torch.uint8)
    assert zlib.crc32(tensor.numpy()) == before


def test_a_change_that_keeps_the_checksum_is_saved_and_is_no_damage(stack, tmp_path):
    state = tuned_state(1)
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        change_but_keep_the_checksum(state["first"])
        checkpoints.save(2, state)
    assert_whole(tmp_path, 2, state)
    assert not marked_steps(tmp_path)


def damage_payload(folder):
    flip_byte_of(folder, tuned_state(0)["last"])


def damage_framing(folder):
    with data_files(folder)[-1].open("r+b") as file:
        file.write(b"X")


def cut_short(folder):
    os.truncate(file := data_files(folder)[-1], file.stat().st_size - 1)


@pytest.mark.parametrize("damage", [damage_payload, damage_framing, cut_short])
def test_damage_to_shared_bytes_is_reported_for_each_step_and_not_carried(stack, tmp_path, damage):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"other": random_floats(5, 2 * MIB)})
        for step in (1, 2, 3):
            checkpoints.save(step, tuned_state(step)).wait()
        before = (shared := data_files(tmp_path / "step-3")[-1]).stat()
        damage(tmp_path / "step-3")
        os.utime(shared, ns=(before.st_atime_ns, before.st_mtime_ns))
        for step in (4, 5):
            checkpoints.save(step, tuned_state(step))
    assert marked_steps(tmp_path) == {1, 2, 3}
    assert total(stack, "damaged_steps") == 3
    assert all(f"step {step} is damaged" in stack.log("stager") for step in (1, 2, 3))
    expected = dict.fromkeys((1, 2, 3), "damaged") | dict.fromkeys((0, 4, 5), "intact")
    assert verdicts(stack, tmp_path) == expected
    assert data_files(tmp_path / "step-5")[-1].samefile(*data_files(tmp_path / "step-4"))
    assert_whole(tmp_path, 5, tuned_state(5))


def test_a_restore_names_every_step_that_damage_touches(stack, tmp_path):
    save_tuned(tmp_path, [1, 2])
    damage_payload(tmp_path / "step-2")
    with (
        stoker.Checkpointer(tmp_path) as checkpoints,
        pytest.raises(stoker.Corrupt, match=r"(?s)step 2: 'last'.*step 1: 'last'"),
    ):
        checkpoints.restore(blank_like(tuned_state(0)))


def test_damage_to_bytes_that_only_the_first_step_uses_touches_no_other(stack, tmp_path):
    save_tuned(tmp_path, [1, 2])
    flip_byte_of(tmp_path / "step-1", tuned_state(1)["trained"])
    save_tuned(tmp_path, [3], overwrite=True)
    assert verdicts(stack, tmp_path) == {1: "damaged", 2: "intact", 3: "intact"}


def test_a_split_step_that_lacks_a_file_is_not_counted_as_kept(stack, tmp_path):
    with stoker.Checkpointer(tmp_path, keep=2) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, tuned_state(step)).wait()
        data_files(tmp_path / "step-2")[-1].unlink()
        checkpoints.save(3, tuned_state(3))
    assert verdicts(stack, tmp_path) == {1: "intact", 2: "damaged", 3: "intact"}


@pytest.mark.parametrize("sizes", [(), (MIB, 4 * MIB)])
def test_without_hard_links_every_step_is_written_whole(stack, storage, tmp_path, sizes):
    storage.refuse_links()
    save_tuned(tmp_path, [1, 2, 3], sizes)
    assert [len(list((tmp_path / f"step-{n}").glob("*.distcp*"))) for n in (1, 2, 3)] == [1, 1, 1]
    assert_whole(tmp_path, 3, tuned_state(3, *sizes))


def test_a_file_that_is_more_readable_than_a_new_one_is_not_shared(stack, tmp_path):
    umask = os.umask(0o022)
    try:
        save_tuned(tmp_path, [1])
        os.umask(0o077)
        save_tuned(tmp_path, [2, 3])
    finally:
        os.umask(umask)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("step-[23]/*")} == {0o600}
    assert len(data_files(tmp_path / "step-3")) == 2


@pytest.mark.parametrize("linked", ["step-1", "step-1/*.distcp"])
def test_a_symbolic_link_is_never_shared(stack, tmp_path, linked):
    save_tuned(run := tmp_path / "run", [1])
    (path,) = run.glob(linked)
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    save_tuned(run, [2])
    (file,) = data_files(run / "step-2")
    assert file.lstat().st_nlink == 1 and not file.is_symlink()


def test_nans_in_shared_tensors_count_and_a_split_step_is_kept_before_nans(stack, tmp_path):
    save_tuned(tmp_path, [1, 2])
    state = tuned_state(2)
    state["first"][0] = float("nan")
    with pytest.warns(RuntimeWarning, match="NaN"), stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore({})
        for step in (2, 3, 4):
            checkpoints.save(step, state).wait()
    manifest = json.loads((tmp_path / "step-4/stoker.json").read_text())
    assert (manifest["version"], len(manifest["nan_keys"])) == (2, 1)
    shutil.rmtree(tmp_path / "step-1")
    assert_stock_loads(*tmp_path.glob("before-nans-*"), tuned_state(2))


def _save_on_rank(rank, directory):
    save_tuned(directory, [1, 2, 3], keep=2)


def test_ranks_on_two_nodes_each_share_their_own_files(stack, tmp_path):
    with PrivateStack(tmp_path / "other") as other:
        run_job(2, _save_on_rank, run := tmp_path / "run", homes=[stack.home, other.home])
        assert all(total(node, "written_bytes") < 5 * MIB for node in (stack, other))
    assert verdicts(stack, run) == {2: "intact", 3: "intact"}
    assert_stock_loads(run / "step-3", tuned_state(3))


@pytest.fixture
def store(stack, tmp_path, monkeypatch):
    with MockStore() as store:
        use_endpoint(monkeypatch, tmp_path, store.endpoint)
        yield store
        stack.cli("down")


def objects_of(store, step):
    return sorted(key for key in store.objects if f"/step-{step}/" in key and ".distcp" in key)


def test_a_store_copies_unchanged_tensors(stack, store):
    save_tuned(RUN, [1, 2, 3, 4], keep=2)
    assert sum(len(request.body) for request in store.requests) < 5 * MIB
    assert verdicts(stack, RUN) == {3: "intact", 4: "intact"}
    assert_restores(RUN, 4, tuned_state(4))


def damage_object(store, step):
    contents = bytearray(store.objects[key := objects_of(store, step)[-1]])
    contents[MIB] ^= 1
    store.objects[key] = bytes(contents)


@pytest.mark.parametrize("when", ["before the save", "during the copy"])
def test_an_object_that_rots_under_the_same_etag_is_not_copied_on(stack, store, monkeypatch, when):
    monkeypatch.setattr(mock_store, "_etag", lambda _: {"ETag": '"unchanged"'})
    with stoker.Checkpointer(RUN) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, tuned_state(step)).wait()
        if when == "before the save":
            damage_object(store, 3)
        else:
            store.fault = lambda request: (
                request.headers["x-amz-copy-source"] and damage_object(store, 3)
            )
        checkpoints.save(4, tuned_state(4))
    assert total(stack, "damaged_steps") == 1
    assert verdicts(stack, RUN) == {1: "intact", 2: "intact", 3: "damaged", 4: "intact"}


def test_a_copy_that_the_store_damaged_is_not_committed(stack, store):
    def damage_the_copy(request):
        if request.method == "GET" and "/step-3/" in request.key and ".distcp" in request.key:
            store.fault = lambda _: None
            store.objects[request.key] = store.objects[request.key].replace(b"?", b"!")

    with stoker.Checkpointer(RUN) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, tuned_state(step)).wait()
        store.fault = damage_the_copy
        for step in (3, 4):
            checkpoints.save(step, tuned_state(step)).wait()
    assert verdicts(stack, RUN) == dict.fromkeys((1, 2, 3, 4), "intact")


def test_a_change_that_keeps_the_checksum_is_seen_in_a_store(stack, store):
    state = tuned_state(1)
    with stoker.Checkpointer(RUN) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state)
        change_but_keep_the_checksum(state["first"])
        checkpoints.save(3, state)
    assert_restores(RUN, 3, state)


@pytest.mark.parametrize(
    ("header", "answer"),
    [
        ("x-amz-copy-source", (501, "NotImplemented")),
        ("x-amz-copy-source", (200, "InternalError")),
        ("If-None-Match", (501, "NotImplemented")),
    ],
)
def test_a_store_that_lacks_a_feature_still_gets_every_step(stack, store, header, answer):
    store.fault = lambda request: answer if header in request.headers else None
    save_tuned(RUN, [1, 2])
    assert len(objects_of(store, 2)) == (2 if header == "If-None-Match" else 1)
    assert_restores(RUN, 2, tuned_state(2))


def test_an_outage_in_mid_save_postpones_it_and_it_still_shares(stack, store):
    stack.configure('[stager]\nlease_time = "1s"\n')
    refusals = [(503, "ServiceUnavailable")] * 5

    def fault(request):
        is_index = request.method == "PUT" and request.key.endswith("-2-0.json")
        return refusals.pop() if is_index and refusals else None

    store.fault = fault
    save_tuned(RUN, [1, 2])
    assert not refusals and total(stack, "written_bytes") < 5 * MIB
    assert verdicts(stack, RUN) == {1: "intact", 2: "intact"}
