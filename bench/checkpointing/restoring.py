"""Restores, each the first call of a new process, and each checked against what was saved."""

import collections
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import report
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

import stoker

from . import machine
from .workload import Job


class Case(NamedTuple):
    stock: bool
    cold: bool
    fresh: bool  # Whether the optimizer has yet to be given its state.

    @property
    def source(self) -> str:
        if self.stock:
            return "`dcp.load`, " + ("cold" if self.cold else "page cache")
        return "Stoker, " + ("cold" if self.cold else "memory")

    @property
    def folder(self) -> str:
        return "stock" if self.stock else "closed" if self.cold else "killed"


# The order matters: DCP's cold read fills the page cache for its warm reads.
CASES = [
    Case(stock=False, cold=True, fresh=False),
    Case(stock=True, cold=True, fresh=False),
    Case(stock=False, cold=False, fresh=False),
    Case(stock=True, cold=False, fresh=False),
    Case(stock=False, cold=False, fresh=True),
    Case(stock=True, cold=False, fresh=True),
]


def _save_all(folder: Path) -> list[int]:
    """Saves with DCP, with a Checkpointer that is closed, and with one that is to be killed."""
    warnings.simplefilter("ignore")
    job = Job.trained()
    fingerprint = job.fingerprint()
    model, optim = get_state_dict(job.model, job.optimizer)
    save({"model": model, "optim": optim}, checkpoint_id=folder / "stock")
    with stoker.Checkpointer(folder / "closed") as closed:
        closed.save(1, job.state)
    killed = stoker.Checkpointer(folder / "killed")
    machine.kept_until_killed.append(killed)
    killed.save(1, job.state).wait()
    return fingerprint


def _restore(folder: Path, case: Case, stager: int) -> tuple[float, list[int]]:
    warnings.simplefilter("ignore")
    job = Job()
    if not case.fresh:
        job.allocate_optimizer_state()
    if case.cold:
        machine.evict(folder)
    machine.await_idle(stager)
    seconds = _load_stock(folder, job, case) if case.stock else _load_stoker(folder, job, case)
    return seconds, job.fingerprint()


def _load_stoker(folder: Path, job: Job, case: Case) -> float:
    start = time.perf_counter()
    checkpoints = stoker.Checkpointer(folder)
    checkpoints.restore(job.state)
    seconds = time.perf_counter() - start
    machine.kept_until_killed.append(checkpoints)
    assert checkpoints.restored_from == ("storage" if case.cold else "memory")
    return seconds


def _load_stock(folder: Path, job: Job, case: Case) -> float:
    """Times `dcp.load`. The calls around it count only for a fresh optimizer, which needs them."""
    start = time.perf_counter()
    model, optim = get_state_dict(job.model, job.optimizer)
    if not case.fresh:
        start = time.perf_counter()
    load({"model": model, "optim": optim}, checkpoint_id=folder)
    if case.fresh:
        set_state_dict(job.model, job.optimizer, model_state_dict=model, optim_state_dict=optim)
    return time.perf_counter() - start


def restores(folder: Path, rounds: int) -> report.Section:
    saved = machine.in_new_process(_save_all, folder, then_kill=True)
    stager = machine.stager_pid()
    times = collections.defaultdict(list)
    for case in CASES * rounds:
        seconds, restored = machine.in_new_process(
            _restore, folder / case.folder, case, stager, then_kill=True
        )
        assert restored == saved, f"{case.source} restored other values"
        times[case].append(seconds)

    def check(what: str, cold: bool, fresh: bool, least: float | None) -> report.Check:
        peer = Case(True, cold, fresh)
        return report.faster(what, times[Case(False, cold, fresh)], peer.source, times[peer], least)

    targets = {False: "allocated tensors", True: "a fresh optimizer"}
    return report.Section(
        report.table(
            ["Restore", "Into", "Seconds"],
            [[case.source, targets[case.fresh], report.spread(times[case])] for case in CASES],
        ),
        [
            check("Restore from memory after SIGKILL", cold=False, fresh=False, least=5),
            check("The same, into a fresh optimizer", cold=False, fresh=True, least=5),
            check("Restore from disk, cold", cold=True, fresh=False, least=3),
        ],
    )
