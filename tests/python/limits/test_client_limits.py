"""Clients that ask too much of a daemon that is short of memory or descriptors."""

import resource
import sys

import pytest
from support.faults.memory_cap import capped
from support.private_stack import eventually

import stoker
from stoker._native import cache


def test_a_key_and_a_namespace_have_limits(capped_stack):
    client = cache.Client(timeout=60)
    with pytest.raises(stoker.InvalidArgument, match="1025 bytes; it must have 1 to 1024"):
        client.put("k" * 1025, b"")
    with pytest.raises(stoker.InvalidArgument, match="1 to 64 ASCII"):
        cache.Client(namespace="n" * 65)


def test_a_value_over_a_gibibyte_is_refused_uncopied(shared_stack):
    value = bytes((1 << 30) + 1)
    client = cache.Client(timeout=60)
    client.get("k/1")
    with capped(), pytest.raises(stoker.InvalidArgument, match="at most 1 GiB"):
        client.put("k/1", value)


def test_fields_past_their_limit_are_folded_and_the_value_is_kept(capped_stack):
    client = cache.Client(timeout=60)
    fields = [(str(number), "v" * 1000) for number in range(20_000)]
    client.put("k/fields", b"value", fields=fields)
    assert client.get("k/fields", fields=fields).value == b"value"


def test_a_client_too_many_is_told_so_and_the_others_are_served(stack):
    clients = [cache.Client(timeout=60) for _ in range(65)]
    clients[0].put("k/1", b"value")
    daemon = stack.pid("cache")
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (256, 256))
    with capped(daemon):
        lookups = [client.get("k/1") for client in clients]
        assert [lookup.value for lookup in lookups] == [b"value"] * 64 + [None]
        assert "64 clients, which is all that its open-file limit of 256" in lookups[-1].error
        clients[0].put("k/2", bytes(1 << 20))
        del clients[:8]
        eventually(lambda: clients[-1].get("k/1").value == b"value")


def test_a_daemon_with_no_descriptor_left_outlives_a_new_client(stack):
    first = cache.Client(timeout=60)
    first.put("k/1", b"value")
    daemon = stack.pid("cache")
    limits = resource.prlimit(daemon, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert cache.Client(timeout=0.3).get("k/1").value is None
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, limits)
    assert eventually(lambda: cache.Client(timeout=60).get("k/1").value) == b"value"
    assert stack.pid("cache") == daemon


def test_a_client_that_is_short_of_descriptors_survives_and_connects_later(stack):
    cache.Client(timeout=60).put("k/1", b"value")
    script = """
import os, resource, time
from stoker._native import cache
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
for spare in range(16):
    if (child := os.fork()) == 0:
        client = cache.Client(timeout=5)
        resource.setrlimit(resource.RLIMIT_NOFILE, (os.dup(0) + 1 + spare, limits[1]))
        client.get("k/1")
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        while client.get("k/1").value != b"value":
            time.sleep(0.05)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, spare
"""
    stack.run(sys.executable, "-c", script, timeout=120)
