import pytest
from support.hosts.machine import Machine


@pytest.fixture(scope="module")
def machine():
    """Set up as docs/operations.md says. Ann and Bob are in the group; Eve has only a stager."""
    with Machine() as machine:
        machine.run("systemd-sysusers", "stoker.conf")
        machine.run("systemd-tmpfiles", "--create", "stoker.conf")
        for user, groups in {"ann": "stoker", "bob": "stoker", "eve": ""}.items():
            machine.run("useradd", "--no-log-init", "-mU", f"--groups={groups}", user)
            machine.run("systemctl", "enable", f"stoker-stager@{user}")
        machine.run("systemctl", "enable", "--now", "stoker.target")
        yield machine
