"""Two ranks, each with a stager of its own, that share nothing but a bucket."""

import contextlib
import subprocess
import sys
import uuid

import pytest
from support.private_stack import PrivateStack, eventually
from support.programs import PROGRAMS

RANK = PROGRAMS / "interactive_rank.py"
OUTAGES = "stoker_stager_storage_outages"


class Job:
    def __init__(self, nodes, url):
        meeting = nodes[0].home / uuid.uuid4().hex
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.ranks = [
            subprocess.Popen([sys.executable, RANK, meeting, str(rank), url], env=node.env, **pipes)
            for rank, node in enumerate(nodes)
        ]

    def do(self, *orders):
        for order in orders:
            for rank in self.ranks:
                print(order, file=rank.stdin, flush=True)
            answers = [rank.stdout.readline().strip() for rank in self.ranks]
            assert all(answers), order
        return answers

    def close(self):
        for rank in self.ranks:
            if rank.returncode is None:
                rank.kill()
                rank.communicate()


@pytest.fixture
def nodes(proxy, tmp_path):
    with PrivateStack(tmp_path / "first") as first, PrivateStack(tmp_path / "second") as second:
        yield first, second
        proxy.fault = lambda *_: None


@pytest.fixture
def start(nodes, proxy):
    with contextlib.ExitStack() as jobs:
        yield lambda: jobs.enter_context(contextlib.closing(Job(nodes, proxy.url)))


def test_steps_that_one_node_had_to_skip_stop_no_later_write_of_the_other(proxy, start):
    job = start()
    job.do("save 1", "wait")
    proxy.fault = lambda _, path: path.endswith("-1.distcp") and 503
    job.do(*(f"save {step}" for step in range(2, 7)))
    proxy.fault = lambda *_: None
    job.do("save 7", "wait")
    job.close()
    assert start().do("restore") == ["7 [70]", "7 [71]"]


def test_a_restart_as_the_store_returns_resumes_from_the_last_step_of_the_outage(
    proxy, nodes, start
):
    job = start()
    job.do("save 1", "wait")
    proxy.fault = lambda *_: 503
    job.do("save 2", "save 3", "save 4")
    eventually(lambda: all(node.metrics("stager")[OUTAGES] for node in nodes))
    job.close()
    proxy.fault = lambda _, path: path.endswith("/probe") and 503
    assert start().do("restore") == ["4 [40]", "4 [41]"]


def test_a_peer_writes_a_lost_nodes_part_once_the_store_is_back(proxy, nodes, start):
    survivor, lost = nodes
    survivor.configure('[stager]\nlisten = "127.0.0.1:0"\n')
    survivor.cli("keys", "allow", lost.cli("keys", "show").stdout.strip(), "lost", "checkpoints")
    survivor.cli("up")
    lost.configure(f'[stager]\npeer = "{survivor.status()["stager"]["address"]}"\n')
    job = start()
    job.do("save 1", "wait")
    refused = []
    proxy.fault = lambda *request: refused.append(request) or 503
    job.do("save 2")
    eventually(lambda: lost.metrics("stager")['stoker_stager_replicas_total{result="sent"}'] == 2)
    lost.kill("stager")
    # Only the peer's write begins by reading the owner, so one such write has now failed for good.
    refused.clear()
    eventually(lambda: sum(path.endswith("/owner") for _, path in refused) > 20)
    proxy.fault = lambda *_: None
    eventually(lambda: proxy.seaweed.get(f"{proxy.prefix}/step-2/stoker.json"))
