"""The file in which a run's processes note their compiles."""

import json
import os
import sys

import pytest

WRITERS = {
    "c++": ["stoker-c++", "-fsyntax-only", "-xc++", os.devnull],
    "python": [
        sys.executable,
        "-c",
        "from stoker._compile.run_log import record; record(kind='cxx', result='passed')",
    ],
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_line_reaches_the_runs_report(shared_stack, writer):
    result = shared_stack.cli("run", "--json", "--", *WRITERS[writer])
    assert json.loads(result.stderr.splitlines()[-1])["kernels"]["not_cacheable"] == 1


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("stranger", ["file", "other run", "pipe with no reader"])
def test_another_process_at_the_runs_path_is_left_alone(shared_stack, tmp_path, writer, stranger):
    """As on another node, where the same pid and descriptor are someone else's."""
    if stranger == "file":
        descriptor = os.open(tmp_path / "thesis", os.O_RDWR | os.O_CREAT)
    elif stranger == "other run":
        descriptor = os.memfd_create(f"stoker-run-log-{'0' * 32}")
    else:
        os.mkfifo(tmp_path / "pipe")
        descriptor = os.open(tmp_path / "pipe", os.O_PATH)
    try:
        misled = f"STOKER_RUN_LOG=/proc/{os.getpid()}/fd/{descriptor}"
        shared_stack.cli("run", "--", "env", misled, *WRITERS[writer], timeout=60)
        assert os.fstat(descriptor).st_size == 0
    finally:
        os.close(descriptor)
