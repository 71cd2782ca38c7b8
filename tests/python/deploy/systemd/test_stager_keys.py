"""Each user's stager has a key and an allow-list of its own."""

import pytest
from support.private_stack import eventually

PEER_DOWN = "stoker_stager_peer_down"


def key_of(machine, user):
    return machine.run("stoker", "keys", "show", "--stager", user=user).stdout.strip()


def set_up(machine, user, **settings):
    lines = [f"STOKER_STAGER_{name.upper()}={value}\n" for name, value in settings.items()]
    machine.write(f"/etc/stoker/stager-{user}.env", "".join(lines))
    machine.run("systemctl", "restart", f"stoker-stager@{user}")


@pytest.mark.parametrize("user", ["ann", "eve"])
def test_a_stager_listens_with_a_key_that_the_group_cannot_read(machine, user):
    set_up(machine, user, listen="127.0.0.1:0")
    key = key_of(machine, user)
    assert machine.status(user)["stager"]["address"].startswith(f"{key}@")
    assert key != machine.run("stoker", "keys", "show", "--system").stdout.strip()
    assert key != key_of(machine, "bob")
    read = ["cat", f"/var/lib/stoker/stager-{user}/identity"]
    assert machine.run(*read, user=user).stdout
    assert "Permission denied" in machine.run(*read, user="bob", check=False).stderr


def test_root_is_told_whose_key_to_ask_for(machine):
    refused = machine.run("stoker", "keys", "show", "--system", "--stager", check=False)
    assert "run this as the stager's user" in refused.stderr


def test_a_peer_lets_in_a_stager_by_that_stagers_key_and_not_by_its_hosts(machine):
    def bob_is_let_in():
        return not machine.metrics("stager", "bob")[PEER_DOWN]

    def bob_is_refused():
        set_up(machine, "bob", peer=f"{key_of(machine, 'ann')}@127.0.0.1:7472")
        run = machine.show("stoker-stager@bob", "InvocationID")
        log = ["journalctl", f"_SYSTEMD_INVOCATION_ID={run}"]
        return eventually(lambda: "does not list this key" in machine.run(*log).stdout)

    host, bob = (
        machine.run("stoker", "keys", "show", "--system").stdout.strip(),
        key_of(machine, "bob"),
    )
    set_up(machine, "ann", listen="127.0.0.1:7472")
    machine.run("stoker", "keys", "allow", "--system", host, "host", "checkpoints")
    machine.run("stoker", "keys", "allow", "--stager", bob, "bob", "checkpoints", user="eve")
    assert bob_is_refused()

    machine.run("stoker", "keys", "allow", "--stager", bob, "bob", "checkpoints", user="ann")
    eventually(bob_is_let_in)
    machine.run("stoker", "keys", "revoke", "--stager", "bob", user="ann")
    assert bob_is_refused()

    machine.run("stoker", "keys", "allow", "--system", bob, "bob", "checkpoints")
    eventually(bob_is_let_in)
