"""Daemons to which the system refuses a thread, a descriptor or memory for a while."""

import contextlib
import json
import os
import resource
import shutil
import socket
import tempfile
import urllib.parse
from pathlib import Path

import pytest
from support.faults.memory_cap import MIB, capped
from support.private_stack import BIN, PrivateStack, eventually

import stoker
from stoker._native import cache

NOBODY = 65534


class UnprivilegedStack(PrivateStack):
    """Root is exempt from the limit on threads, so under root this stack is another user's. It has
    its own copy of the programs, which that user might not reach."""

    def __init__(self, folder):
        super().__init__(folder / "home")
        self.folder, self.become = folder, []
        (folder / "bin").mkdir()
        for program in BIN.glob("stoker*"):
            shutil.copy(program, folder / "bin")
        if os.geteuid() == 0:
            self.become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
            for path in (folder, self.home):
                os.chown(path, NOBODY, NOBODY)

    @property
    def env(self):
        folder = str(self.folder)
        return super().env | {
            "PATH": f"{folder}/bin:/usr/bin:/bin",
            "HOME": folder,
            "TMPDIR": folder,
        }

    def run(self, *command, **options):
        return super().run(*self.become, *command, cwd=self.folder, **options)

    def cli(self, *arguments, **options):
        return self.run(self.folder / "bin/stoker", *arguments, **options)

    @contextlib.contextmanager
    def refusing_threads(self, pid):
        usual, _ = resource.getrlimit(resource.RLIMIT_NPROC)
        self.run("prlimit", f"--pid={pid}", "--nproc=1:")
        try:
            yield
        finally:
            self.run("prlimit", f"--pid={pid}", f"--nproc={usual}:", check=False)

    def build(self, value):
        """Where a new source was built."""
        (self.folder / "k.cpp").write_text(f'extern "C" int value() {{ return {value}; }}')
        (self.folder / "k.cpp").chmod(0o644)
        built = self.cli("build", "k.cpp", "--target=cpu", "-o", "k.so", "--json")
        return json.loads(built.stdout)["origin"]


@pytest.fixture
def unprivileged():
    with tempfile.TemporaryDirectory() as folder, UnprivilegedStack(Path(folder)) as stack:
        yield stack


def test_a_pool_that_gets_no_thread_hands_the_job_back_and_takes_the_next(unprivileged):
    assert unprivileged.build(1) == "pool"
    pool = unprivileged.pid("compile")
    with unprivileged.refusing_threads(pool):
        assert unprivileged.build(2) == "local"
    assert "cannot start a thread" in unprivileged.log("compile")
    assert unprivileged.build(3) == "pool"
    assert unprivileged.pid("compile") == pool


def test_a_cache_that_gets_no_thread_reaches_its_upstream_later(unprivileged, stack):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    stack.configure(f'[cache]\nlisten = "{address}"\n')
    stack.cli("keys", "allow", unprivileged.cli("keys", "show").stdout.strip(), "node", "read")
    upstream = f"{stack.cli('keys', 'show').stdout.strip()}@{address}"
    unprivileged.cli("up", env={"STOKER_CACHE_UPSTREAM": upstream})
    daemon = unprivileged.pid("cache")

    def has_upstream():
        return not unprivileged.metrics("cache")['stoker_cache_tier_down{tier="upstream"}']

    with unprivileged.refusing_threads(daemon):
        # The cache tries its upstream each second, with new threads each time.
        eventually(lambda: "cannot start a thread" in unprivileged.log("cache"))
    stack.cli("up")
    eventually(has_upstream)
    assert unprivileged.pid("cache") == daemon


def test_a_daemon_that_gets_no_thread_still_stops_in_good_order(unprivileged):
    unprivileged.cli("up")
    with contextlib.ExitStack() as limits:
        for daemon in unprivileged.status().values():
            limits.enter_context(unprivileged.refusing_threads(daemon["pid"]))
        unprivileged.cli("down")
    for daemon in ("cache", "compile", "stager", "agent"):
        assert unprivileged.log(daemon).endswith("stopped\n")


def test_a_cache_that_gets_no_memory_fails_the_request_and_serves_the_next(stack):
    client = cache.Client(timeout=60)
    client.put("k/small", b"value")
    daemon, value, refusals = stack.pid("cache"), os.urandom(20 * MIB), 0
    # With more to spare, a later of the value's several copies is the one that is refused.
    for spare in range(4, 400, 8):
        with capped(daemon, spare * MIB), contextlib.suppress(stoker.OutOfMemory):
            client.put("k/large", value)
            break
        refusals += 1
        assert client.get("k/small").value == b"value"
    assert refusals > 2
    assert client.get("k/large").value == value
    assert stack.pid("cache") == daemon


def processor_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_a_scrape_that_finds_no_descriptor_waits_without_spinning(stack):
    stack.cli("up")
    daemon = stack.status()["compile"]
    site = urllib.parse.urlsplit(daemon["metrics_url"])
    limits = resource.prlimit(daemon["pid"], resource.RLIMIT_NOFILE)
    resource.prlimit(daemon["pid"], resource.RLIMIT_NOFILE, (3, limits[1]))
    before = processor_seconds(daemon["pid"])
    with socket.create_connection((site.hostname, site.port), timeout=1) as scrape:
        scrape.sendall(b"GET /-/ready HTTP/1.0\r\n\r\n")
        with pytest.raises(TimeoutError):
            scrape.recv(100)
        used = processor_seconds(daemon["pid"]) - before
        resource.prlimit(daemon["pid"], resource.RLIMIT_NOFILE, limits)
        scrape.settimeout(60)
        assert scrape.recv(100).startswith(b"HTTP/1.1 200")
    assert used < 0.1
