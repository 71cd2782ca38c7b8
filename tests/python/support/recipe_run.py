"""The folder of one run of pausing_trainer.py on two ranks, and what the run leaves in it."""

import json

from support.programs import PROGRAMS, WITH_SUPPORT

RANKS = 2
PAUSED_STEP = 4
STEPS = 8


class RecipeRun:
    def __init__(self, parent, loop="save"):
        self.loop = loop
        self.folder = parent / "a run's données"
        self.folder.mkdir()
        self.checkpoints = self.folder / "checkpoints"
        self.arguments = [PROGRAMS / "pausing_trainer.py", self.folder, loop]
        self.env = {
            **WITH_SUPPORT,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }

    def paused(self):
        return all((self.folder / f"paused-{rank}").exists() for rank in range(RANKS))

    def pid(self, rank):
        return int((self.folder / f"paused-{rank}").read_text())

    def assert_resumed_exactly(self, source):
        for rank in range(RANKS):
            report = json.loads((self.folder / f"report-{rank}").read_text())
            assert (report["step"], report["source"]) == (PAUSED_STEP, source)
            assert len(report["losses"]) == STEPS
            assert report["losses"] == report["uninterrupted"]


def paused_step_status(listing):
    """Returns the paused step's status, from the output of `stoker checkpoint ls --json`."""
    return {step["step"]: step["status"] for step in json.loads(listing)["steps"]}.get(PAUSED_STEP)
