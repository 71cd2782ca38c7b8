import json
import os
import random

import pytest
from support.private_stack import PrivateStack

from stoker._native import cache


def report(stack, *arguments, **options):
    return json.loads(stack.cli("cache", *arguments, "--json", **options).stdout)


def keys(stack, *arguments):
    return [f"{e['namespace']}:{e['key']}" for e in report(stack, "ls", *arguments)["entries"]]


def client(namespace="default"):
    return cache.Client(namespace=namespace, timeout=60)


def test_ls_and_stats_cover_every_page_and_scope(stack):
    assert keys(stack) == []
    names = [f"fx/{i:04}" for i in range(2500)]
    client().put_many([(name, b"v") for name in names])
    client("team").put("fx/é\n\x1b[2J", bytes(5000), cost=2)
    assert keys(stack) == [f"default:{name}" for name in names] + ["team:fx/é\n\x1b[2J"]
    assert len(keys(stack, "fx/24")) == 100
    assert len(keys(stack, "--namespace", "team")) == 1
    assert "\x1b" not in stack.cli("cache", "ls", "--namespace", "team").stdout

    client("team").get_many(["fx/é\n\x1b[2J", "fx/none"])
    stats = report(stack, "stats")
    assert (stats["entries"], stats["value_bytes"]) == (2501, 7500)
    assert (stats["hits"], stats["misses"], stats["saved_seconds"]) == (1, 1, 2)
    assert "1 hit, 1 missed" in stack.cli("cache", "stats").stdout


def test_clear_frees_disk_and_spares_pins_and_other_namespaces(stack):
    client().put_many([(f"big/{i}", os.urandom(1 << 20)) for i in range(20)])
    client().put("keep/1", b"kept")
    client("team").put("big/0", b"theirs")
    assert report(stack, "pin", "keep/") == {"pinned": 1}
    assert report(stack, "stats")["disk_bytes"] > 20 << 20

    assert report(stack, "clear", env={"STOKER_CACHE_NAMESPACE": "default"}) == {"cleared": 20}
    assert report(stack, "stats")["disk_bytes"] < 1 << 20
    assert keys(stack) == ["default:keep/1", "team:big/0"]
    assert report(stack, "clear") == {"cleared": 1}
    assert report(stack, "pin", "--undo") == {"unpinned": 1}
    assert report(stack, "clear") == {"cleared": 1}
    assert keys(stack) == []
    assert stack.cli("cache", "pin", "typo/", check=False).returncode == 1


def test_a_bad_namespace_never_widens_to_all(stack):
    client().put("k/1", b"v")
    for name in ["a b", ""]:
        assert stack.cli("cache", "clear", "--namespace", name, check=False).returncode == 2
    assert keys(stack) == ["default:k/1"]


def test_explain_names_the_field_or_the_fate_of_the_entry(stack):
    stack.configure('[cache]\nsize_cap = "16 MiB"\n')
    jobs = client()
    jobs.put("old/1", os.urandom(7 << 20))
    jobs.put("old/2", os.urandom(7 << 20))
    jobs.put("fx/a", b"v", fields=[("torch", "2.13"), ("isa", "avx2"), ("extra", "")])
    jobs.get("old/1")
    jobs.get("new/1", fields=[("a", "b")])
    jobs.get_or_lease("fx/b", fields=[("torch", "2.14"), ("isa", "avx2")])

    misses = report(stack, "explain")["misses"]
    assert [miss["cause"] for miss in misses] == ["differs", "first_of_kind", "evicted"]
    assert misses[0]["nearest"] == "fx/a"
    assert misses[0]["differences"] == [
        {"field": "torch", "wanted": "2.14", "stored": "2.13"},
        {"field": "extra", "wanted": None, "stored": ""},
    ]
    assert "torch: was '2.13', now '2.14'" in stack.cli("cache", "explain", "fx/").stdout

    stack.cli("cache", "clear")
    jobs.get("fx/a")
    assert report(stack, "explain")["misses"][0]["cause"] == "cleared"


def test_an_imported_cache_needs_no_build_and_keeps_pins_costs_and_fields(
    stack, tmp_path, monkeypatch
):
    values = {f"k/{i}": random.Random(i).randbytes(i * 17) for i in range(1500)}
    values["k/large"] = random.Random(0).randbytes(40 << 20)
    client().put_many(list(values.items()))
    client("team").put("fx/a", b"graph", fields=[("torch", "2.13")], cost=3)
    stack.cli("cache", "pin", "fx/")
    bundle = tmp_path / "wärm cache.stoker"
    assert report(stack, "export", bundle)["exported"] == 1502
    assert report(stack, "stats")["hits"] == 0
    assert list(tmp_path.iterdir()) == [bundle]

    with PrivateStack(tmp_path / "new node") as node:
        monkeypatch.setenv("STOKER_HOME", str(node.home))
        client().put("k/1", b"this node's own")
        imported = report(node, "import", bundle)
        assert (imported["imported"], imported["skipped"], imported["evicted"]) == (1501, 1, 0)
        node.kill("cache")
        found = dict(zip(values, client().get_many(list(values)), strict=True))
        assert [key for key in values if found[key].value != values[key]] == ["k/1"]
        [graph] = report(node, "ls", "fx/")["entries"]
        assert (graph["namespace"], graph["pinned"], graph["build_seconds"]) == ("team", True, 3)
        client("team").get("fx/b", fields=[("torch", "2.14")])
        assert report(node, "explain")["misses"][0]["nearest"] == "fx/a"


def test_a_bad_bundle_is_refused_whole_and_a_failed_export_keeps_the_old_one(stack, tmp_path):
    client().put_many([(f"k/{i}", os.urandom(5 << 20)) for i in range(4)])
    bundle = tmp_path / "bundle"
    stack.cli("cache", "export", bundle)
    whole = bundle.read_bytes()
    stack.cli("cache", "clear")

    for contents, why in [(whole[:-40], "cut short"), (b"", "not a bundle")]:
        bundle.write_bytes(contents)
        refusal = stack.cli("cache", "import", bundle, check=False)
        assert refusal.returncode == 1
        assert why in refusal.stderr
        assert str(bundle) in refusal.stderr
        assert keys(stack) == []

    bundle.write_bytes(whole)
    stack.cli("cache", "import", bundle, "--namespace", "moved")
    assert keys(stack) == [f"moved:k/{i}" for i in range(4)]
    stack.cli("down")
    failed = stack.cli("cache", "export", bundle, env={"STOKER_AUTOSTART": "0"}, check=False)
    assert failed.returncode == 1
    assert bundle.read_bytes() == whole
    assert list(tmp_path.iterdir()) == [bundle]


@pytest.mark.parametrize("command", ["export", "import"])
def test_a_bundle_must_be_a_plain_file(shared_stack, tmp_path, command):
    os.mkfifo(tmp_path / "pipe")
    refusal = shared_stack.cli("cache", command, tmp_path / "pipe", check=False)
    assert "not a plain file" in refusal.stderr
    assert (tmp_path / "pipe").is_fifo()
