"""A private stack of real daemons, driven through the installed command line."""

import json
import os
import select
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).parents[3]
DAEMONS = ["cache", "compile", "stager", "agent"]


def eventually(condition, seconds=60):
    """Polls the condition until it returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def descendants(pid):
    """The names of a process's living descendants, by pid."""
    processes = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            name, rest = stat.read_text().split("(", 1)[1].rsplit(")", 1)
        except (OSError, IndexError):
            continue
        processes[int(stat.parent.name)] = (int(rest.split()[1]), name)
    found, parents = {}, [pid]
    for parent in parents:
        children = {child: name for child, (up, name) in processes.items() if up == parent}
        found |= children
        parents += children
    return found


def http_get(url):
    """Fetches a page directly, whatever proxy the environment names."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        return page.read().decode()


def parse_metrics(page):
    """Returns each value by its series, such as 'stoker_cache_lookups_total{result="hit"}'."""
    pairs = (line.rsplit(" ", 1) for line in page.splitlines() if line and line[0] != "#")
    return {series: float(value) for series, value in pairs}


class PrivateStack:
    """The daemons of one STOKER_HOME. They start on demand, and stop when the `with` block ends."""

    def __init__(self, home):
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cli("down")

    @property
    def env(self):
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        # The long tests run without pytest, which would have set this variable.
        defaults = {"AWS_EC2_METADATA_DISABLED": "true"}
        return {**defaults, **os.environ, "STOKER_HOME": str(self.home), "PATH": path}

    def configure(self, text):
        (self.home / "stoker.toml").write_text(text)

    def run(self, *command, check=True, env=None, **options):
        """Runs a command against this stack; `env` adds to the environment."""
        result = subprocess.run(
            [str(part) for part in command],
            env={**self.env, **(env or {})},
            capture_output=True,
            text=True,
            check=False,
            **options,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def cli(self, *arguments, **options):
        return self.run(BIN / "stoker", *arguments, **options)

    def status(self):
        return json.loads(self.cli("status", "--json", check=False).stdout)["daemons"]

    def pid(self, daemon):
        return self.status()[daemon]["pid"]

    def kill(self, daemon):
        """Kills a daemon with SIGKILL, and waits until it is gone."""
        process = os.pidfd_open(self.pid(daemon))
        signal.pidfd_send_signal(process, signal.SIGKILL)
        select.select([process], [], [])
        os.close(process)

    def fetch(self, url):
        return http_get(url)

    def metrics(self, daemon):
        return parse_metrics(self.fetch(self.status()[daemon]["metrics_url"]))

    def log(self, daemon):
        return next(self.home.glob(f"hosts/*/log/{daemon}.log")).read_text()
