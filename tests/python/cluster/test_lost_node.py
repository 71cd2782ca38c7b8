"""The whole of it: a two-node torchrun job loses a node, and a fresh one takes its place."""

import json
import re

from support.private_stack import REPOSITORY, descendants, eventually
from support.programs import PROGRAMS
from support.programs.compiled_trainer import LOST_AT

TRAINER = PROGRAMS / "compiled_trainer.py"


def test_a_fresh_node_resumes_from_the_peers_memory_exactly_and_compiles_nothing(network, tmp_path):
    hub, first, second = (network.add(name) for name in ("hub", "first", "second"))
    hub.set_up()
    run = tmp_path / "run"

    def provision(node, peer):
        hub.allow(node, "read,write")
        peer.allow(node, "checkpoints")
        node.set_up(
            cache=f'upstream = "{hub.address("cache")}"',
            stager=f'peer = "{peer.address("stager")}"',
        )

    def launch(node):
        # The nodes share one host name, from which torchrun would learn their addresses.
        options = [f"--local-addr={node.ip}", f"--rdzv-conf=is_host={int(node is first)}"]
        with (tmp_path / f"{node.name}.log").open("w") as log:
            return node.start(
                REPOSITORY / "deploy/torchrun/train.sh",
                *options,
                TRAINER,
                tmp_path,
                env={"NODES": "2", "RANKS_PER_NODE": "1", "RENDEZVOUS": f"{first.ip}:29400"}
                | {"OMP_NUM_THREADS": "1"},
                stderr=log,
            )

    def newest_on(node):
        listing = json.loads(node.cli("checkpoint", "ls", run, "--json").stdout)["steps"]
        return [(step["step"], step["status"]) for step in listing[:1]]

    provision(first, second)
    provision(second, first)
    survivor, victim = launch(first), launch(second)
    eventually(lambda: len(list(tmp_path.glob("paused-*"))) == 2, seconds=400)
    eventually(lambda: newest_on(first) == [(LOST_AT, "staged")])
    assert not list(run.glob("step-*"))
    # A standby builds the kernels of its tiny graph, once for the cluster.
    for job in (survivor, victim):
        eventually(
            lambda job=job: [*descendants(job.pid).values()].count("stoker-standby") == 2, 200
        )
    builds = [node.metrics("compile")["stoker_compile_builds_total"] for node in (first, second)]
    assert sum(builds) > 0

    second.destroy()
    victim.wait()
    # The survivor writes the lost rank's part. Spoil it, so that only memory can serve.
    [part] = eventually(lambda: list(run.glob(f"step-{LOST_AT}/*-1.distcp")))
    part.write_bytes(bytes(part.stat().st_size))
    provision(fresh := network.add("fresh"), first)
    replacement = launch(fresh)
    assert [replacement.wait(300), survivor.wait(60)] == [0, 0]

    for rank, source in enumerate(["memory", "peer"]):
        uninterrupted = json.loads((tmp_path / f"uninterrupted-{rank}").read_text())
        resumed = json.loads((tmp_path / f"resumed-{rank}").read_text())
        assert resumed == {"step": LOST_AT, "source": source, "outcome": uninterrupted}
    assert fresh.metrics("compile")["stoker_compile_builds_total"] == 0
    assert first.metrics("compile")["stoker_compile_builds_total"] == builds[0]
    report = (tmp_path / "fresh.log").read_text()
    assert re.search(r"^stoker: graphs: [1-9]\d* hits, 0 misses$", report, re.M), report
    assert re.search(r"^stoker: kernels: [1-9]\d* hits, 0 built$", report, re.M), report
