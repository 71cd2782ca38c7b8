import os
import signal
import uuid
from pathlib import Path

import pytest
from support.faults.faulty_storage import Storage
from support.host_abilities import require_root
from support.private_stack import PrivateStack, eventually
from support.stores.no_account import forget_account


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")


def pytest_configure():
    # A shell's background job ignores SIGINT, as would every process that a test sends it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def _stack_in(folder, patch):
    with PrivateStack(folder / "stoker hôme") as stack:
        patch.setenv("STOKER_HOME", str(stack.home))
        patch.setenv("PATH", stack.env["PATH"])
        yield stack


@pytest.fixture(scope="session", autouse=True)
def shared_stack(tmp_path_factory):
    """The stack of every test that asks for no other, so that none touches the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        forget_account(patch, tmp_path_factory.mktemp("account"))
        yield from _stack_in(tmp_path_factory.mktemp("shared"), patch)


@pytest.fixture
def stack(tmp_path_factory, monkeypatch):
    """A stack for this test alone, in STOKER_HOME. Its daemons start on demand."""
    # It shares the test's own patcher, since two could undo their changes in the wrong order.
    yield from _stack_in(tmp_path_factory.mktemp("stack"), monkeypatch)


@pytest.fixture
def storage(stack):
    """Gives `stack` a stager whose file system stalls or fails on request."""
    storage = Storage(stack)
    yield storage
    storage.crash()


@pytest.fixture
def limited(stack):
    """Returns the start of a command that runs in a new cgroup with that much memory."""
    require_root("make a cgroup")
    folder = f"stoker-test-{uuid.uuid4().hex}"
    version_1 = Path("/sys/fs/cgroup/memory")
    cgroup = (version_1 if version_1.is_dir() else Path("/sys/fs/cgroup")) / folder
    limit = cgroup / ("memory.limit_in_bytes" if version_1.is_dir() else "memory.max")
    if not os.access(cgroup.parent, os.W_OK):
        pytest.skip("this machine has no memory cgroup that the tests may write to")
    cgroup.mkdir()

    def start(mebibytes):
        if not limit.exists():
            pytest.skip("new cgroups have no memory controller here")
        limit.write_text(str(mebibytes << 20))
        return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup]

    yield start
    stack.cli("down")
    eventually(lambda: not (cgroup / "cgroup.procs").read_text())
    cgroup.rmdir()
