"""The HTTP plumbing that the tests' object stores share."""

import http.server
import threading


class LoopbackServer(http.server.ThreadingHTTPServer):
    """Serves on a free port of 127.0.0.1, from a thread, for the length of a `with` block."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Prints nothing, since clients are expected to hang up on a store that misbehaves."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def s3_error(status, name):
    """Returns the status and the body with which S3 reports an error such as "NoSuchKey"."""
    return status, f"<Error><Code>{name}</Code></Error>".encode()
