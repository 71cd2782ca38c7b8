import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.private_stack import eventually


def test_keys_are_made_allowed_listed_and_revoked(stack):
    key = stack.cli("keys", "show").stdout.strip()
    assert stack.cli("keys", "show").stdout.strip() == key
    assert stat.S_IMODE((stack.home / "identity").stat().st_mode) == 0o600

    (stack.home / "allowed_keys").write_text("# the test cluster\n")
    stack.cli("keys", "allow", key, "node7", "run")
    stack.cli("keys", "allow", key.upper(), "node7", "Run,build")
    assert json.loads(stack.cli("keys", "ls", "--json").stdout) == [
        {"key": key, "name": "node7", "rights": ["run", "build"]}
    ]
    refused = stack.cli("keys", "allow", key, "node7", "admin", check=False)
    assert (refused.returncode, '"admin" is not' in refused.stderr) == (1, True)

    stack.configure('[agent]\nlisten = "127.0.0.1:0"\n')
    stack.cli("up")
    assert stack.status()["agent"]["address"].startswith(f"{key}@127.0.0.1:")
    assert stack.status()["cache"]["address"] is None
    stack.cli("keys", "revoke", "node7")
    eventually(lambda: "reloaded" in stack.log("agent"))
    assert (stack.home / "allowed_keys").read_text() == "# the test cluster\n"


def test_keys_allowed_at_the_same_time_are_all_kept(stack):
    keys = [f"{number:064x}" for number in range(12)]
    with ThreadPoolExecutor(len(keys)) as pool:
        list(pool.map(lambda key: stack.cli("keys", "allow", key, "node", "run"), keys))
    assert [entry["key"] for entry in json.loads(stack.cli("keys", "ls", "--json").stdout)] == keys


def test_a_daemon_listens_on_its_hosts_name(stack):
    stack.configure('[cache]\nlisten = "localhost:0"\n')
    stack.cli("up")
    assert "@127.0.0.1:" in stack.status()["cache"]["address"]


@pytest.mark.parametrize(
    ("grant", "reaches_checkpoints"),
    [
        ("checkpoints", True),
        ("read,write checkpoints", True),
        ("read,write team,checkpoints", True),
        ("read checkpoints", False),
        ("read,write team", False),
        ("read,write,build,run", False),
    ],
)
def test_only_a_line_that_names_checkpoints_has_that_right(stack, grant, reaches_checkpoints):
    (stack.home / "allowed_keys").write_text(f"{'1' * 64} node {grant}\n")
    [entry] = json.loads(stack.cli("keys", "ls", "--json").stdout)
    assert ("checkpoints" in entry["rights"]) == reaches_checkpoints


def test_a_private_stager_has_its_stacks_keys(stack):
    key = stack.cli("keys", "show", "--stager").stdout.strip()
    assert stack.cli("keys", "show").stdout.strip() == key
    stack.cli("keys", "allow", "--stager", key, "node1", "checkpoints")
    assert stack.cli("keys", "ls").stdout == f"{key} node1 checkpoints\n"
