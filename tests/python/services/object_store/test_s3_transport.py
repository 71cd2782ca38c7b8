"""How requests reach a store, and what becomes of those that it refuses."""

import signal
import threading

import pytest
import torch
from support.stores.mock_store import MockStore, serve_over_tls, use_endpoint

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*lock")

URL = "s3://bucket/run"


@pytest.fixture
def store(request, monkeypatch, tmp_path):
    store = MockStore()
    use_endpoint(monkeypatch, tmp_path, store.endpoint)
    if getattr(request, "param", "http") == "https":
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint.replace("http", "https"))
        monkeypatch.setenv("AWS_CA_BUNDLE", serve_over_tls(store, tmp_path))
    with store:
        yield store


def save_and_restore(mebibytes=1):
    saved = {"weights": torch.rand(mebibytes << 18)}
    with stoker.Checkpointer(URL, timeout=30) as checkpoints:
        checkpoints.save(1, saved).wait()
    state = {"weights": torch.zeros(mebibytes << 18)}
    with stoker.Checkpointer(URL) as checkpoints:
        assert (checkpoints.restore(state), checkpoints.restored_from) == (1, "storage")
    assert torch.equal(state["weights"], saved["weights"])


@pytest.mark.parametrize("mebibytes", [1, 17], ids=["whole", "in parts"])
@pytest.mark.parametrize("store", ["http", "https"], indirect=True)
def test_every_upload_that_is_damaged_on_its_way_is_sent_again(store, stack, mebibytes):
    damaged = set()

    def damage_once(request):
        target = request.key, request.query.get("partNumber")
        if request.method == "PUT" and request.body and target not in damaged:
            damaged.add(target)
            request.body = bytes(len(request.body))

    store.fault = damage_once
    save_and_restore(mebibytes)
    assert any(key.endswith(".distcp") for key, _ in damaged)
    assert all(sent.headers["Content-MD5"] for sent in store.requests if sent.method == "PUT")


def test_too_many_requests_is_sat_out_for_longer_than_other_errors(store, shared_stack):
    refusals = iter([(429, "TooManyRequests")] * 5)
    store.fault = lambda _: next(refusals, None)
    store.objects["bucket/run/notes"] = b""
    shared_stack.cli("checkpoint", "ls", URL)
    assert len(store.requests) > 5


def test_a_profiles_services_section_chooses_the_store(store, stack, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with MockStore() as other:
        (tmp_path / "aws config").write_text(
            f"[default]\nendpoint_url = {other.endpoint}\nservices = lab\n"
            f"[services lab]\ns3 =\n  endpoint_url = {store.endpoint}\n"
        )
        save_and_restore()
    assert not other.requests


def test_a_jobs_proxy_reaches_a_stager_that_started_without_it(store, stack, monkeypatch):
    stack.cli("up")
    monkeypatch.setenv("http_proxy", store.endpoint)
    save_and_restore()
    assert {request.proxied for request in store.requests} == {True}


def test_a_stagers_own_proxy_is_not_used_for_a_job_that_has_none(store, stack):
    stack.cli("up", env={"http_proxy": store.endpoint})
    save_and_restore()
    assert {request.proxied for request in store.requests} == {False}


@pytest.mark.parametrize("exempt", ["job", "stager"])
def test_only_the_jobs_no_proxy_counts(store, stack, monkeypatch, exempt):
    stack.cli("up", env={"no_proxy": "127.0.0.1" if exempt == "stager" else ""})
    monkeypatch.setenv("ALL_PROXY", store.endpoint)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if exempt == "job" else "")
    save_and_restore()
    assert {request.proxied for request in store.requests} == {exempt == "stager"}


@pytest.mark.parametrize("trouble", ["refuses", "is silent"])
@pytest.mark.parametrize("stage", ["listing", "reading"])
def test_ctrl_c_ends_a_restore_with_no_more_tries(store, stack, trouble, stage):
    save_and_restore(17)
    tries, released = [], threading.Event()

    def fail(request):
        if stage == "reading" and not (
            request.key.endswith(".distcp") and not request.headers["Range"].startswith("bytes=0-")
        ):
            return None
        tries.append((request.key, request.query.get("prefix"), request.headers["Range"]))
        if len(tries) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if trouble == "is silent":
            released.wait()
        return 503, "SlowDown"

    store.fault = fail
    try:
        with pytest.raises(KeyboardInterrupt), stoker.Checkpointer(URL) as checkpoints:
            checkpoints.restore({"weights": torch.zeros(17 << 18)})
    finally:
        released.set()
    # Left alone, a request that is throttled is tried at least ten times, and a silent one twice.
    assert max(map(tries.count, tries)) <= (1 if trouble == "is silent" else 6)
