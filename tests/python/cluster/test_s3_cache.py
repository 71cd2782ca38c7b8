"""SeaweedFS as the cache's last tier."""

import os

import pytest
from support.private_stack import eventually

from stoker._native import cache

DOWN = 'stoker_cache_tier_down{tier="object_store"}'


@pytest.fixture
def client(proxy, stack):
    stack.configure(f'[cache]\nobject_store = "{proxy.url}"\n')
    return cache.Client(timeout=30)


def forget_all(stack):
    stack.cli("down")
    stack.cli("cache", "clear")


def test_an_emptied_cache_fills_from_the_store(client, stack):
    values = {f"k/{size}": os.urandom(size) for size in (0, 1, 70_000, 20 << 20)}
    client.put_many(list(values.items()), replace=False)
    client.put("k/changing", b"old")
    client.put("k/changing", b"new", replace=True)
    forget_all(stack)
    found = client.get_many([*values, "k/changing", "k/absent"])
    assert [lookup.value for lookup in found] == [*values.values(), b"new", None]
    assert cache.Client(namespace="other").get("k/1").outcome == cache.Outcome.MISS


def test_the_first_value_in_the_store_is_everyones(client, stack):
    client.put("k/tuned", b"first")
    forget_all(stack)
    client.put("k/tuned", b"second")
    eventually(lambda: client.get("k/tuned").value == b"first")


@pytest.mark.parametrize(
    "harm", [lambda own, _: own[:-1] + b"?", lambda *_: b"", lambda _, other: other]
)
def test_a_damaged_or_misplaced_object_is_a_miss_and_its_rebuild_repairs_it(
    client, stack, proxy, harm
):
    client.put_many([("k/a", b"a" * 99), ("k/b", b"b" * 99)])
    forget_all(stack)
    keys = proxy.seaweed.keys(proxy.prefix)
    first, second = map(proxy.seaweed.get, keys)
    proxy.seaweed.put(keys[0], harm(first, second))
    proxy.seaweed.put(keys[1], harm(second, first))
    assert {found.outcome for found in client.get_many(["k/a", "k/b"])} == {cache.Outcome.MISS}
    client.put("k/a", b"rebuilt")
    forget_all(stack)
    assert client.get("k/a").value == b"rebuilt"


def test_a_dead_store_is_a_miss_that_shows_and_heals(client, stack, proxy):
    proxy.fault = lambda *_: "hang up"
    assert client.get("k/1").outcome == cache.Outcome.MISS
    client.put("k/1", b"during")
    eventually(lambda: stack.metrics("cache")[DOWN])
    assert client.get("k/1").value == b"during"
    proxy.fault = lambda *_: None
    eventually(lambda: proxy.seaweed.keys(proxy.prefix))
    assert not stack.metrics("cache")[DOWN]
