import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.private_stack import BIN, eventually

import stoker
from stoker._native import cache

MISSES = 'stoker_cache_lookups_total{result="miss"}'


def stats(stack):
    return json.loads(stack.cli("cache", "stats", "--json").stdout)


def stored_in_a_file(stack, client, value):
    client.put("kernel/1", value)
    # Starting moves the log's values into a blob file.
    stack.kill("cache")
    stack.cli("cache", "stats")
    [file] = stack.home.glob("**/*.blob")
    return file


@pytest.mark.parametrize(
    "harm",
    [lambda old: b"", lambda old: old[: len(old) // 2], lambda old: b"invalid text\n" * 9000],
    ids=["empty", "half", "text"],
)
def test_a_ruined_entry_is_a_counted_miss_and_its_rebuild_repairs_it(stack, harm):
    client, value = cache.Client(timeout=60), os.urandom(100_000)
    file = stored_in_a_file(stack, client, value)
    file.write_bytes(harm(file.read_bytes()))

    lookup, lease = client.get_or_lease("kernel/1")
    assert lookup.outcome == cache.Outcome.MISS
    assert lease is not None
    metrics = stack.metrics("cache")
    assert (metrics[MISSES], metrics["stoker_cache_corrupt_entries_total"]) == (1, 1)
    assert "failed its digest" in stack.cli("cache", "explain").stdout
    client.put("kernel/1", value)
    assert client.get("kernel/1").value == value
    stack.cli("cache", "verify")


def test_verify_names_and_removes_a_damaged_entry(stack):
    client = cache.Client(timeout=60)
    client.put("kernel/small", b"intact")
    with stored_in_a_file(stack, client, os.urandom(100_000)).open("r+b") as file:
        file.seek(50_000)
        file.write(b"flipped")
    first = stack.cli("cache", "verify", "--json", check=False)
    assert first.returncode == 1
    assert json.loads(first.stdout) == {
        "checked": 2,
        "damaged": [{"namespace": "default", "key": "kernel/1"}],
    }
    assert "checked 1 entry, 0 damaged" in stack.cli("cache", "verify").stdout


def test_eight_processes_publishing_one_key_all_get_one_whole_artifact(stack):
    program = """
import hashlib, os
from stoker._native import cache
winner = cache.Client(timeout=60).put("kernel/1", os.urandom(2 << 20))
print(len(winner), hashlib.sha256(winner).hexdigest())
"""
    command = [sys.executable, "-c", program]
    publishers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    [result] = {publisher.communicate()[0] for publisher in publishers}
    assert result.startswith(f"{2 << 20} ")


def test_a_stopped_cache_times_out_one_process_and_not_the_next(stack):
    program = "from stoker._native import cache; print(cache.Client().get('k/1').outcome.name)"
    stack.cli("cache", "stats")
    daemon = stack.pid("cache")
    os.kill(daemon, signal.SIGSTOP)
    outcomes = [stack.run(sys.executable, "-c", program).stdout.strip() for _ in range(5)]
    os.kill(daemon, signal.SIGCONT)
    assert outcomes == ["TIMEOUT"] + ["ERROR"] * 4


def test_ctrl_c_ends_a_wait_for_a_lease(stack):
    _, lease = cache.Client(timeout=60).get_or_lease("k/1")
    program = """
import signal
from stoker._native import cache
signal.signal(signal.SIGINT, signal.default_int_handler)
cache.Client(timeout=60).get_or_lease("k/1")
"""
    with lease, subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as waiter:
        eventually(lambda: stats(stack)["lease_waiters"] == 1)
        waiter.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in waiter.communicate(timeout=30)[1]


def test_a_second_daemon_is_refused_until_the_first_is_dead(stack):
    client = cache.Client(timeout=60)
    client.put("k/1", b"v")
    first = stack.pid("cache")
    second = stack.run(BIN / "stoker-cache", check=False, timeout=60)
    assert second.returncode == 1
    assert str(first) in second.stderr
    assert client.get("k/1").value == b"v"

    stack.kill("cache")
    assert client.get("k/1").value == b"v"
    assert stack.pid("cache") != first


def test_a_reload_changes_the_cap_and_a_tiny_one_is_refused(stack):
    cache.Client(timeout=60).put_many([(f"k/{i}", os.urandom(1 << 20)) for i in range(30)])
    stack.configure('[cache]\nsize_cap = "16 MiB"\n')
    os.kill(stack.pid("cache"), signal.SIGHUP)
    eventually(lambda: stats(stack)["disk_bytes"] < 16 << 20)

    stack.configure('[cache]\nsize_cap = "1 MiB"\n')
    refusal = stack.run(BIN / "stoker-cache", "--check-config", check=False)
    assert refusal.returncode != 0
    assert "size_cap" in refusal.stderr
    assert "16" in refusal.stderr


@pytest.fixture
def small_volume(stack, tmp_path):
    """Runs the stack's cache on a 64 MiB file system, and gives a path to that."""
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode != 0:
        pytest.skip("user namespaces are refused here")
    script = 'mount -t tmpfs -o size=64m none "$1" && exec stoker-cache --directory "$1/cache"'
    command = ["unshare", "-Urm", "sh", "-c", script, "-", tmp_path]
    with subprocess.Popen(command, env=stack.env) as daemon:
        try:
            eventually(lambda: stack.status()["cache"]["healthy"])
            yield Path(f"/proc/{daemon.pid}/root{tmp_path}")
            assert daemon.poll() is None
        finally:
            daemon.kill()


def fill(volume):
    with contextlib.suppress(OSError), (volume / "ballast").open("ab", buffering=0) as ballast:
        while True:
            ballast.write(bytes(1 << 16))


def test_a_full_volume_keeps_old_values_and_writes_resume(stack, small_volume):
    client = cache.Client(timeout=60)
    values = {}
    (small_volume / "ballast").write_bytes(bytes(40 << 20))
    with pytest.raises(stoker.StorageError, match="free some space"):
        for i in range(100):
            values[f"k/{i}"] = client.put(f"k/{i}", os.urandom(1 << 20))
    assert len(values) > 10

    # With not a byte left, RocksDB's own writes fail too.
    fill(small_volume)
    assert "No space left" in stack.cli("cache", "clear", "k/0", check=False).stderr
    del values["k/0"]
    eventually(lambda: not stack.status()["cache"]["healthy"])
    assert [hit.value for hit in client.get_many(list(values))] == list(values.values())
    assert client.get_or_lease("k/new")[1] is None

    (small_volume / "ballast").unlink()
    values["k/new"] = client.put("k/new", os.urandom(1 << 20))
    assert [hit.value for hit in client.get_many(list(values))] == list(values.values())
    eventually(lambda: stack.status()["cache"]["healthy"])


def test_clear_makes_room_on_a_volume_with_none(stack, small_volume):
    client = cache.Client(timeout=60)
    client.put_many([(f"k/{i}", os.urandom(1 << 20)) for i in range(10)])
    fill(small_volume)
    stack.cli("cache", "clear")
    client.put("k/new", b"v")
    assert stats(stack)["entries"] == 1
