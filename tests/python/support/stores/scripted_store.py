"""A server that gives the answers which no real object store would."""

import http.server
import threading


def listing(keys=(), next_page=None):
    contents = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
    if next_page is not None:
        contents += "<IsTruncated>true</IsTruncated>"
        contents += f"<NextContinuationToken>{next_page}</NextContinuationToken>"
    return 200, f"<ListBucketResult>{contents}</ListBucketResult>".encode()


class ScriptedStore(http.server.ThreadingHTTPServer):
    """`list()` gives the status and body for each page of a listing. It has no objects."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.list = listing
        self.signature = None
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def handle_error(self, *_):
        """Clients hang up on it, as they should."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.signature = self.headers["Authorization"]
        missing = 404, b"<Error><Code>NoSuchKey</Code></Error>"
        status, body = self.server.list() if "list-type" in self.path else missing
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
