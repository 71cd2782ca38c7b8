"""One example: a fresh directory and its jobs. Does each operation, and tells the model."""

import contextlib
import dataclasses
import itertools
import time

from . import contents
from .history import Job
from .jobs import HANG_TIMEOUT, Process
from .model import (
    INTERRUPTION,
    MEMORY,
    NO_IDLE_ERROR,
    OWN_STEPS,
    PRIVACY,
    RIGHT_RESTORE,
    TRUE_SUCCESS,
    Model,
    require,
)
from .stagers import LEASE_SECONDS, MEMORY_BUDGET
from .stores import Bucket, Directory

_IO_ERRORS = {"StorageError", "PermissionDenied"}
# How long a job sits out an outage.
_TIMEOUT = 1.0
_examples = itertools.count(1)


@dataclasses.dataclass
class Running:
    """A job whose process is alive."""

    job: Job
    process: Process
    token: int
    next_step: int
    has_handle: bool = False


class World:
    def __init__(self, cluster, on_s3, umask):
        self.cluster = cluster
        self.on_s3 = on_s3
        self.trace = []
        self.model = Model(lambda situation: cluster.situations.update([situation]))
        name = f"run-{next(_examples)}"
        self._store = Bucket(cluster.s3, name) if on_s3 else Directory(cluster.runs / name)
        self._other_run = Directory(cluster.folder / "other-run")
        self._other_files = {}
        self._umask = umask
        self._running = []
        self._never_damaged = set()
        # Dead jobs whose last writes a restore did not wait for.
        self._finishing = []
        # The disk or store that has been told to fail, and the errors that this can cause.
        self._failing = None
        self._errors = set()
        self._restore_errors = set()

    def _note(self, text, operation=None):
        self.trace.append(text)
        if operation:
            self.cluster.operations[operation] += 1

    def look(self):
        numbers = self._store.look()
        if numbers != {(save.step, save.number) for save in self.model.stored}:
            shown = sorted(numbers, key=lambda pair: pair[0])
            self._note(f"    committed: {', '.join(f'{step}#{number}' for step, number in shown)}")
        for save in self.model.observe(numbers):
            excess = 0 if save.is_link else self._store.permissions(save.step) & self._umask
            require(not excess, PRIVACY, f"{save} has the mode bits {excess:o}")
        if self._other_files:
            is_same = self._other_run.files() == self._other_files
            require(is_same, OWN_STEPS, "another run's files were changed through a link")

    # Jobs.

    def start(self, node, **options):
        """Its steps begin above all that were ever saved, until it restores."""
        rules = {name: options.get(name) for name in ("keep", "keep_every", "overwrite")}
        job = Job(f"job {len(self.model.jobs)}", node, **rules, excuses=set(self._errors))
        self.model.jobs.append(job)
        self._note(f"{job} starts on node {node} with {options}", "start a job")
        timeout = _TIMEOUT if self.on_s3 else HANG_TIMEOUT
        process = self._open(self._store, node, {**options, "timeout": timeout})
        highest = max((save.step for save in self.model.saves.values()), default=0)
        self._running.append(Running(job, process, self.cluster.s3.token, highest + 1))
        return self._running[-1]

    def _open(self, store, node, options):
        process = self.cluster.launcher.take()
        variables = self.cluster.nodes[node].variables | self.cluster.credentials()
        opened = process.call(
            "open",
            directory=store.location,
            umask=self._umask,
            variables=variables,
            options=options,
        )
        require(not opened.error, NO_IDLE_ERROR, f"Checkpointer() raised {opened.message}")
        return process

    def _call(self, running, name, kind=None, **arguments):
        outcome = running.process.call(name, **arguments)
        shown = {key: value for key, value in arguments.items() if key != "tensors"}
        if "tensors" in arguments:
            save = running.job.saves[-1]
            shown |= {"#": save.number, "nans": sorted(save.nans)}
        if name == "restore" and outcome.result:
            shown["gave"] = outcome.result[0], contents.number_in(outcome.result[1]["mark"])
        said = [f"{outcome.error}: {outcome.message}"] * bool(outcome.error) + outcome.warnings
        text = f"{running.job} {name} {shown or ''} {said or ''} {outcome.seconds:.2f} s"
        self._note(text, kind or name)
        return outcome

    def save(self, running, nans=(), interruption=None):
        job, step = running.job, running.next_step
        running.next_step += 1
        is_first = not job.saves and not job.may_write
        holders = [r.job for r in self._running if r.job.is_current and r.job.may_write]
        save = self.model.begin_save(job, step, nans)
        call = "interrupted_save" if interruption else "save"
        tensors = contents.tensors(save.number, nans)
        kind = "save NaNs" if nans else call.replace("_", " ")
        outcome = self._call(running, call, kind, step=step, tensors=tensors, **interruption or {})
        running.has_handle = not outcome.error
        if is_first and not outcome.error and outcome.seconds < LEASE_SECONDS and not interruption:
            # It cannot have waited for a lease to lapse, and no fault has cost the holder its own.
            holders = [h for h in holders if not h.has_met_a_fault and not job.has_met_a_fault]
            require(not holders, OWN_STEPS, f"{job} saved while {holders} held the directory")
        self._allow_for_a_lapse(job, outcome)
        self.model.end_save(save, outcome)
        if self._failing:
            self.model.forgive([job])
        self.model.check_error(job, call, outcome, job.excuses)
        self.look()

    def _allow_for_a_lapse(self, job, outcome):
        """On a busy machine, a rival that waits so long may take a live job's lease for a while."""
        if outcome.seconds >= LEASE_SECONDS and self.model.rivals(job):
            self.model.overtake(job)

    def wait(self, running, briefly=False):
        """Returns whether the save is still on its way."""
        if not running.has_handle:
            return False
        job = running.job
        briefly |= self.cluster.s3.is_away or self._has_stale_token(running)
        outcome = self._call(running, "wait", timeout=0.05 if briefly else None)
        self.look()
        if briefly and outcome.error == "Timeout":
            return True
        self.model.check_error(job, "wait", outcome, job.excuses)
        if not outcome.error:
            self.model.check_stored(job, "wait returned")
        return False

    def _has_stale_token(self, running):
        return self.on_s3 and running.token != self.cluster.s3.token

    def interrupt(self, running, calls, handler_saves):
        self.save(running, interruption={"calls": calls, "handler_saves": handler_saves})
        # The step may be saved twice, and the second save would mend damage to the first.
        self._never_damaged.add(running.job.saves[-1])
        self.wait(running)
        is_lost = not running.job.saves[-1].is_stored and not running.job.excuses
        require(not is_lost, INTERRUPTION, f"{running.job.saves[-1]} was lost")

    def restore(self, running, step=None, rewind=False):
        job, model = running.job, self.model
        self.look()
        before = model.steps
        options = {"step": step, "rewind": True} if rewind else {"step": step}
        outcome = self._call(running, "restore", "rewind" if rewind else None, **options)
        self.look()
        excuses = {"Corrupt", "NotFound"} | self._restore_errors
        if self._has_stale_token(running):
            excuses.add("Outage")
        if rewind:
            # A rival holds the directory, and perhaps the step too, in memory only.
            by_rival = {"AlreadyExists", "StorageError"} if model.rivals(job) else set()
            excuses |= job.excuses | by_rival
        model.check_error(job, "restore", outcome, excuses)
        restored = model.check_restore(job, step, outcome, before)
        if not self._errors:
            self._note_damage_found(" ".join([*outcome.warnings, outcome.message]), before)
            # A restore waits for what dead jobs left on its node, or sees all of it in memory.
            self._note_writes_ended(job.node)
        model.end_restore(job, step, outcome, restored)
        if rewind and outcome.error not in ("Corrupt", "NotFound"):
            self._allow_for_a_lapse(job, outcome)
            if outcome.error != "AlreadyExists" or job.may_write:
                job.may_write, running.has_handle = True, False
                model.rewind(job, step, restored)
        if restored:
            running.next_step = restored.step + 1
        return outcome

    def _note_damage_found(self, report, before):
        for step, save in before.items():
            is_still_there = self.model.steps.get(step) is save
            if save.is_damaged and is_still_there and f"/step-{step}/" in report:
                self.model.found_damaged(save)

    def _jobs_on(self, node):
        return [job for job in self.model.jobs if job.node == node]

    def _note_writes_ended(self, node):
        for job in self._jobs_on(node):
            if not job.is_alive and "Outage" not in job.excuses:
                if job.may_write and job.saves and not job.saves[-1].is_stored:
                    self._finishing.append(job)
                job.may_write = False

    def _delay_last_writes(self):
        """A fault may put those writes off, and a job on another node then does not wait."""
        while self._finishing:
            job = self._finishing.pop()
            job.may_write = not job.saves[-1].is_stored

    def close(self, running):
        outcome = self._call(running, "close")
        self._end(running)
        self.cluster.launcher.give_back(running.process)
        self.model.check_error(running.job, "close", outcome, running.job.excuses)
        if not outcome.error:
            self.model.check_ending(running.job, "close returned")
            running.job.may_write &= running.job.has_met_a_fault
        return outcome

    def exit(self, running):
        status = running.process.exit()
        self._note(f"{running.job} exits with {status}", "exit")
        self._end(running)
        if status == 0:
            self.model.check_ending(running.job, "the process exited with 0")
        else:
            text = f"{running.job} exited with {status}"
            require(status == 1 and running.job.excuses, NO_IDLE_ERROR, text)

    def kill(self, running):
        self._note(f"{running.job} is killed", "kill a job")
        running.process.kill()
        self._end(running)

    def _end(self, running):
        running.job.is_alive = False
        self._running.remove(running)
        self.look()

    # What a user does.

    def _command(self, node, verb, *arguments):
        done = self.cluster.nodes[node].command(
            *("checkpoint", verb, self._store.location, *arguments),
            variables=self.cluster.credentials(),
            umask=self._umask,
        )
        text = f"{verb} {arguments} on node {node}: {done.returncode} {done.stderr.strip()}"
        self._note(text, f"{verb} by command")
        self.look()
        return done

    def rewind_by_command(self, node, step):
        self.look()
        save, started = self.model.steps.get(step), time.monotonic()
        done = self._command(node, "rewind", step)
        if done.returncode == 0:
            target = self.model.steps.get(step)
            require(target, TRUE_SUCCESS, f"the rewind succeeded, but there is no step {step}")
            self.model.rewind(None, step, target)
        elif self._errors:
            self.model.rewind(None, step, None)
        else:
            is_barred = not save or save.is_damaged or self.model.rivals(None)
            require(is_barred, NO_IDLE_ERROR, f"the rewind failed: {done.stderr}")
            if time.monotonic() - started >= LEASE_SECONDS:
                self.model.overtake(None)

    def verify(self, node):
        self.look()
        before = self.model.steps
        done = self._command(node, "verify")
        if not self._errors:
            damaged = [
                s for s in before.values() if s.is_damaged and s in self.model.steps.values()
            ]
            require(done.returncode or not damaged, RIGHT_RESTORE, f"verify passed {damaged}")
            self._note_damage_found(done.stdout + done.stderr, before)

    def damage(self, step, part):
        save = self.model.steps.get(step)
        if save and not (save.is_link or save.is_damaged or save in self._never_damaged):
            save.is_damaged = bool(self._store.damage(step, save.number, part))
            if save.is_damaged:
                self._note(f"the {part} of {save} is damaged", "damage")
            if save.is_damaged and part == "manifest":
                self.model.found_damaged(save)

    def link(self, node, step):
        """Another run saves the step, and a user links it into this one."""
        target = f"{self._other_run.location}/step-{step}"
        if self.on_s3 or any(save.step == step for save in self.model.saves.values()):
            return
        save = self.model.begin_link(step)
        process = self._open(self._other_run, node, {"overwrite": True})
        process.call("save", step=step, tensors=contents.tensors(save.number))
        closed = process.call("close")
        self.cluster.launcher.give_back(process)
        require(not closed.error, NO_IDLE_ERROR, f"another run's save failed: {closed.message}")
        self._other_files = self._other_run.files()
        if self._store.link(step, target):
            self._note(f"{save} is linked", "link")
            self.model.overtake(None)
        self.look()

    # Faults.

    def _spread(self, errors):
        self._errors = errors
        self._delay_last_writes()
        self.model.excuse(errors, self.model.jobs)

    def fail(self, place, kind, spared, failed):
        """`place` is a node's number for its stager's disk, or None for the jobs' own."""
        self.heal()
        self._note(f"{kind}s fail at {place}: {failed} after {spared}", f"fail {kind}s")
        disk = self.cluster.jobs_disk if place is None else self.cluster.nodes[place].disk
        self._failing = self.cluster.s3 if self.on_s3 else disk
        self._spread(_IO_ERRORS)
        # A restore sits out a single error in reading.
        is_blip = kind == "read" and failed == 1 and place is None and not self.on_s3
        self._restore_errors = set() if is_blip else _IO_ERRORS
        self.model.forgive(self.model.jobs)
        self._failing.fail(kind, spared, failed)

    def begin_outage(self):
        self.heal()
        self._note("the store goes away", "outage")
        self._spread({"Outage"})
        self._restore_errors = {"Outage"}
        self.cluster.s3.is_away = True

    def heal(self):
        if self._errors:
            self._note("the fault ends")
            if self._failing and self._failing.struck:
                self.cluster.situations["I/O error struck"] += 1
            (self._failing or self.cluster.s3).heal()
        self._failing, self._errors, self._restore_errors = None, set(), set()

    def expire_token(self):
        self._note("the token expires", "expire the token")
        self._delay_last_writes()
        self.model.excuse({"Outage"}, self.model.jobs)
        self.cluster.s3.token += 1

    def refresh_token(self, running):
        running.token = self.cluster.s3.token
        self._call(running, "set_variables", "renew a token", variables=self.cluster.credentials())

    def kill_stager(self, node):
        self._note(f"the stager of node {node} is killed", "kill a stager")
        self.cluster.nodes[node].kill()
        self.cluster.nodes[node].start()
        jobs = self._jobs_on(node)
        self.model.forgive(jobs)
        self.model.excuse({"Unavailable"}, jobs)
        for job in jobs:
            job.may_write &= job.is_alive
        self.look()

    @contextlib.contextmanager
    def frozen(self, running, in_mid_write):
        """Stops the job's stager, as if its node were cut off, perhaps with a step half written."""
        self.heal()
        node = self.cluster.nodes[running.job.node]
        disk = self.cluster.s3 if self.on_s3 else node.disk
        self.save(running)
        self.wait(running)
        if in_mid_write and running.has_handle and running.job.saves[-1].is_stored:
            disk.hold_data()
            self.save(running)
            # Waiting also has a step written that was meant for memory.
            while running.has_handle and not disk.struck and self.wait(running, briefly=True):
                pass
        self._note(f"the stager of node {running.job.node} freezes", "freeze a stager")
        with node.frozen():
            disk.heal()
            self.model.excuse({"Unavailable"}, self._jobs_on(running.job.node))
            yield
        self._note("it thaws")

    # The ends of an operation and of an example.

    def check_nodes(self):
        for node in self.cluster.nodes:
            require(node.is_alive(), NO_IDLE_ERROR, "a stager has died")
            require(node.slot_bytes() <= MEMORY_BUDGET, MEMORY, "the slots are over the budget")

    def finish(self):
        """Once the faults end and every job is dead, nothing is lost and a new job can go on."""
        self.heal()
        for running in list(self._running):
            # Closing is cheaper, since the process is used again, but a kill tests more.
            is_idle = not running.job.may_write
            self.close(running) if is_idle else self.kill(running)
        for node in range(len(self.cluster.nodes)):
            running = self.start(node, overwrite=True)
            self.restore(running)
            self.close(running)
        deadline = time.monotonic() + HANG_TIMEOUT
        while (owed := self.model.owed(self.model.jobs)) and time.monotonic() < deadline:
            time.sleep(0.01)
            self.look()
        require(not owed, TRUE_SUCCESS, f"{owed} was never stored")
        while True:
            running = self.start(0, overwrite=True)
            self.restore(running)
            self.save(running)
            self.close(running)
            if running.job.saves[-1].is_stored:
                break
            require(time.monotonic() < deadline, NO_IDLE_ERROR, "no new job can save")
        self.check_nodes()

    def clear(self, has_failed):
        self.heal()
        for running in self._running:
            running.process.kill()
        for node in self.cluster.nodes if has_failed else []:
            node.kill()
            node.start()
        self._store.remove()
        self._other_run.remove()
