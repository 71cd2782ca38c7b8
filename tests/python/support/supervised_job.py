"""A `stoker run` that a test follows line by line, and disturbs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.private_stack import BIN, descendants, eventually
from support.programs import PROGRAMS

TRAINER = PROGRAMS / "supervised_trainer.py"
PYTHON = [sys.executable]


def torchrun(ranks, *options):
    where = options or ["--standalone", "--local-addr=127.0.0.1"]
    return [BIN / "torchrun", f"--nproc-per-node={ranks}", *where]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] == "Z"
    except OSError:
        return True


class SupervisedJob:
    """`options` are those of `stoker run`. `prefix` is a command that runs it."""

    def __init__(self, stack, options, command, *, cwd, env=None, prefix=(), **popen):
        folder = Path(tempfile.mkdtemp(prefix="output-", dir=stack.home))
        self._out, self._err = folder / "out", folder / "err"
        arguments = [*prefix, BIN / "stoker", "run", "--json", *options, "--", *command]
        with self._out.open("a") as out, self._err.open("a") as err:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                cwd=cwd,
                env=stack.env | {"OMP_NUM_THREADS": "1"} | (env or {}),
                stdout=out,
                stderr=err,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL} | popen,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.output, self.errors)

    @property
    def output(self):
        return self._out.read_text()

    @property
    def errors(self):
        return self._err.read_text()

    def lines(self, start):
        """The rest of each line of output that begins with `start`."""
        lines = self.output.split("\n")[:-1]
        return [line.removeprefix(start).strip() for line in lines if line.startswith(start)]

    def await_lines(self, start, count=1):
        def found():
            has_ended = self.process.poll() is not None
            lines = self.lines(start)
            assert len(lines) >= count or not has_ended, f"the job never printed {start!r}"
            return lines if len(lines) >= count else None

        return eventually(found, 120)

    def standbys(self):
        processes = descendants(self.process.pid)
        return [pid for pid, name in processes.items() if name == "stoker-standby"]

    def await_standbys(self, count=1):
        """Waits until that many have warmed up, and returns their pids."""
        return eventually(lambda: len(found := self.standbys()) >= count and found, 120)

    def signal(self, number):
        self.process.send_signal(number)

    def kill_rank(self, pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)

    def finish(self, status=0):
        """Waits for the job's end, and returns its closing report."""
        assert self.process.wait(150) == status
        return json.loads(self.errors.splitlines()[-1])


def causes(report):
    return [(attempt["cause"], attempt["rank"]) for attempt in report["attempts"]]
