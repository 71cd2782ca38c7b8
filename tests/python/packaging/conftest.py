import subprocess
import sys

import pytest
from support.hosts.virtual_environment import VirtualEnvironment
from support.private_stack import REPOSITORY


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """What scripts/package makes, once it has set up."""
    folder = tmp_path_factory.mktemp("packages") / "my dïst"
    subprocess.run([sys.executable, REPOSITORY / "scripts/package.py", "-o", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    (file,) = dist.glob("*.whl")
    return file


@pytest.fixture(scope="session")
def deb(dist):
    (file,) = dist.glob("*.deb")
    return file


@pytest.fixture(scope="session")
def wheel_venv(wheel, tmp_path_factory):
    venv = VirtualEnvironment(tmp_path_factory.mktemp("wheel") / "my vénv")
    venv.pip("install", "--no-index", wheel)
    return venv
