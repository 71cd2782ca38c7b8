"""Debian's redis-server, on loopback, for as long as a benchmark needs it."""

import contextlib
import socket
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def redis_server() -> Iterator[int]:
    """Starts a server on a free port, and yields that port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            if not any("Ready to accept" in line for line in server.stdout):
                raise RuntimeError("redis-server did not start")
            yield port
        finally:
            server.terminate()


def as_remote_cache(port: int) -> dict[str, str]:
    """Returns the variables that point all of torch.compile's remote caches at that port."""
    return {
        "TORCHINDUCTOR_REDIS_URL": f"redis://127.0.0.1:{port}",
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "1",
        "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "1",
        "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "1",
    }
