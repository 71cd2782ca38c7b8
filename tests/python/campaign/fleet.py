"""Keeps the clients running, as a scheduler would, and passes the record on to the judge."""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import signal
import subprocess
import time
import traceback
from random import Random

from . import contents, processes, workloads
from .judge import BOUND, PROGRESS, Judge
from .record import Record

_TICK = 0.01


@dataclasses.dataclass
class Seat:
    """One client, or the ranks of one job. It is filled again when all its processes have ended,
    unless it is a rival's."""

    kind: str
    name: str
    pids: list = dataclasses.field(default_factory=list)
    lives: int = 0
    # When to kill the ranks that have outlived another.
    deadline: float = float("inf")
    # The seat whose directory this job saves to as well.
    rival_of: "Seat | None" = None


class Fleet:
    def __init__(self, folder, seed, counts, pauses, kernels_a_second):
        """`counts` of seats and mean `pauses` between calls are by kind of workload."""
        assert os.getpid() == 1, "a fleet runs only inside an enclosure"
        self.folder = folder
        self.record = Record(folder / "record.jsonl")
        self.judge = Judge()
        self.stalled = False
        self._seed = seed
        self._pauses = pauses
        self._kernels_a_second = kernels_a_second
        self._seats = [Seat(kind, f"{kind}-{n}") for kind in counts for n in range(counts[kind])]
        self._jobs = itertools.count(1)
        self._killed = set()
        self._last_kill_of = {}
        subprocess.run(["stoker", "up"], check=True, stdout=subprocess.DEVNULL)

    def pids(self, *kinds):
        return [pid for seat in self._seats if seat.kind in kinds for pid in seat.pids]

    def kill(self, pid):
        self._killed.add(pid)
        with contextlib.suppress(FileNotFoundError):
            self._last_kill_of[processes.describe(pid).name] = time.monotonic()
        os.kill(pid, signal.SIGKILL)

    def start_rival(self, delay):
        """One life of a second job on the first trainer's directory."""
        first = next(seat for seat in self._seats if seat.kind == "train")
        self._seats.append(Seat("train", f"rival-{next(self._jobs)}", rival_of=first))
        self._fill(self._seats[-1], delay)

    def tend(self):
        self.reap()
        self._seats = [seat for seat in self._seats if seat.pids or not seat.rival_of]
        for seat in self._seats:
            if not seat.pids:
                self._fill(seat)
            elif time.monotonic() > seat.deadline:
                for pid in seat.pids:
                    self.kill(pid)
        self._hear()

    def _hear(self):
        for event in self.record.news():
            self.judge.hear(event)

    def until(self, condition, seconds, also=lambda: None):
        """Tends the clients until `condition` gives something, or for `seconds` at most."""
        deadline = time.monotonic() + seconds
        while True:
            also()
            self.tend()
            if (value := condition()) or time.monotonic() >= deadline:
                return value
            time.sleep(_TICK)

    def await_progress(self, also=lambda: None):
        """Waits for every call under way to end, and for fresh results from every workload."""
        since = time.monotonic()

        def missing():
            calls = self.judge.open_calls.values()
            return [f"end of a {call['call']}" for call in calls if call["time"] < since] + [
                result for result in PROGRESS if self.judge.latest.get(result, 0) < since
            ]

        # Longer than the bound, so that a call that hangs is named as such.
        if not self.until(lambda: not missing(), 1.5 * BOUND, also):
            self.stall(" or ".join(missing()))

    def stall(self, awaited):
        self.stalled = True
        self.record.write("stall", awaited=awaited)
        self._hear()

    def finish(self):
        self.record.write("end")
        self._hear()
        for process in processes.living():
            if process.pid != 1:
                with contextlib.suppress(ProcessLookupError):
                    self.kill(process.pid)

    def reap(self):
        while ended := _ended_child():
            name = processes.describe(ended.si_pid).name
            pid, status = os.waitpid(ended.si_pid, 0)
            status = os.waitstatus_to_exitcode(status)
            seat = next((seat for seat in self._seats if pid in seat.pids), None)
            # A daemon that cannot start, or loses the race to, exits with a status of its own.
            if seat or (name.removeprefix("stoker-") in processes.DAEMONS and status < 0):
                # A daemon's child dies with it, and bears its name until it has started a program.
                is_orphan = not seat and time.monotonic() < self._last_kill_of.get(name, 0) + 1
                name = seat.name if seat else name
                killed = pid in self._killed or is_orphan
                self.record.write("exit", process=pid, name=name, status=status, killed=killed)
            self._killed.discard(pid)
            if seat:
                self._vacate(seat, pid)

    def _vacate(self, seat, pid):
        seat.pids.remove(pid)
        # Like torchrun, which ends the other ranks at once, or after they have noticed.
        seat.deadline = time.monotonic() + self._random(seat).choice([0, 0, 0.05, 0.5])
        if self.judge.faults.total() == 0:
            seat.deadline = float("inf")

    def _random(self, seat):
        return Random(f"{self._seed} {seat.name} {seat.lives}")

    def _fill(self, seat, delay=0):
        shutil.rmtree(self.folder / f"work/{seat.name}-{seat.lives}", ignore_errors=True)
        seat.lives += 1
        seat.deadline = float("inf")
        folder = self.folder / f"work/{seat.name}-{seat.lives}"
        folder.mkdir()
        random = self._random(seat)
        if seat.kind == "train":
            job = {
                "directory": self.folder / "checkpoints" / (seat.rival_of or seat).name,
                "job": next(self._jobs),
                "delay": delay,
                "rendezvous": folder / "rendezvous",
                "storage_every": random.choice([1, 4]),
                "steps": random.randint(10, 80),
            }
            clients = [{**job, "rank": rank} for rank in range(contents.RANKS)]
        elif seat.kind == "build":
            clients = [{"folder": folder, "kernels_a_second": self._kernels_a_second}]
        else:
            clients = [{}]
        seat.pids = [self._fork(seat.kind, random, options) for options in clients]

    def _fork(self, kind, random, options):
        if pid := os.fork():
            return pid
        status = 1
        try:
            pause = functools.partial(Random().uniform, 0, 2 * self._pauses[kind])
            getattr(workloads, kind)(self.record, random, lambda: time.sleep(pause()), **options)
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)


def _ended_child():
    """Not yet reaped, so that /proc still has its name."""
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
