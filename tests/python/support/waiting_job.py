"""Jobs under `stoker run` that stay live until a test lets them end."""

import contextlib
import json
import socket
import subprocess

from support.private_stack import BIN, eventually

#: It says that it is up, and then exits with each status that it is told, one for each attempt.
WAIT = ["sh", "-c", "echo up; read -r status; exit ${status:-0}"]


@contextlib.contextmanager
def waiting_job(stack, *options, command=WAIT):
    """Yields the process of `stoker run`, once it is listed and its command has printed a line."""
    with subprocess.Popen(
        [BIN / "stoker", "run", *options, "--", *command],
        env=stack.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as job:
        assert job.stdout.readline()
        eventually(lambda: job.pid in (listed["pid"] for listed in listed_jobs(stack)))
        yield job


def tell(job, line):
    """Sends the command a line, and returns the next that it prints."""
    print(line, file=job.stdin, flush=True)
    return job.stdout.readline()


def listed_jobs(stack):
    return json.loads(stack.cli("jobs", "--json").stdout)["jobs"]


def choose_metrics_addresses(stack):
    """Gives the cache and the stager addresses of the test's choice, on which they name jobs."""
    with socket.socket() as cache, socket.socket() as stager:
        sections = []
        for daemon, free in {"cache": cache, "stager": stager}.items():
            free.bind(("127.0.0.1", 0))
            sections.append(f'[{daemon}]\nmetrics_address = "127.0.0.1:{free.getsockname()[1]}"\n')
    stack.configure("".join(sections))
