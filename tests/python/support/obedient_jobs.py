"""Jobs in processes of their own, which a test leads one expression at a time."""

import json
import subprocess
import sys

from support.programs import PROGRAMS


class ObedientJob:
    """`prefix` is a command that runs the job, such as `nsenter`. Leaving `with` kills it."""

    def __init__(self, env, prefix=()):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-W", "ignore", PROGRAMS / "obedient_job.py"],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self.answer() == "started"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def begin(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def answer(self):
        """The expression's value, None if JSON cannot hold that, or the text of a Stoker error."""
        return json.loads(self.process.stdout.readline())

    def __call__(self, expression):
        self.begin(expression)
        return self.answer()

    def kill(self):
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()
