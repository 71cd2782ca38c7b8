"""A small S3 store on loopback, in the test's own process, for injecting faults on any machine.

It checks Content-MD5 but no signature. `seaweed` runs a real store.
"""

import base64
import dataclasses
import email.message
import hashlib
import os
import re
import ssl
import subprocess
import threading
import urllib.parse
import uuid
from xml.sax.saxutils import escape

from support.stores.loopback_server import Handler, LoopbackServer, s3_error
from support.stores.no_account import forget_account


def serve_over_tls(server, folder):
    """Switches a server that has no client yet to TLS. Returns the path for AWS_CA_BUNDLE."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=store"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    return str(certificate)


def use_endpoint(monkeypatch, folder, endpoint, key_id="ID", secret="secret"):
    """Makes `endpoint` the only store that this process, and those that it starts, know of."""
    forget_account(monkeypatch, folder)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key_id)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)


@dataclasses.dataclass
class Request:
    method: str
    #: With its bucket in front, as in "bucket/run/step-1/stoker.json".
    key: str
    query: dict
    headers: email.message.Message
    body: bytes
    #: Whether the client took this server for its HTTP proxy.
    proxied: bool


class MockStore(LoopbackServer):
    """The store. A test sets `fault` to a function that sees each request first.

    That function may wait, or change the request's body. To refuse the request, it returns a status
    and S3's name for an error.
    """

    def __init__(self):
        super().__init__(_Handler)
        self.fault = lambda request: None
        self.requests, self.objects, self.uploads = [], {}, {}
        self.lock = threading.Lock()

    def answer(self, request):
        """Returns the status, the body and the headers of the reply."""
        if (digest := request.headers["Content-MD5"]) and (
            base64.b64decode(digest) != hashlib.md5(request.body).digest()
        ):
            return _error(400, "BadDigest")
        if "x-amz-copy-source" in request.headers:
            return self._copy(request)
        if "list-type" in request.query:
            return self._list(f"{request.key.rstrip('/')}/", request.query["prefix"])
        if "uploads" in request.query or "uploadId" in request.query:
            return self._multipart(request)
        return self._object(request)

    def _list(self, bucket, prefix):
        start = bucket + prefix
        names = {key[len(start) :].split("/")[0] for key in self.objects if key.startswith(start)}
        entries = [
            f"<Contents><Key>{escape(prefix + name)}</Key></Contents>"
            if start + name in self.objects
            else f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
            for name in sorted(names)
        ]
        return _result("ListBucket", "".join(entries))

    def _copy(self, request):
        source = urllib.parse.unquote(request.headers["x-amz-copy-source"]).removeprefix("/")
        if (contents := self.objects.get(source)) is None:
            return _error(404, "NoSuchKey")
        if "uploadId" in request.query:
            return _error(501, "NotImplemented")
        self.objects[request.key] = contents
        return _result("CopyObject", "")

    def _multipart(self, request):
        if "uploads" in request.query:
            self.uploads[upload := uuid.uuid4().hex] = {}
            return _result("InitiateMultipartUpload", f"<UploadId>{upload}</UploadId>")
        if (upload := request.query["uploadId"]) not in self.uploads:
            return _error(404, "NoSuchUpload")
        if request.method == "PUT":
            self.uploads[upload][int(request.query["partNumber"])] = request.body
            return 200, b"", _etag(request.body)
        parts = self.uploads.pop(upload)
        if request.method == "DELETE":
            return 204, b"", {}
        numbers = map(int, re.findall(rb"<PartNumber>(\d+)", request.body))
        self.objects[request.key] = b"".join(parts[number] for number in numbers)
        return _result("CompleteMultipartUpload", "")

    def _object(self, request):
        contents = self.objects.get(request.key)
        if request.method == "PUT":
            if contents is not None and request.headers["If-None-Match"]:
                return _error(412, "PreconditionFailed")
            self.objects[request.key] = request.body
            return 200, b"", _etag(request.body)
        if request.method == "DELETE":
            self.objects.pop(request.key, None)
            return 204, b"", {}
        if contents is None:
            return _error(404, "NoSuchKey")
        if not request.headers["Range"]:
            return 200, contents, _etag(contents)
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        if not (piece := contents[first : last + 1]):
            return _error(416, "InvalidRange")
        place = f"bytes {first}-{first + len(piece) - 1}/{len(contents)}"
        return 206, piece, _etag(contents) | {"Content-Range": place}


def _etag(contents):
    return {"ETag": f'"{hash(contents):x}"'}


def _result(name, inside):
    return 200, f"<{name}Result>{inside}</{name}Result>".encode(), {}


def _error(status, name):
    return *s3_error(status, name), {}


class _Handler(Handler):
    def serve(self):
        store, url = self.server, urllib.parse.urlsplit(self.path)
        request = Request(
            self.command,
            urllib.parse.unquote(url.path[1:]),
            dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True)),
            self.headers,
            self.read_body(),
            proxied=bool(url.netloc),
        )
        store.requests.append(request)
        fault = store.fault(request)
        with store.lock:
            status, body, headers = _error(*fault) if fault else store.answer(request)
        self.reply(status, body, headers.items())

    do_GET = do_PUT = do_POST = do_DELETE = serve
