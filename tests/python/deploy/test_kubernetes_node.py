"""What a kubelet does to a node's daemons, done to real ones in namespaces of their own."""

import contextlib
import json
import os
import subprocess
import time
import urllib.error
from pathlib import Path

import pytest
import yaml
from support.checkpoint.numbered_steps import restored, state_of
from support.obedient_jobs import ObedientJob
from support.private_stack import BIN, DAEMONS, REPOSITORY, eventually, http_get

import stoker

FOLDER = REPOSITORY / "deploy/kubernetes"
# This outlasts a client's two ordinary waits for a daemon, of 10 seconds each.
UPDATE_SECONDS = 22


def pod_in(file):
    (pod,) = [
        item["spec"]["template"]["spec"]
        for item in yaml.safe_load_all((FOLDER / file).read_text())
        if "template" in item.get("spec", {})
    ]
    return pod


class Node(contextlib.ExitStack):
    """A mount namespace with an empty /run/stoker, and 64 MiB for /var/lib/stoker."""

    def __init__(self, folder):
        super().__init__()
        script = """
            mount -t tmpfs none /run && mount -t tmpfs -o size=64m none /var/lib
            mkdir /run/stoker /var/lib/stoker && echo && read -r _"""
        command = ["unshare", "-Urm", "sh", "-ec", script]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder)
        assert holder.stdout.readline()
        self.root = Path(f"/proc/{holder.pid}/root")
        self.prefix = [
            "nsenter",
            f"--target={holder.pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
        ]
        self.env = {"PATH": f"{BIN}:/usr/bin:/bin", "HOME": str(folder)}

    def run(self, *command, **options):
        command = [*self.prefix, *command]
        return subprocess.run(command, env=self.env, capture_output=True, check=False, **options)

    def status(self, daemon):
        return json.loads(self.run("stoker", "status", "--json").stdout)["daemons"][daemon]

    def start(self, daemon):
        variables = {"STOKER_HOME": "/etc/stoker", "STOKER_COMPILE_ALLOW_UNCONFINED": "true"}
        # The empty config keeps out any that this host has in /etc/stoker.
        command = [*self.prefix, f"stoker-{daemon}", f"--config={os.devnull}"]
        process = self.enter_context(subprocess.Popen(command, env=self.env | variables))
        self.callback(process.kill)
        eventually(lambda: self.status(daemon)["metrics_url"])
        return process

    def job(self):
        return self.enter_context(ObedientJob(self.env, self.prefix))


@pytest.fixture
def node(tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode != 0:
        pytest.skip("user namespaces are refused here")
    with Node(tmp_path) as node:
        yield node


def test_a_full_volume_fails_no_probe_and_holds_up_no_training_pod(node):
    (wait_for_daemons,) = pod_in("job.yaml")["initContainers"]
    with pytest.raises(subprocess.TimeoutExpired):
        node.run(*wait_for_daemons["command"], timeout=0.5)
    processes = {daemon: node.start(daemon) for daemon in DAEMONS}
    ballast = (node.root / "var/lib/ballast").open("wb", buffering=0)
    with contextlib.suppress(OSError), ballast:
        while True:
            ballast.write(bytes(1 << 16))

    def page(daemon, path):
        try:
            return http_get(node.status(daemon)["metrics_url"].replace("/metrics", path))
        except urllib.error.HTTPError as refusal:
            return refusal.code

    containers = pod_in("daemonset.yaml")["containers"] + pod_in("statefulset.yaml")["containers"]
    for _ in ("as it fills", "after a restart"):
        eventually(lambda: page("cache", "/-/healthy") == 503)
        for container in containers:
            for probe in (value for key, value in container.items() if key.endswith("Probe")):
                assert page(container["name"], probe["httpGet"]["path"]) in ("live\n", "ready\n")
        assert node.run(*wait_for_daemons["command"], timeout=60).returncode == 0
        processes["cache"].terminate()
        processes["cache"].wait()
        processes["cache"] = node.start("cache")


@pytest.mark.parametrize("seconds", [0, pytest.param(UPDATE_SECONDS, marks=pytest.mark.full)])
def test_jobs_save_restore_and_close_across_a_rolling_update(node, tmp_path, seconds):
    stager = node.start("stager")
    saving, starting = node.job(), node.job()
    for name in ("ending", "saving", "restoring"):
        run = f"stoker.Checkpointer({str(tmp_path / name)!r}, storage_every=100)"
        assert saving(f"({name} := {run}).save(1, state_of(1))") is None
    starting(f"(c := stoker.Checkpointer({str(tmp_path / 'restoring')!r}))")
    assert saving("restoring.close()") is None
    stager.terminate()
    assert stager.wait() == 0

    # The stager stored this job's last step as it stopped, so the job need not wait for the next.
    assert saving("ending.close()") is None
    saving.begin("saving.save(2, state_of(2))")
    starting.begin("[restore(c), c.save(2, state_of(2)).wait()]")
    time.sleep(seconds)
    node.start("stager")

    assert (saving.answer(), starting.answer()) == (None, [1, None])
    assert saving("[restore(saving), saving.close()]") == [2, None]
    assert starting("c.close()") is None
    assert [restored(tmp_path / name) for name in ("ending", "saving", "restoring")] == [1, 2, 2]
    assert not list(tmp_path.glob(".local/**/*.lock"))


def test_a_nodes_daemon_makes_its_deleted_sockets_again_while_in_use(node, tmp_path):
    node.start("stager")
    job = node.job()
    run = f"stoker.Checkpointer({str(tmp_path / 'run')!r}, storage_every=100)"
    assert job(f"(c := {run}).save(1, state_of(1))") is None
    node.run("sh", "-c", "rm -r /run/stoker/stager-*")
    eventually(lambda: list(node.root.glob("run/stoker/stager-*/stager.side")))
    assert node.status("stager")["system"]
    assert job(f"restore({run})") == 1


@pytest.fixture
def lone_stager(stack, monkeypatch):
    """Starts a stager by hand, for jobs that may not start one."""
    monkeypatch.setenv("STOKER_AUTOSTART", "0")
    with contextlib.ExitStack() as stagers:

        def start():
            stager = stagers.enter_context(subprocess.Popen([BIN / "stoker-stager"]))
            stagers.callback(stager.kill)
            eventually(lambda: stack.status()["stager"]["healthy"])
            return stager

        yield start


@pytest.mark.filterwarnings("ignore:.*lock")
def test_polls_and_short_waits_return_while_the_stager_is_away(lone_stager, tmp_path):
    stager = lone_stager()
    with stoker.Checkpointer(tmp_path, storage_every=100) as checkpoints:
        save = checkpoints.save(1, state_of(1))
        stager.kill()
        stager.wait()
        assert not save.done()
        with pytest.raises(stoker.Timeout):
            save.wait(timeout=0.1)
        lone_stager()
    assert restored(tmp_path) == 1


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*lock")
def test_a_save_gives_up_on_a_stager_that_is_away_for_the_jobs_timeout(lone_stager, tmp_path):
    stager = lone_stager()
    with stoker.Checkpointer(tmp_path, timeout=11) as checkpoints:
        checkpoints.save(1, state_of(1)).wait()
        stager.terminate()
        stager.wait()
        with pytest.raises(stoker.Unavailable, match=r"no stoker-stager has run in .* for 11 s"):
            checkpoints.save(2, state_of(2))
        lone_stager()
        checkpoints.save(3, state_of(3))
    assert restored(tmp_path) == 3


@pytest.mark.full
def test_a_step_of_two_nodes_commits_once_the_updated_one_is_back(node, stack, tmp_path):
    stager = node.start("stager")
    group = f"'gloo', 'file://{tmp_path}/group', world_size=2"
    with ObedientJob(stack.env | {"GLOO_SOCKET_IFNAME": "lo"}) as elsewhere:
        node.env["GLOO_SOCKET_IFNAME"] = "lo"
        ranks = [elsewhere, node.job()]

        def begin(expression):
            for number, rank in enumerate(ranks):
                rank.begin(expression.replace("RANK", str(number)))

        for expression in (
            f"torch.distributed.init_process_group({group}, rank=RANK)",
            f"(c := stoker.Checkpointer({str(tmp_path / 'run')!r})).save(1, state_of(1)).wait()",
        ):
            begin(expression)
            assert [rank.answer() for rank in ranks] == [None, None]
        stager.terminate()
        stager.wait()
        begin("[c.save(2, state_of(2)).wait(), restore(c), c.close()]")
        time.sleep(UPDATE_SECONDS)
        node.start("stager")
        assert [rank.answer() for rank in ranks] == [[None, 2, None]] * 2
