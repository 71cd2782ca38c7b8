"""A real S3 store on loopback, and a proxy before it that records requests and injects faults."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import urllib.parse
import uuid

from support.host_abilities import require_programs
from support.private_stack import REPOSITORY, eventually
from support.stores.loopback_server import Handler, LoopbackServer, s3_error
from support.stores.mock_store import use_endpoint

WEED = REPOSITORY / "build/seaweedfs/bin/weed"
KEY_ID, SECRET = "AKIDSTOKER", "a/secret+with=signs"
READER_ID = "AKIDREADER"
BUCKET = "runs"


def free_ports(count):
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def exchange(port, method, path, body=None, headers=()):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        link.request(method, path, body, dict(headers))
        reply = link.getresponse()
        return reply, reply.read()


class Seaweed:
    """The store. Its methods use SeaweedFS's own API, and so do not depend on Stoker's S3 code."""

    def __init__(self, folder):
        require_programs(WEED, remedy="./scripts/setup --tests needs micromamba, mamba or conda")
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": may}
            for key, may in [(KEY_ID, ["Read", "Write", "List"]), (READER_ID, ["Read", "List"])]
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [f"{n}.port{g}" for n in ("master", "volume", "filer", "s3") for g in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        command = [WEED, "server", "-ip=127.0.0.1", "-dir=.", "-s3", "-s3.config=s3.json"]
        command += [f"-{name}={port}" for name, port in self.ports.items()]
        command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-volume.max=64"]
        command += ["-master.volumeSizeLimitMB=256", "-master.electionTimeout=1s"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        with (folder / "log").open("w") as log:
            self.server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            eventually(self._is_ready)
        except BaseException:
            self.close()
            raise

    def _is_ready(self):
        with contextlib.suppress(OSError, AssertionError):
            self.put("ready", os.urandom(4096))
            return exchange(self.ports["s3.port"], "GET", "/")

    def close(self):
        self.server.kill()
        self.server.wait()

    def _filer(self, method, key, body=None, query=""):
        path = urllib.parse.quote(f"/buckets/{BUCKET}/{key}") + query
        return exchange(
            self.ports["filer.port"], method, path, body, {"Accept": "application/json"}
        )

    def put(self, key, contents):
        assert self._filer("PUT", key, contents)[0].status == 201

    def get(self, key):
        reply, contents = self._filer("GET", key)
        return contents if reply.status == 200 else None

    def remove(self, key):
        self._filer("DELETE", key, query="?recursive=true")

    def keys(self, prefix):
        """Returns the key of every object under the prefix."""
        reply, listing = self._filer("GET", f"{prefix}/", query="?limit=100000")
        found = []
        for entry in (json.loads(listing)["Entries"] or []) if reply.status == 200 else []:
            key = entry["FullPath"].removeprefix(f"/buckets/{BUCKET}/")
            found += self.keys(key) if entry["Mode"] >> 31 else [key]
        return found


class FaultyProxy(LoopbackServer):
    """Relays requests to the store. A test sets `fault(method, path)`, which sees each first.

    That function may wait. It returns None to relay the request, or one of these:
    - a status, or a status and S3's name for an error, to answer with;
    - "hang up", to close the connection without relaying;
    - "lose the reply", to relay the request and then close the connection;
    - "flip a bit", to damage the request's body.
    """

    def __init__(self, seaweed):
        super().__init__(_Relay)
        self.seaweed, self.served = seaweed, []
        self.fault = lambda method, path: None
        self.prefix = f"{uuid.uuid4().hex[:8]}/an éxperiment+1"
        self.url = f"s3://{BUCKET}/{self.prefix}"

    def use_as_only_store(self, monkeypatch, folder):
        use_endpoint(monkeypatch, folder, self.endpoint, KEY_ID, SECRET)


class _Relay(Handler):
    def relay(self):
        body = self.read_body()
        fault = self.server.fault(self.command, self.path)
        if type(fault) is int:
            self.send_error(fault)
            return
        if isinstance(fault, tuple):
            self.reply(*s3_error(*fault))
            return
        if fault == "flip a bit":
            body, fault = body[:-1] + bytes([body[-1] ^ 1]), None
        if fault != "hang up":
            headers = [pair for pair in self.headers.items() if pair[0] != "Expect"]
            port = self.server.seaweed.ports["s3.port"]
            reply, contents = exchange(port, self.command, self.path, body, headers)
            self.server.served.append((self.command, urllib.parse.unquote(self.path)))
        if fault:
            self.close_connection = True
            return
        framing = ("Content-Length", "Transfer-Encoding")
        self.reply(reply.status, contents, [h for h in reply.getheaders() if h[0] not in framing])

    do_GET = do_PUT = do_POST = do_DELETE = relay
