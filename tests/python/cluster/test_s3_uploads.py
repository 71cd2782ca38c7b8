"""Objects on their way to SeaweedFS."""

import os
import subprocess

import pytest
from private_stack import REPOSITORY

MIB = 1 << 20


def upload(gate, contents, size=None):
    """Through one small buffer, as a save does that has no room for a slot."""
    size = len(contents) if size is None else size
    command = [REPOSITORY / "build/release/bin/upload-input", f"{gate.url}/object", str(size)]
    return subprocess.run(command, input=contents, capture_output=True, check=False)


def stored(gate):
    return gate.seaweed.get(f"{gate.prefix}/object")


@pytest.mark.parametrize("pieces", [[], [5], [8 * MIB], [8 * MIB, 8 * MIB, 1]], ids=str)
def test_each_piece_is_asked_for_once_though_its_request_is_repeated(gate, pieces):
    tries = {}
    gate.fault = lambda *request: next(tries.setdefault(request, iter([503])), None)
    contents = os.urandom(sum(pieces))
    result = upload(gate, contents)
    assert (result.returncode, list(map(int, result.stdout.split()))) == (0, pieces)
    assert stored(gate) == contents


def test_the_buffer_grows_only_to_keep_within_ten_thousand_parts(gate):
    assert int(upload(gate, b"", size=10_000 * 9 * MIB).stdout) == 9 * MIB


def test_an_error_of_the_source_is_returned_and_leaves_the_old_object_and_no_parts(gate):
    upload(gate, b"old")
    result = upload(gate, bytes(9 * MIB), size=20 * MIB)
    assert result.stderr == b"NotFound: the input has ended\n"
    assert stored(gate) == b"old"
    method, path = gate.served[-1]
    assert (method, "uploadId" in path) == ("DELETE", True)
