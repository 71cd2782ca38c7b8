"""deploy/torchrun/train.sh on two nodes, each of which is a stack of its own on this host."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest
from support.private_stack import REPOSITORY, PrivateStack, eventually
from support.recipe_run import RecipeRun, paused_step_status

pytestmark = pytest.mark.full

RECIPE = REPOSITORY / "deploy/torchrun/train.sh"


@pytest.fixture
def nodes(stack, tmp_path_factory):
    with PrivateStack(tmp_path_factory.mktemp("other node")) as other:
        yield [stack, other]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def launched(nodes, run):
    env = run.env | {
        "NODES": "2",
        "RANKS_PER_NODE": "1",
        "RESTARTS": "1",
        "RENDEZVOUS": f"127.0.0.1:{free_port()}",
    }
    # torchrun numbers nodes in the order of their addresses.
    launchers = [
        subprocess.Popen(
            [RECIPE, f"--local-addr=127.0.0.{number}", *run.arguments], env=node.env | env
        )
        for number, node in enumerate(nodes, 1)
    ]
    try:
        yield launchers
    finally:
        for launcher in launchers:
            launcher.terminate()
        for launcher in launchers:
            launcher.wait()


def status_of_step(node, run):
    return paused_step_status(node.cli("checkpoint", "ls", run.checkpoints, "--json").stdout)


def test_a_killed_rank_restarts_both_nodes_at_the_newest_step(nodes, tmp_path):
    run = RecipeRun(tmp_path)
    with launched(nodes, run) as launchers:
        eventually(run.paused, seconds=120)
        os.kill(run.pid(rank=1), signal.SIGKILL)
        assert [launcher.wait(120) for launcher in launchers] == [0, 0]
    # Each node has its own share of the replicated weights in memory, and reads the other's.
    assert all(node.metrics("stager")["stoker_stager_parts_lent_total"] for node in nodes)
    run.assert_resumed_exactly("storage")


@pytest.mark.parametrize("loop", ["save", "steps"])
def test_sigterm_ends_the_job_and_its_newest_step_reaches_storage(nodes, tmp_path, loop):
    run = RecipeRun(tmp_path, loop)
    with launched(nodes, run) as launchers:
        eventually(run.paused, seconds=120)
        assert status_of_step(nodes[0], run) != "committed"
    assert all(launcher.returncode != 0 for launcher in launchers)
    for node in nodes:
        node.cli("down")
    assert status_of_step(nodes[0], run) == "committed"
    with launched(nodes, run) as launchers:
        assert [launcher.wait(120) for launcher in launchers] == [0, 0]
    run.assert_resumed_exactly("storage")


def test_one_node_needs_no_settings_and_compiles_through_stoker(stack):
    script = ["--no-python", "sh", "-c", 'echo "$WORLD_SIZE $CXX"']
    result = stack.run(RECIPE, "--nproc-per-node=1", "--local-addr=127.0.0.1", *script)
    assert result.stdout == "1 stoker-c++\n"


def test_several_nodes_with_no_rendezvous_are_refused(stack):
    result = stack.run(RECIPE, "train.py", env={"NODES": "2", "RENDEZVOUS": ""}, check=False)
    assert result.returncode == 2
    assert "set RENDEZVOUS" in result.stderr
