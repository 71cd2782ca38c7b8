"""A server that gives the answers which no real object store would."""

from support.stores.loopback_server import Handler, LoopbackServer, s3_error


def listing(keys=(), next_page=None):
    contents = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
    if next_page is not None:
        contents += "<IsTruncated>true</IsTruncated>"
        contents += f"<NextContinuationToken>{next_page}</NextContinuationToken>"
    return 200, f"<ListBucketResult>{contents}</ListBucketResult>".encode()


class ScriptedStore(LoopbackServer):
    """A store with no objects. A test sets `list` to give the status and body of each listing."""

    def __init__(self):
        super().__init__(_Handler)
        self.list = listing
        self.signature = None


class _Handler(Handler):
    def do_GET(self):
        self.server.signature = self.headers["Authorization"]
        missing = s3_error(404, "NoSuchKey")
        self.reply(*(self.server.list() if "list-type" in self.path else missing))
