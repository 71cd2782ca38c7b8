"""Simulated hosts, each a network namespace, joined by veth pairs to one bridge.

This machine's own network is not touched, and no privilege is needed beyond user namespaces.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stoker._native import cache
from support.host_abilities import TOOLS, require_network_namespaces
from support.private_stack import PrivateStack, eventually

PORTS = {"cache": 7470, "compile": 7471, "stager": 7472, "agent": 7473}
FETCH = """
import http.client, sys
page = http.client.HTTPConnection(sys.argv[1].split("/")[2])
page.request("GET", "/metrics")
sys.stdout.buffer.write(page.getresponse().read())
"""


class Namespace:
    def __init__(self, *maker):
        self.holder = subprocess.Popen(
            [*maker, "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.holder.stdout.readline(), "cannot make a network namespace"
        self.enter = ["nsenter", f"-t{self.holder.pid}", "-U", "-n", "--preserve-credentials"]
        self.identity = os.readlink(f"/proc/{self.holder.pid}/ns/net")

    def configure(self, *lines):
        script = ["sh", "-ec", "\n".join(lines)]
        subprocess.run([*self.enter, *script], env=TOOLS, check=True)

    def _kill_all(self):
        found = 0
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") == self.identity:
                    os.kill(int(process.name), signal.SIGKILL)
                    found += 1
        return found

    def close(self):
        if self.holder.returncode is None:
            # The namespace is held open meanwhile, so that no other namespace can be given its
            # number and have its processes killed by mistake.
            with open(f"/proc/{self.holder.pid}/ns/net"):
                eventually(lambda: not self._kill_all())
            self.holder.communicate()


class Node(PrivateStack):
    """A host. `disk` is all that it keeps locally: its home, and PyTorch's caches."""

    def __init__(self, network, name, number):
        self.disk = network.folder / name
        super().__init__(self.disk / "home")
        self.name, self.ip, self.switch = name, f"10.74.0.{number}", network.switch
        self.port = f"port{number}"
        self.space = Namespace(*self.switch.enter, "unshare", "--net")
        self.switch.configure(
            f"ip link add {self.port} type veth peer name eth0 netns {self.space.holder.pid}",
            f"ip link set {self.port} master switch up",
        )
        self.space.configure(
            f"ip address add {self.ip}/24 dev eth0", "ip link set eth0 up", "ip link set lo up"
        )
        (self.disk / "tmp").mkdir()
        self.key = self.cli("keys", "show").stdout.strip()

    @property
    def env(self):
        return super().env | {
            "TMPDIR": str(self.disk / "tmp"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.disk / "inductor"),
            "GLOO_SOCKET_IFNAME": "eth0",
        }

    def run(self, *command, **options):
        return super().run(*self.space.enter, *command, **options)

    def start(self, *command, env=None, **options):
        return subprocess.Popen(
            [*self.space.enter, *command], env=self.env | (env or {}), **options
        )

    def fetch(self, url):
        return self.run(sys.executable, "-IS", "-c", FETCH, url).stdout

    def address(self, daemon):
        return f"{self.key}@{self.ip}:{PORTS[daemon]}"

    def set_up(self, **sections):
        """Starts or reloads every daemon, listening, and with the config lines given for it."""
        self.configure(
            "".join(
                f'[{daemon}]\nlisten = "0.0.0.0:{port}"\n{sections.get(daemon, "")}\n'
                for daemon, port in PORTS.items()
            )
        )
        for state in self.status().values():
            if state["pid"]:
                os.kill(state["pid"], signal.SIGHUP)
        self.cli("up")

    def allow(self, other, *grant):
        self.cli("keys", "allow", other.key, other.name, *grant)

    @contextlib.contextmanager
    def as_home(self):
        """Clients made in this block use the node's daemons, through their local sockets."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STOKER_HOME", str(self.home))
            patch.setenv("STOKER_AUTOSTART", "0")
            yield

    def cache(self, **options):
        with self.as_home():
            return cache.Client(**{"timeout": 30} | options)

    def cut_off(self):
        """Silently drops the node's packets, as a failed cable would."""
        self.switch.configure(f"ip link set {self.port} nomaster")

    def reconnect(self):
        self.switch.configure(f"ip link set {self.port} master switch")

    def slow_down(self, rate):
        """Limits the rate at which the node receives."""
        self.switch.configure(
            f"tc qdisc replace dev {self.port} root tbf rate {rate} burst 128k latency 200ms"
        )

    def destroy(self):
        self.cut_off()
        self.space.close()
        shutil.rmtree(self.disk)


class Network:
    def __init__(self, folder):
        require_network_namespaces()
        self.folder, self.nodes = folder, []
        self.switch = Namespace("unshare", "--map-root-user", "--net")
        self.switch.configure("ip link add switch type bridge", "ip link set switch up")

    def add(self, name):
        self.nodes.append(Node(self, name, len(self.nodes) + 1))
        return self.nodes[-1]

    def close(self):
        for node in self.nodes:
            node.space.close()
        self.switch.close()
