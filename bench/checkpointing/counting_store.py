"""Serves a folder on loopback as a read-only S3 bucket, and counts the requests."""

import contextlib
import http.server
import re
import threading
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

NAMES_PER_PAGE = 1000


class CountingStore(http.server.ThreadingHTTPServer):
    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.requests: list[str] = []


@contextlib.contextmanager
def serving(root: Path) -> Iterator[CountingStore]:
    with CountingStore(root) as store:
        threading.Thread(target=store.serve_forever).start()
        try:
            yield store
        finally:
            store.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: CountingStore

    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        path = self.server.root.joinpath(*urllib.parse.unquote(url.path).split("/")[2:])
        if "list-type" in query:
            self._list(query["prefix"], int(query.get("continuation-token", 0)))
        elif path.is_file():
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            contents = path.read_bytes()
            piece = contents[first : last + 1]
            self._reply(206, piece, f"bytes {first}-{first + len(piece) - 1}/{len(contents)}")
        else:
            self._reply(404, b"<Error><Code>NoSuchKey</Code></Error>")

    def _list(self, prefix: str, start: int) -> None:
        names = sorted(path.name for path in (self.server.root / prefix).glob("*"))
        end = start + NAMES_PER_PAGE
        page = "".join(f"<Contents><Key>{prefix}{n}</Key></Contents>" for n in names[start:end])
        if end < len(names):
            page += "<IsTruncated>true</IsTruncated>"
            page += f"<NextContinuationToken>{end}</NextContinuationToken>"
        self._reply(200, f"<ListBucketResult>{page}</ListBucketResult>".encode())

    def _reply(self, status: int, body: bytes, content_range: str | None = None) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"unchanging"')
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()
        self.wfile.write(body)
