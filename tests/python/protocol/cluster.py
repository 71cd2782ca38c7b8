"""What outlives an example: two nodes, a mock S3 and the process that jobs are forked from."""

import collections
import contextlib
import os
import tempfile
from pathlib import Path

from support.faults import failing_disk

from .failing_s3 import FailingS3
from .jobs import Launcher
from .stagers import Node


class Cluster(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.operations = collections.Counter()
        self.situations = collections.Counter()
        self.failures = []

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            self._start(undo)
            self.push(undo.pop_all())
        return self

    def _start(self, undo):
        temporary = tempfile.TemporaryDirectory(prefix="stoker-protocol-", dir="/dev/shm")
        self.folder = Path(undo.enter_context(temporary))
        # Only what is beneath this folder meets the failing disk.
        self.runs = self.folder / "runs"
        self.runs.mkdir()
        self.s3 = undo.enter_context(FailingS3())
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "OMP_NUM_THREADS": "1",
            "STOKER_AUTOSTART": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.s3.endpoint,
            "AWS_ACCESS_KEY_ID": "mock",
            "AWS_SECRET_ACCESS_KEY": "mock",
        }
        library = failing_disk.build_library(self.folder)
        orders = self.folder / "orders"
        self.launcher = Launcher(
            environment | failing_disk.environment(library, self.runs, orders),
            undo.enter_context(open(self.folder / "jobs.log", "w")),  # noqa: SIM115
        )
        undo.callback(self.launcher.close)
        self.jobs_disk = failing_disk.FailingDisk(orders)
        self.nodes = []
        for name in ("node-0", "node-1"):
            self.nodes.append(Node(self.folder / name, environment, library, self.runs))
            undo.callback(self.nodes[-1].kill)

    def credentials(self):
        return {"AWS_SESSION_TOKEN": str(self.s3.token)}
