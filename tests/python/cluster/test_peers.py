"""Stagers that keep each other's snapshots, on hosts of their own."""

import contextlib
import json
import shutil
import time

import pytest
import torch
from support.private_stack import eventually

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*lock")

PEER_DOWN = "stoker_stager_peer_down"
SENT = "stoker_stager_replicated_bytes_total"


def state_of(step, mebibytes=3):
    generator = torch.Generator().manual_seed(step)
    return {"weights": torch.rand(mebibytes << 18, generator=generator), "step": step}


@pytest.fixture
def peer(network):
    node = network.add("peer")
    node.set_up()
    return node


@pytest.fixture
def join(network, peer):
    def join(name, rights="checkpoints", settings=""):
        node = network.add(name)
        peer.allow(node, rights)
        node.set_up(stager=f'peer = "{peer.address("stager")}"\n{settings}')
        return node

    return join


@pytest.fixture
def run(tmp_path):
    return tmp_path / "shared run"


@pytest.fixture
def trainer(run):
    """Opens a checkpointer on a node, which may not survive it."""
    opened = []

    def on(node):
        with node.as_home():
            opened.append(stoker.Checkpointer(run, storage_every=1000))
        return opened[-1]

    yield on
    for checkpoints in opened:
        with contextlib.suppress(stoker.Error):
            checkpoints.close()


def in_memory(node, run):
    steps = json.loads(node.cli("checkpoint", "ls", run, "--json").stdout)["steps"]
    return [step["step"] for step in steps if step["in_memory"]]


def restore_on(node, run, mebibytes=3):
    state = state_of(0, mebibytes)
    with node.as_home(), stoker.Checkpointer(run) as checkpoints:
        step = checkpoints.restore(state)
    if step is not None:
        assert state["step"] == step
        assert torch.equal(state["weights"], state_of(step, mebibytes)["weights"])
    return step, checkpoints.restored_from


def test_a_replacement_restores_what_only_the_peer_had_and_the_step_commits(
    peer, join, trainer, run
):
    checkpoints = trainer(lost := join("lost"))
    for step in range(1, 6):
        checkpoints.save(step, state_of(step, 20))
    eventually(lambda: 5 in in_memory(peer, run))
    assert not (run / "step-5").exists()
    lost.destroy()
    assert restore_on(join("fresh"), run, 20) == (5, "peer")
    peer.kill("stager")
    peer.cli("up")
    assert restore_on(peer, run, 20) == (5, "storage")


def test_a_copy_cut_short_leaves_the_step_before(peer, join, trainer, run):
    checkpoints = trainer(lost := join("lost", settings='peer_rate = "1 MiB"'))
    checkpoints.save(1, state_of(1))
    eventually(lambda: in_memory(peer, run) == [1])
    whole = lost.metrics("stager")[SENT]
    checkpoints.save(2, state_of(2))
    eventually(lambda: lost.metrics("stager")[SENT] > whole)
    lost.destroy()
    assert restore_on(join("fresh"), run) == (1, "peer")


def test_copies_keep_to_their_rate(peer, join, trainer, run):
    checkpoints = trainer(node := join("node", settings='peer_rate = "1 MiB"'))
    began = time.monotonic()
    checkpoints.save(1, state_of(1))
    while not in_memory(peer, run):
        sent = node.metrics("stager")[SENT]
        assert sent <= (time.monotonic() - began + 0.1) * (1 << 20)
    assert node.metrics("stager")[SENT] >= 3 << 20


def test_saves_outrun_a_slow_peer_which_ends_up_with_the_newest(peer, join, trainer, run):
    checkpoints = trainer(node := join("node"))
    peer.slow_down("8mbit")
    for step in range(1, 40):
        checkpoints.save(step, state_of(step))
    assert node.metrics("stager")['stoker_stager_replicas_total{result="sent"}'] < 10
    eventually(lambda: 39 in in_memory(peer, run))
    node.destroy()
    assert restore_on(peer, run) == (39, "memory")


def test_saves_go_on_through_a_partition_which_shows_and_heals(peer, join, trainer, run):
    checkpoints = trainer(node := join("node"))
    checkpoints.save(1, state_of(1))
    eventually(lambda: in_memory(peer, run) == [1])
    peer.cut_off()
    for step in range(2, 8):
        handle = checkpoints.save(step, state_of(step))
    eventually(lambda: node.metrics("stager")[PEER_DOWN])
    # The peer takes the node for lost, and writes what it holds.
    eventually((run / "step-1/stoker.json").exists)
    peer.reconnect()
    eventually(lambda: 7 in in_memory(peer, run))
    assert not node.metrics("stager")[PEER_DOWN]
    handle.wait()
    checkpoints.close()
    assert restore_on(node, run)[0] == 7


def test_a_restore_goes_on_without_a_dead_peer(peer, join, trainer, run):
    with trainer(node := join("node")) as checkpoints:
        checkpoints.save(1, state_of(1))
    peer.destroy()
    assert restore_on(node, run) == (1, "storage")


def test_a_restarted_or_new_peer_is_given_the_newest_step(network, peer, join, trainer, run):
    trainer(node := join("node")).save(1, state_of(1))
    eventually(lambda: in_memory(peer, run) == [1])
    peer.kill("stager")
    peer.cli("up")
    eventually(lambda: in_memory(peer, run) == [1])
    peer.destroy()
    (successor := network.add("successor")).allow(node, "checkpoints")
    successor.set_up()
    node.set_up(stager=f'peer = "{successor.address("stager")}"')
    eventually(lambda: in_memory(successor, run) == [1])


def test_a_new_run_never_resumes_a_deleted_one_from_the_peer(peer, join, trainer, run):
    trainer(lost := join("lost")).save(1, state_of(1))
    eventually(lambda: in_memory(peer, run) == [1])
    shutil.rmtree(run)
    lost.destroy()
    assert restore_on(join("fresh"), run) == (None, None)
    assert restore_on(peer, run) == (None, None)


def test_a_key_for_the_cache_leaves_nothing_with_the_peer(peer, join, trainer, run):
    trainer(node := join("node", rights="read,write")).save(1, state_of(1))
    eventually(lambda: "node may not use checkpoints" in node.log("stager"))
    assert node.metrics("stager")[PEER_DOWN]
    assert peer.metrics("stager")["stoker_stager_replica_bytes"] == 0
