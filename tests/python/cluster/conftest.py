import contextlib

import pytest
from support.hosts.network import Network
from support.stores.seaweed import FaultyProxy, Seaweed


@pytest.fixture
def network(tmp_path_factory):
    with contextlib.closing(Network(tmp_path_factory.mktemp("hosts"))) as network:
        yield network


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with contextlib.closing(Seaweed(tmp_path_factory.mktemp("seaweed"))) as seaweed:
        yield seaweed


@pytest.fixture
def proxy(seaweed, monkeypatch, tmp_path):
    """SeaweedFS behind a proxy that can fail, as the only store that the AWS variables name."""
    with FaultyProxy(seaweed) as proxy:
        proxy.use_as_only_store(monkeypatch, tmp_path)
        yield proxy
