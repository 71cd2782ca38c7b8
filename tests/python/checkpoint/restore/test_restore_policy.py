"""The Python and C++ clients restore the same step, by the table in restore_cases.yaml."""

import json
import os
import re
import stat
import struct
import time
import warnings
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from support.private_stack import REPOSITORY
from torch.distributed.checkpoint.state_dict import get_state_dict

import stoker

CASES = yaml.safe_load(Path(__file__).with_name("restore_cases.yaml").read_text())


def make_state(weight=0.0, nans=0):
    """A model with three parameters, of which the last `nans` are NaN."""
    values = [weight, *[0.0] * (2 - nans), *[float("nan")] * nans]
    names = ("weight", "second", "third")
    model = torch.nn.ParameterDict(
        {name: torch.full((1, 1), value) for name, value in zip(names, values, strict=True)}
    )
    return {"model": model, "optim": torch.optim.SGD(model.parameters())}


class Run:
    """Makes a real directory. Each save has a weight of its own, which `weights` gives by step."""

    def __init__(self, folder, stack):
        self.directory = folder / "run"
        self.weights = {}
        self._stack = stack
        self._longest_save = 0.0

    def _next_state(self, step, nans=0):
        self.weights[int(step)] = max(self.weights.values(), default=1234.5) + 1
        return make_state(self.weights[int(step)], nans)

    def _files(self, step, pattern):
        found = list((self.directory / f"step-{step}").glob(pattern))
        assert found, f"step {step} has no {pattern}"
        return found

    def save(self, *steps, nans=0, directory=None):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with stoker.Checkpointer(directory or self.directory, overwrite=True) as checkpoints:
                for step in steps:
                    began = time.monotonic()
                    checkpoints.save(int(step), self._next_state(step, nans)).wait()
                    self._longest_save = max(self._longest_save, time.monotonic() - began)

    def stray_nan(self, step):
        self.save(step, nans=1)

    def diverge(self, *steps):
        self.save(*steps, nans=2)

    def stock(self, step, name):
        state = self._next_state(step)
        weights, moments = get_state_dict(state["model"], state["optim"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dcp.save({"model": weights, "optim": moments}, checkpoint_id=self.directory / name)
        # A stock step is known to be the later only by more than Stoker's took to write.
        time.sleep(self._longest_save)
        # A file's time is some milliseconds coarse, and is all that dates a stock step.
        os.utime(self.directory / name / ".metadata", ns=(time.time_ns(),) * 2)

    def link(self, step):
        other = self.directory.with_name("other run")
        self.save(step, directory=other)
        self.directory.mkdir(exist_ok=True)
        (self.directory / f"step-{step}").symlink_to(other / f"step-{step}")

    def rewind(self, step):
        self._stack.cli("checkpoint", "rewind", self.directory, step)

    def rename(self, step, name):
        (self.directory / f"step-{step}").rename(self.directory / name)
        self.weights[int(re.search(r"\d+", name)[0])] = self.weights[int(step)]

    def remove(self, step, *patterns):
        for pattern in patterns:
            for file in self._files(step, pattern):
                file.unlink()

    def _replace(self, step, pattern, old, new):
        [file] = self._files(step, pattern)
        assert old in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(old, new))

    def damage_data(self, step):
        self._replace(step, "*.distcp", struct.pack("f", self.weights[int(step)]), bytes(4))

    def damage_manifest(self, step):
        self._replace(step, "stoker.json", b'"world_size":1', b'"world_size":3')

    def upgrade(self, step):
        [file] = self._files(step, "stoker.json")
        fields = re.sub(r'"version":\d+', '"version":99', file.read_text().split(",", 1)[1]).strip()
        file.write_text(f'{{"crc32":"{zlib.crc32(fields.encode()):08x}",{fields}')

    def make_unreadable(self, step, pattern):
        """Nobody can open a socket as a file, not even root."""
        [file] = self._files(step, pattern)
        file.unlink()
        os.mknod(file, stat.S_IFSOCK)


def restore_in_python(directory, step, _stack):
    state, outcome = make_state(), {}
    with (
        stoker.Checkpointer(directory) as checkpoints,
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        try:
            if (restored := checkpoints.restore(state, step)) is not None:
                outcome = {"step": restored, "weight": state["model"]["weight"].item()}
        except stoker.Error as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
    return {**outcome, "warnings": [str(warning.message) for warning in warned]}


def restore_in_cxx(directory, step, stack):
    program = REPOSITORY / "build/release/bin/restore-once"
    return json.loads(stack.run(program, directory, *[] if step is None else [step]).stdout)


@pytest.mark.parametrize("restore", [restore_in_python, restore_in_cxx], ids=["python", "cxx"])
@pytest.mark.parametrize("name", CASES)
def test_restore_follows_the_table(tmp_path, shared_stack, name, restore):
    case, run = CASES[name], Run(tmp_path, shared_stack)
    for action, *arguments in map(str.split, case["made_by"]):
        getattr(run, action)(*arguments)
    if case.get("stock") and restore is restore_in_cxx:
        case = {"raises": ["Unsupported", "not written by Stoker"]}

    outcome = restore(run.directory, case.get("step"), shared_stack)

    error, *words = case.get("raises", [None])
    assert outcome.get("error") == error, outcome
    assert all(word in outcome["message"] for word in words), outcome
    assert outcome.get("step") == case.get("gives")
    assert outcome.get("weight") == run.weights.get(case.get("gives"))
    skips = case.get("skips", {})
    assert len(outcome["warnings"]) == len(skips), outcome
    for (step, reason), warning in zip(skips.items(), outcome["warnings"], strict=True):
        assert warning.startswith(f"skipped step {step}: ")
        assert reason in warning
