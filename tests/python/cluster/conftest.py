import contextlib

import pytest
from support.hosts.network import Network
from support.stores.seaweed import Gate, Seaweed


@pytest.fixture
def network(tmp_path_factory):
    with contextlib.closing(Network(tmp_path_factory.mktemp("hosts"))) as network:
        yield network


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with contextlib.closing(Seaweed(tmp_path_factory.mktemp("seaweed"))) as seaweed:
        yield seaweed


@pytest.fixture
def gate(seaweed, monkeypatch, tmp_path):
    """SeaweedFS behind a proxy that can fail, as the only store that the AWS variables name."""
    with contextlib.closing(Gate(seaweed)) as gate:
        gate.become_the_account(monkeypatch, tmp_path)
        yield gate
