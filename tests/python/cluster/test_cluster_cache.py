"""Nodes' caches in front of a cluster's, on hosts of their own."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.private_stack import eventually

from stoker._native import cache

DOWN = 'stoker_cache_tier_down{tier="upstream"}'
BACKLOG = 'stoker_cache_tier_backlog{tier="upstream"}'
DROPPED = 'stoker_cache_tier_writes_total{result="dropped",tier="upstream"}'


@pytest.fixture
def hub(network):
    node = network.add("hub")
    node.set_up(cache='lease_timeout = "2 s"')
    return node


@pytest.fixture
def join(network, hub):
    def join(name, *grant):
        node = network.add(name)
        if grant:
            hub.allow(node, *grant)
        node.set_up(cache=f'upstream = "{hub.address("cache")}"')
        return node

    return join


def await_metric(node, series, value):
    eventually(lambda: node.metrics("cache")[series] == value)


def test_values_go_behind_to_the_cluster_and_come_through_to_other_nodes(hub, join):
    writer, reader = join("writer", "read,write"), join("reader", "read")
    values = {f"k/{size}": os.urandom(size) for size in [0, 1, 70_000, 30 << 20, (30 << 20) + 1]}
    values |= {f"small/{number}": b"%d" % number for number in range(1500)}
    writer.cache().put_many(list(values.items()))
    await_metric(writer, BACKLOG, 0)
    assert [found.value for found in reader.cache().get_many(list(values))] == [*values.values()]
    hub.destroy()
    assert reader.cache().get("k/70000").value == values["k/70000"]


def test_a_node_that_stops_passes_on_what_it_holds(hub, join):
    node = join("node", "read,write")
    hub.slow_down("40mbit")
    node.cache().put("k/last", value := os.urandom(4 << 20))
    node.cli("down")
    assert hub.cache().get("k/last").value == value


def test_a_value_too_large_to_travel_stays_on_its_node_and_is_counted(hub, join):
    node = join("node", "read,write")
    node.cache().put_many([("k/huge", value := os.urandom(49 << 20)), ("k/next", b"next")])
    eventually(lambda: hub.cache().get("k/next").value)
    await_metric(node, DROPPED, 1)
    assert node.cache().get("k/huge").value == value


def test_nodes_do_not_take_turns_to_build_what_is_too_large_to_travel(hub, join):
    builder, *others = (join(name, "read,write").cache() for name in ("first", "second", "third"))
    _, lease = builder.get_or_lease("k/huge")
    assert lease
    with ThreadPoolExecutor() as threads:
        waiters = [threads.submit(other.get_or_lease, "k/huge", max_wait=60) for other in others]
        eventually(lambda: hub.metrics("cache")["stoker_cache_lease_waiters"] == 2)
        builder.put("k/huge", os.urandom(49 << 20))
        held_together = [waiter.result()[1] for waiter in waiters]
    assert all(held_together)


def test_an_upstream_whose_name_did_not_resolve_is_found_once_it_does(network, hub, tmp_path):
    hub.allow(node := network.add("node"), "read")
    hub.cache().put("k/1", b"found")
    (hosts := tmp_path / "hosts").touch()
    node.configure(f'[cache]\nupstream = "{hub.key}@hub.invalid:7470"\n')
    script = 'mount --bind "$0" /etc/hosts && stoker up'
    node.run("unshare", "--mount", "sh", "-c", script, hosts)
    await_metric(node, DOWN, 1)
    hosts.write_text(f"{hub.ip} hub.invalid\n")
    assert eventually(lambda: node.cache().get("k/1").value) == b"found"


def test_an_unlisted_key_gets_nothing_and_its_node_works_alone(hub, join):
    hub.cache().put("k/secret", b"secret")
    stranger = join("stranger")
    await_metric(stranger, DOWN, 1)
    assert stranger.key in stranger.log("cache")
    assert stranger.cache().get("k/secret").outcome == cache.Outcome.MISS
    stranger.cache().put("k/own", b"own")
    assert stranger.cache().get("k/own").value == b"own"
    assert hub.cache().get("k/own").outcome == cache.Outcome.MISS


def test_a_reader_neither_writes_nor_holds_up_builders(hub, join):
    hub.cache().put("k/old", b"true")
    reader = join("reader", "read")
    client = reader.cache()
    _, held = client.get_or_lease("k/leased")
    assert held
    assert hub.cache().get_or_lease("k/leased", max_wait=0.5)[1]
    client.put("k/new", b"false")
    client.put("k/old", b"false", replace=True)
    await_metric(reader, DROPPED, 2)
    assert [found.value for found in hub.cache().get_many(["k/new", "k/old"])] == [None, b"true"]


def test_rights_hold_only_in_their_namespaces(hub, join):
    node = join("node", "read,write", "team-a")
    for team in ("team-b", "team-a"):
        hub.cache(namespace=team).put("k/theirs", team.encode())
        node.cache(namespace=team).put("k/mine", b"mine")
    await_metric(node, BACKLOG, 0)
    for team, theirs, mine in [("team-b", None, None), ("team-a", b"team-a", b"mine")]:
        assert node.cache(namespace=team).get("k/theirs").value == theirs
        assert hub.cache(namespace=team).get("k/mine").value == mine
    assert node.metrics("cache")[DOWN] == 0


def test_sighup_revokes_a_key_that_is_connected(hub, join):
    node = join("node", "read,write")
    hub.cache().put_many([("k/before", b"1"), ("k/after", b"2")])
    assert node.cache().get("k/before").value == b"1"
    (hub.home / "allowed_keys").write_text("# nobody\n")
    os.kill(hub.pid("cache"), signal.SIGHUP)
    eventually(lambda: node.cache().get("k/absent") and node.metrics("cache")[DOWN])
    assert node.cache().get("k/after").outcome == cache.Outcome.MISS
    hub.allow(node, "read")
    assert eventually(lambda: node.cache().get("k/after").value) == b"2"


def test_one_node_builds_while_the_others_wait_even_past_the_leases_term(hub, join):
    first, second = join("first", "read,write"), join("second", "read,write")
    builder = first.cache()
    _, lease = builder.get_or_lease("k/kernel")
    assert lease
    with ThreadPoolExecutor() as threads:
        waiters = [threads.submit(n.cache().get_or_lease, "k/kernel") for n in (second, hub)]
        with pytest.raises(TimeoutError):
            waiters[0].result(timeout=5)
        builder.put("k/kernel", b"built once")
        outcomes = [waiter.result(60) for waiter in waiters]
    assert [(found.value, lease) for found, lease in outcomes] == [(b"built once", None)] * 2


def test_a_lease_and_its_value_reach_a_node_in_another_rack(network, hub, join):
    def node_in(rack):
        join(rack, "read,write").allow(node := network.add(f"{rack}-node"), "read,write")
        node.set_up(cache=f'upstream = "{network.nodes[-2].address("cache")}"')
        return node.cache()

    builder, waiter = node_in("east"), node_in("west")
    _, lease = builder.get_or_lease("k/kernel")
    assert lease
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(waiter.get_or_lease, "k/kernel")
        with pytest.raises(TimeoutError):
            waiting.result(timeout=5)
        builder.put("k/kernel", b"built once")
        found, lease = waiting.result(60)
    assert (found.value, lease) == (b"built once", None)


def test_the_lease_of_a_destroyed_node_passes_on(hub, join):
    first, second = join("first", "read,write"), join("second", "read,write")
    _, lease = first.cache().get_or_lease("k/kernel")
    assert lease
    assert second.cache().get_or_lease("k/kernel", max_wait=0.5)[1] is None
    first.destroy()
    assert second.cache().get_or_lease("k/kernel", max_wait=60)[1]


def test_nodes_that_build_one_kernel_at_once_run_one_compiler(join, tmp_path):
    nodes = [join(name, "read,write") for name in ("first", "second")]
    (tmp_path / "k.cpp").write_text('#include <regex>\nextern "C" int k() { return 7; }\n')
    command = ["stoker", "build", "k.cpp", "--target", "cpu", "--json", "-o"]
    builds = [n.start(*command, n.name, cwd=tmp_path, stdout=subprocess.PIPE) for n in nodes]
    assert all("cached" in json.loads(build.communicate()[0]) for build in builds)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert sum(node.metrics("compile")["stoker_compile_builds_total"] for node in nodes) == 1


def test_a_partition_is_a_miss_that_shows_and_heals_to_the_first_value(hub, join):
    node = join("node", "read,write")
    client = node.cache(timeout=2)
    client.put("k/before", b"before")
    await_metric(node, BACKLOG, 0)
    hub.cut_off()
    hub.cache().put("k/tuned", b"first")
    found, lease = client.get_or_lease("k/tuned")
    assert (found.outcome, bool(lease)) == (cache.Outcome.MISS, True)
    client.put_many([("k/tuned", b"second"), ("k/during", b"during")])
    await_metric(node, DOWN, 1)
    assert client.get("k/before").value == b"before"
    assert node.status()["cache"]["healthy"]

    hub.reconnect()
    await_metric(node, DOWN, 0)
    await_metric(node, BACKLOG, 0)
    assert hub.cache().get("k/during").value == b"during"
    assert client.get("k/tuned").value == b"first"
    assert client.counters()["errors"] == client.counters()["timeouts"] == 0


def test_a_value_that_is_slow_to_come_is_a_miss_now_and_a_hit_later(hub, join):
    node = join("node", "read")
    hub.cache().put("k/large", value := os.urandom(4 << 20))
    node.slow_down("8mbit")
    client = node.cache(timeout=2)
    assert client.get("k/large").outcome == cache.Outcome.MISS
    assert eventually(lambda: client.get("k/large").value) == value


def test_a_cache_that_is_its_own_upstream_says_so_and_works(hub):
    hub.allow(hub, "read,write")
    hub.cli("down")
    hub.set_up(cache=f'upstream = "{hub.address("cache")}"')
    eventually(lambda: "this very cache" in hub.log("cache"))
    assert hub.cache().get_or_lease("k/1")[1]
