"""A daemon whose messages cannot be written, as when its log's disk is full."""

import subprocess

import pytest
from support.private_stack import BIN


@pytest.mark.parametrize(("flags", "status"), [([], 1), (["--no-such-flag"], 2)])
def test_a_daemon_that_cannot_start_still_exits_with_its_status(stack, flags, status):
    stack.cli("up")
    with open("/dev/full", "w") as full:
        command = [BIN / "stoker-stager", *flags]
        ended = subprocess.run(command, env=stack.env, stderr=full, timeout=60, check=False)
    assert ended.returncode == status
