import contextlib

import pytest
from support.faults.memory_cap import capped
from support.private_stack import PrivateStack
from support.stores.scripted_store import ScriptedStore


@pytest.fixture(scope="module")
def _capped_daemons(tmp_path_factory):
    with PrivateStack(tmp_path_factory.mktemp("capped")) as stack, contextlib.ExitStack() as caps:
        stack.cli("up")
        for daemon in stack.status().values():
            caps.enter_context(capped(daemon["pid"]))
        yield stack


@pytest.fixture
def capped_stack(_capped_daemons, monkeypatch):
    """Daemons with little memory to spare, which must outlive the test. So has this process."""
    monkeypatch.setenv("STOKER_HOME", str(_capped_daemons.home))
    monkeypatch.setenv("STOKER_AUTOSTART", "0")
    with capped():
        yield _capped_daemons
    assert all(daemon["healthy"] for daemon in _capped_daemons.status().values())


@pytest.fixture
def store(monkeypatch, tmp_path):
    """The only S3 endpoint and account that the test's commands know."""
    with ScriptedStore() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        (tmp_path / "credentials").write_text(
            "[default]\naws_access_key_id = ID\naws_secret_access_key = secret\n"
        )
        yield server
