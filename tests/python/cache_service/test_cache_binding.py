import os
import pickle

import pytest

import stoker
from stoker._native import cache


@pytest.fixture
def client(request):
    return cache.Client(namespace=request.node.originalname[:60], timeout=60)


def test_a_hit_has_the_bytes_and_the_cost(client):
    value = pickle.dumps(os.urandom(1 << 20))
    assert client.put("fx/é", value, cost=1.5) is value
    hit = client.get("fx/é")
    assert (hit.outcome, hit.value, hit.cost, hit.error) == (cache.Outcome.HIT, value, 1.5, None)


def test_an_empty_value_is_not_a_miss(client):
    client.put_many([("k/empty", b""), ("k/full", b"\0x")])
    found = client.get_many(["k/empty", "k/none", "k/full"])
    assert [lookup.value for lookup in found] == [b"", None, b"\0x"]
    assert client.counters() == {"hits": 2, "misses": 1, "errors": 0, "timeouts": 0}


def test_put_returns_the_first_writers_value_unless_replacing(client):
    assert client.put("tune/a", b"first") == b"first"
    assert client.put("tune/a", b"second") == b"first"
    assert client.put_many([("tune/a", b"third"), ("tune/b", b"b")]) == [b"first", b"b"]
    assert client.put("tune/a", b"fourth", replace=True) == b"fourth"
    assert client.get("tune/a").value == b"fourth"


def test_a_lease_ends_with_its_block(client):
    lookup, lease = client.get_or_lease("k/1")
    assert lookup.outcome == cache.Outcome.MISS
    with lease:
        assert client.get_or_lease("k/1", max_wait=0)[1] is None
    assert client.get_or_lease("k/1", max_wait=0)[1] is not None


def test_a_missing_daemon_is_an_error_and_not_a_miss(stack, monkeypatch):
    monkeypatch.setenv("STOKER_AUTOSTART", "0")
    client = cache.Client()
    lookup = client.get("k/1")
    assert lookup.outcome == cache.Outcome.ERROR
    assert "not running" in lookup.error
    with pytest.raises(stoker.Unavailable):
        client.put("k/1", b"v")


@pytest.mark.parametrize("options", [{"namespace": "a b"}, {"timeout": 0}, {"timeout": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(stoker.InvalidArgument):
        cache.Client(**options)


def test_the_environment_names_the_namespace(stack, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_NAMESPACE", "team")
    cache.Client(timeout=60).put("k/1", b"v")
    assert cache.Client(namespace="team").get("k/1").value == b"v"
    assert cache.Client(namespace="default").get("k/1").value is None
