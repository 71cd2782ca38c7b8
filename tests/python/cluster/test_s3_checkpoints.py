"""Checkpoints in SeaweedFS."""

import json
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.frozen_weights import MIB, assert_stock_loads, save_tuned, tuned_state
from support.private_stack import REPOSITORY, eventually
from support.stores.seaweed import KEY_ID, READER_ID, SECRET

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*(lock|torch.distributed)")

OUTAGES = "stoker_stager_storage_outages"


def state_of(step, mebibytes=1):
    generator = torch.Generator().manual_seed(step)
    return {"weights": torch.rand(mebibytes << 18, generator=generator), "step": step}


def save(url, steps, mebibytes=1, **options):
    with stoker.Checkpointer(url, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, state_of(step, mebibytes))


def restored(url, mebibytes=1):
    state = state_of(0, mebibytes)
    with stoker.Checkpointer(url) as checkpoints:
        step = checkpoints.restore(state)
    if step is not None:
        assert state["step"] == step
        assert torch.equal(state["weights"], state_of(step, mebibytes)["weights"])
    return step, checkpoints.restored_from


def stored_steps(proxy):
    names = (key.removeprefix(f"{proxy.prefix}/") for key in proxy.seaweed.keys(proxy.prefix))
    return sorted({name.split("/")[0] for name in names if name.startswith("step-")})


def test_parts_go_up_together_the_marker_goes_last_and_stock_dcp_reads_a_copy(
    proxy, stack, tmp_path
):
    three_at_once = threading.Barrier(3, timeout=20)
    proxy.fault = lambda _, path: "partNumber" in path and three_at_once.wait() < 0
    save(proxy.url, [7], mebibytes=40)
    writes = [path for method, path in proxy.served if method != "GET" and "/step-7/" in path]
    assert sum("partNumber" in path for path in writes) == 3
    assert writes[-1].endswith("/stoker.json")
    assert restored(proxy.url, 40) == (7, "storage")

    for key in proxy.seaweed.keys(f"{proxy.prefix}/step-7"):
        (tmp_path / key.rpartition("/")[2]).write_bytes(proxy.seaweed.get(key))
    copy = state_of(0, 40)
    dcp.load(copy, checkpoint_id=tmp_path)
    assert torch.equal(copy["weights"], state_of(7, 40)["weights"])


@pytest.mark.parametrize("frozen", [2 * MIB, 40 * MIB], ids=["at once", "in parts"])
def test_the_store_copies_unchanged_tensors_and_stock_dcp_reads_the_last_step(
    proxy, stack, tmp_path, frozen
):
    sizes = frozen, frozen // 4
    save_tuned(f"{proxy.url}/a b+é", [1, 2, 3], sizes, keep=1)
    assert stack.metrics("stager")["stoker_stager_shared_bytes_total"] > 4 * frozen
    for key in proxy.seaweed.keys(f"{proxy.prefix}/a b+é/step-3"):
        (tmp_path / key.rpartition("/")[2]).write_bytes(proxy.seaweed.get(key))
    assert_stock_loads(tmp_path, tuned_state(3, *sizes))


def test_old_steps_are_pruned_and_the_commands_see_the_rest(proxy, stack, tmp_path):
    assert restored(proxy.url) == (None, None)
    save(proxy.url, range(1, 6), keep=2)
    assert stored_steps(proxy) == ["step-4", "step-5"]
    steps = json.loads(stack.cli("checkpoint", "ls", proxy.url + "/", "--json").stdout)["steps"]
    assert [(step["step"], step["status"]) for step in steps] == [
        (5, "committed"),
        (4, "committed"),
    ]
    stack.cli("checkpoint", "verify", proxy.url)
    stack.cli("checkpoint", "export", proxy.url, "-o", tmp_path / "out")
    assert state_of(5)["weights"].numpy().tobytes() in (tmp_path / "out").read_bytes()


def test_a_damaged_object_is_named_and_passed_over(proxy, stack):
    save(proxy.url, [1, 2])
    [key] = [key for key in proxy.seaweed.keys(f"{proxy.prefix}/step-2") if key.endswith(".distcp")]
    damaged = bytearray(proxy.seaweed.get(key))
    damaged[500_000] ^= 1
    proxy.seaweed.put(key, damaged)
    assert key in stack.cli("checkpoint", "verify", proxy.url, check=False).stdout
    with pytest.warns(RuntimeWarning, match="skipped step 2"):
        assert restored(proxy.url) == (1, "storage")


def test_a_step_beyond_the_first_page_of_a_listing_is_found(proxy, stack):
    save(proxy.url, [1])
    for number in range(10_050):
        proxy.seaweed.put(f"{proxy.prefix}/log-{number}", b"")
    assert restored(proxy.url) == (1, "storage")
    assert any("continuation-token" in path for _, path in proxy.served)


@pytest.mark.parametrize("fault", [503, 404, "hang up", "lose the reply"])
def test_a_store_that_fails_each_request_once_loses_nothing(proxy, stack, fault):
    tries = {}
    proxy.fault = lambda *request: next(tries.setdefault(request, iter([fault, None] * 2)), None)
    save(proxy.url, [1, 2], mebibytes=20, keep=1)
    assert restored(proxy.url, 20) == (2, "storage")
    assert stored_steps(proxy) == ["step-2"]


def test_an_upload_whose_completion_is_cut_short_after_its_status_is_not_believed(proxy, stack):
    empty_replies = iter([200] * 7)
    proxy.fault = lambda verb, path: (
        (verb == "POST" and "uploadId" in path and next(empty_replies, 0)) or None
    )
    save(proxy.url, [1], mebibytes=20)
    assert restored(proxy.url, 20) == (1, "storage")


def save_refused_at(proxy, stack, suffix):
    """Step 1 is saved, and the store refuses one file of step 2. No memory holds either."""
    save(proxy.url, [1])
    proxy.fault = lambda method, path: method == "PUT" and re.search(suffix, path) and 403
    with stoker.Checkpointer(proxy.url) as checkpoints, pytest.raises(stoker.Error, match="403"):
        checkpoints.save(2, state_of(2)).wait()
    stack.kill("stager")


@pytest.mark.filterwarnings("ignore:.*skipped step 2")
def test_a_step_that_lacks_a_parts_index_is_never_offered(proxy, stack):
    save_refused_at(proxy, stack, r"-0\.json$")
    assert restored(proxy.url) == (1, "storage")


def test_a_step_that_lacks_only_its_manifest_is_restored(proxy, stack):
    save_refused_at(proxy, stack, r"/stoker\.json$")
    assert restored(proxy.url) == (2, "storage")


def test_training_goes_on_while_the_store_is_dead_and_its_newest_step_follows(proxy, stack):
    with stoker.Checkpointer(proxy.url, timeout=30) as checkpoints:
        checkpoints.save(1, state_of(1)).wait()
        proxy.fault = lambda *_: "hang up"
        with pytest.warns(RuntimeWarning, match="skipped"):
            for step in range(2, 12):
                handle = checkpoints.save(step, state_of(step))
        assert stack.metrics("stager")[OUTAGES] == 1
        assert not handle.done()
        proxy.fault = lambda *_: None
        eventually(lambda: proxy.seaweed.get(f"{proxy.prefix}/step-11/stoker.json"))
        assert stack.metrics("stager")[OUTAGES] == 0
    assert restored(proxy.url) == (11, "storage")


def test_a_cxx_trainer_is_warned_of_the_steps_that_storage_missed(proxy, stack):
    example = REPOSITORY / "build/release/bin/checkpoint-example"
    proxy.fault = lambda method, path: method == "PUT" and path.endswith(".distcp") and 503
    with subprocess.Popen([example, proxy.url, "6"], stderr=subprocess.PIPE, text=True) as job:
        warned = any("storage could not take it in time" in line for line in job.stderr)
        proxy.fault = lambda *_: None
        job.communicate()
    assert (warned, job.returncode) == (True, 0)
    assert "step-5" in stored_steps(proxy)


def test_closing_on_a_dead_store_raises_in_the_end(proxy, stack):
    checkpoints = stoker.Checkpointer(proxy.url, timeout=1)
    checkpoints.save(1, state_of(1)).wait()
    proxy.fault = lambda *_: 503
    checkpoints.save(2, state_of(2))
    with pytest.raises(stoker.Error, match="503"):
        checkpoints.close()
    proxy.fault = lambda *_: None
    eventually(lambda: proxy.seaweed.get(f"{proxy.prefix}/step-2/stoker.json"))


def test_a_restore_from_a_dead_store_raises_and_never_starts_afresh(proxy, stack):
    save(proxy.url, [1])
    for fault in (lambda *_: 503, lambda *_: 404, lambda _, path: "/step-1/" in path and 503):
        proxy.fault = fault
        with pytest.raises(stoker.Error, match=r"503|404") as raised:
            restored(proxy.url)
        assert not isinstance(raised.value, stoker.Corrupt)


def test_a_restore_sits_out_throttling(proxy, stack):
    save(proxy.url, [1])
    refusals = iter([(503, "SlowDown")] * 6)
    proxy.fault = lambda _, path: path.endswith("stoker.json") and next(refusals, None)
    assert restored(proxy.url) == (1, "storage")


@pytest.mark.parametrize("answer", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_an_expired_token_is_an_outage_and_not_a_refusal(proxy, stack, monkeypatch, answer):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    proxy.fault = lambda *_: answer
    with pytest.raises(stoker.Overloaded, match=answer[1]):
        restored(proxy.url)


def test_a_second_writer_is_refused(proxy, stack):
    with stoker.Checkpointer(proxy.url) as first:
        first.save(1, state_of(1)).wait()
        with pytest.raises(stoker.AlreadyExists):
            save(proxy.url, [2])
    save(proxy.url, [3])
    assert stored_steps(proxy) == ["step-1", "step-3"]


@pytest.mark.filterwarnings("ignore:.*fallen silent")
def test_of_two_jobs_that_start_together_after_a_dead_one_at_most_one_saves(proxy, stack):
    save(proxy.url, [1])
    proxy.seaweed.put(f"{proxy.prefix}/.stoker/{'0' * 16}.lease", b"%d" % time.time_ns())
    both_have_tried = threading.Barrier(2)

    def is_admitted(step):
        with stoker.Checkpointer(proxy.url) as checkpoints:
            try:
                return bool(checkpoints.save(step, state_of(step)))
            except stoker.AlreadyExists:
                return False
            finally:
                both_have_tried.wait()

    with ThreadPoolExecutor() as threads:
        assert sum(threads.map(is_admitted, [2, 3])) <= 1


def test_a_reader_with_other_keys_leaves_the_writer_its_own(proxy, stack, monkeypatch):
    stack.cli("keys", "show")
    with stoker.Checkpointer(proxy.url) as writer:
        writer.save(1, state_of(1)).wait()
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER_ID)
        assert restored(proxy.url)[0] == 1
        writer.save(2, state_of(2)).wait()
    assert stored_steps(proxy) == ["step-1", "step-2"]


def test_a_credentials_file_that_is_being_rewritten_fails_no_save(
    proxy, stack, monkeypatch, tmp_path
):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    file = tmp_path / "aws credentials"
    file.write_text(f"[default]\naws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}\n")
    with stoker.Checkpointer(proxy.url) as checkpoints:
        checkpoints.save(1, state_of(1)).wait()
        file.write_text("[defa")
        checkpoints.save(2, state_of(2)).wait()
    assert stored_steps(proxy) == ["step-1", "step-2"]


def test_a_profile_saved_on_windows_is_read_by_a_stager_that_started_without_it(
    proxy, stack, monkeypatch, tmp_path
):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    (tmp_path / "aws config").write_text(
        f"[default]\nendpoint_url = {proxy.endpoint}\n"
        f"[profile lab]\nendpoint_url = {proxy.endpoint}/\ns3 =\n  max_queue_size = 9\n"
    )
    stack.cli("up")
    with pytest.raises(stoker.Error, match="no credentials for S3"):
        restored(proxy.url)
    keys = f"[lab]\r\nAWS_ACCESS_KEY_ID={KEY_ID}\r\naws_secret_access_key = {SECRET} \r\n"
    (tmp_path / "aws credentials").write_text(keys, encoding="utf-8-sig", newline="")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    save(proxy.url, [1])
    assert restored(proxy.url) == (1, "storage")


def test_a_wrong_secret_or_bucket_is_named_and_no_secret_is_logged(proxy, stack, monkeypatch):
    with pytest.raises(stoker.Error, match="NoSuchBucket"):
        restored("s3://no-such-bucket/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a wrong secret")
    with pytest.raises(stoker.Error, match="SignatureDoesNotMatch"):
        save(proxy.url, [1])
    assert "wrong secret" not in stack.log("stager")
