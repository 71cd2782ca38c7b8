"""One job on two nodes, each under a `stoker run` of its own."""

import contextlib

import pytest
from support.supervised_job import TRAINER, SupervisedJob, causes, torchrun


@contextlib.contextmanager
def two_nodes(network, folder, *troubles, rendezvous="static"):
    nodes = [network.add("first"), network.add("second")]
    env = {"STOKER_MIN_HANG_TIMEOUT": "4", "PAUSE_SECONDS": "9"}
    with contextlib.ExitStack() as stack:
        jobs = []
        for number, node in enumerate(nodes):
            where = ["--nnodes=2", f"--node-rank={number}", f"--master-addr={nodes[0].ip}"]
            if rendezvous == "c10d":
                where = ["--nnodes=2", "--rdzv-backend=c10d", f"--local-addr={node.ip}"]
                where += [f"--rdzv-endpoint={nodes[0].ip}", f"--rdzv-conf=is_host={number == 0}"]
            command = [*torchrun(1, *where), TRAINER, 10, *troubles]
            job = SupervisedJob(
                node, ["--restarts=2"], command, cwd=folder, env=env, prefix=node.space.enter
            )
            jobs.append(stack.enter_context(job))
        yield jobs


def test_both_nodes_recover_from_a_hang_on_either(network, tmp_path):
    with two_nodes(network, tmp_path, "1:3:1:deadlock", "2:7:0:stop") as jobs:
        for job in jobs:
            assert causes(job.finish()) == [("hang", 1), ("hang", 0), ("finished", None)]
        assert len({line.split()[1] for job in jobs for line in job.lines("weights")}) == 1


@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.full)])
def test_a_node_waits_for_a_busy_rank_elsewhere_and_hears_of_its_death(network, tmp_path, rank):
    troubles = f"1:3:{rank}:evaluate", f"1:6:{rank}:die"
    with two_nodes(network, tmp_path, *troubles, rendezvous="c10d") as jobs:
        for job in jobs:
            assert causes(job.finish()) == [("signal", rank), ("finished", None)]
