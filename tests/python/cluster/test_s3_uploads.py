"""Objects on their way to SeaweedFS."""

import os
import subprocess

import pytest
from support.private_stack import REPOSITORY
from support.stores.mock_store import serve_over_tls

MIB = 1 << 20


def upload(proxy, contents, size=None):
    """Through one small buffer, as a save does that has no room for a slot."""
    size = len(contents) if size is None else size
    command = [REPOSITORY / "build/release/bin/upload-input", f"{proxy.url}/object", str(size)]
    return subprocess.run(command, input=contents, capture_output=True, check=False)


def stored(proxy):
    return proxy.seaweed.get(f"{proxy.prefix}/object")


@pytest.mark.parametrize("pieces", [[], [5], [8 * MIB], [8 * MIB, 8 * MIB, 1]], ids=str)
def test_each_piece_is_asked_for_once_though_its_request_is_repeated(proxy, pieces):
    tries = {}
    proxy.fault = lambda *request: next(tries.setdefault(request, iter([503])), None)
    contents = os.urandom(sum(pieces))
    result = upload(proxy, contents)
    assert (result.returncode, list(map(int, result.stdout.split()))) == (0, pieces)
    assert stored(proxy) == contents


def test_the_buffer_grows_only_to_keep_within_ten_thousand_parts(proxy):
    assert int(upload(proxy, b"", size=10_000 * 9 * MIB).stdout) == 9 * MIB


def test_an_error_of_the_source_is_returned_and_leaves_the_old_object_and_no_parts(proxy):
    upload(proxy, b"old")
    result = upload(proxy, bytes(9 * MIB), size=20 * MIB)
    assert result.stderr == b"NotFound: the input has ended\n"
    assert stored(proxy) == b"old"
    method, path = proxy.served[-1]
    assert (method, "uploadId" in path) == ("DELETE", True)


@pytest.mark.parametrize("size", [5, 9 * MIB], ids=["whole", "in parts"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_store_notices_a_flipped_bit_and_gets_the_upload_again(
    proxy, monkeypatch, tmp_path, scheme, size
):
    if scheme == "https":
        monkeypatch.setenv("AWS_CA_BUNDLE", serve_over_tls(proxy, tmp_path))
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint.replace("http", "https"))
    tries = {}
    proxy.fault = lambda verb, path: (
        next(tries.setdefault(path, iter(["flip a bit"])), None) if verb == "PUT" else None
    )
    contents = os.urandom(size)
    assert upload(proxy, contents).stderr == b""
    assert stored(proxy) == contents
