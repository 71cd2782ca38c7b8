"""What must be true of a checkpoint directory, given all that was done to it.

The model predicts nothing, and knows nothing of slots or leases. It is told each call, its outcome
and which steps are committed afterwards, and raises `Violation` if one of these does not hold:

1. OWN_STEPS     Stoker changes only the job's directory, and only steps that the job has seen.
2. BETTER_FIRST  A step goes only when a better one is durable. An error in reading is not damage.
                 The last step without NaNs stays.
3. TRUE_SUCCESS  Nothing reports success for a step that is not stored. The only copy of a step is
                 never dropped.
4. INTERRUPTION  An interrupted call loses nothing.
5. MEMORY        Stoker's memory stays within its budget, and no save fails for want of it.
6. PRIVACY       A checkpoint is no more readable than the job's umask allows.

Two more keep Stoker from satisfying those by doing nothing:

RIGHT_RESTORE    A restore gives the best intact step, bit for bit.
NO_IDLE_ERROR    A call fails only with an error that a fault or a rival explains.
"""

import itertools

from . import contents
from .history import NEVER, Save, Sight

OWN_STEPS = "1, only steps that the job has seen"
BETTER_FIRST = "2, a step goes only for a better one"
TRUE_SUCCESS = "3, success means stored"
INTERRUPTION = "4, an interruption loses nothing"
MEMORY = "5, memory is bounded"
PRIVACY = "6, modes follow the umask"
RIGHT_RESTORE = "a restore gives the best step"
NO_IDLE_ERROR = "each error has a cause"


class Violation(AssertionError):
    pass


def require(condition, rule, text):
    if not condition:
        raise Violation(f"property '{rule}' is broken: {text}")


class Model:
    def __init__(self, count):
        """`count` is called with the name of each situation that was put to the test."""
        self.jobs = []
        self.saves = {}
        # The committed saves as they were last seen, and the newest of them for each step.
        self.stored = set()
        self.steps = {}
        self.tick = itertools.count(1).__next__
        self._rewinds = []
        self._count = count

    # What the store holds.

    def observe(self, numbers):
        """Takes each committed step with its save's number. Returns the newly stored saves."""
        for step, number in numbers:
            require(number in self.saves, TRUE_SUCCESS, f"step {step} is committed without data")
            require(self.saves[number].step == step, OWN_STEPS, f"step {step} holds #{number}")
        before, now = self.stored, {self.saves[number] for _, number in numbers}
        self.stored = now
        self.steps = {save.step: save for save in sorted(now, key=lambda s: s.number)}
        new, time = sorted((s for s in now if not s.is_stored), key=lambda s: s.date), self.tick()
        for save in new:
            save.stored_at = time
        for save in new:
            self._check_writer_had_seen_all(save, before, new)
        for save in before - now:
            self._check_removal(save, before, now)
        return new

    def _check_writer_had_seen_all(self, save, before, new):
        job = save.job
        if save.is_link or save.was_restored:  # Whoever restores a whole step may commit it.
            return
        # A damaged manifest hides who saved the step, and when.
        theirs = [s for s in before if s.job not in (job, None) and not s.is_damaged]
        if job.sight is None:
            job.sight = Sight(self.tick())
            if not job.overwrite and not job.has_called_restore:
                highest = max(s.step for s in job.saves)
                above = [s for s in theirs if s.step >= highest and not s.may_be_abandoned]
                require(not above, OWN_STEPS, f"{job} never restored, and saved below {above}")
        if save.sight is None:
            return
        # Of two that appeared together, either may have come first.
        theirs += [
            s for s in new if s.job not in (job, None) and s.sight and not s.sight.covers(save)
        ]
        unseen = [s for s in theirs if not save.sight.covers(s)]
        unseen += [
            f"a rewind by {by or 'the command'}"
            for time, by in self._rewinds
            if by is not job and save.sight.until < time < save.number
        ]
        require(not unseen, OWN_STEPS, f"{save} was committed, though its job never saw {unseen}")

    def _check_removal(self, gone, before, now):
        again = [s for s in self.saves.values() if s.step == gone.step and s is not gone]
        if any((gone.is_link or s in now) and not gone.is_newer_than(s) for s in again):
            # A link's files are another run's, so nothing can be done to keep them.
            newer = [s for s in again if s in now]
            lost = [_flaw_that_only_it_lacks(gone, s, now) for s in newer if not gone.is_link]
            require(
                gone.is_damaged or not any(lost),
                BETTER_FIRST,
                f"{gone} was replaced, though it is the last step without {lost}",
            )
            self._count("step saved again")
            return
        # Pruning follows a commit, and several commits may have come since the last look.
        ours = [s for s in before | now if not s.is_link]
        latest = [s for s in ours if not any(o.is_newer_than(s) and o in before for o in ours)]
        # A fault can leave a step whole but uncommitted, which still abandons higher ones.
        uncommitted = {
            s for job in self.jobs if job.has_met_a_fault for s in job.saves if not s.is_stored
        }
        reasons = []
        for newest in latest:
            later = {s for s in before | now if s.is_newer_than(newest)}
            present = (before | now if later & now else now) - later
            reasons.append(_reason_to_stay(gone, newest, present, uncommitted))
        require(
            gone.is_damaged or None in reasons,
            BETTER_FIRST,
            f"{gone} was removed, though {' and '.join(map(str, reasons))}",
        )
        self._count("link pruned" if gone.is_link else "step pruned")

    def owed(self, jobs):
        """The saves of these jobs that exist only in a stager's memory, and must not be lost."""
        last = (
            next((s for s in reversed(j.saves) if s.is_owed or s.is_stored), None) for j in jobs
        )
        return [save for save in last if save and not save.is_stored]

    # Faults.

    def excuse(self, errors, jobs):
        for job in jobs:
            job.excuses |= errors

    def forgive(self, jobs):
        """Something has happened that may cost these jobs the saves that are not yet stored."""
        for job in jobs:
            for save in job.saves:
                save.is_owed = False

    def check_error(self, job, call, outcome, excuses):
        if outcome.error:
            job.last_error_at = self.tick()
            self._count(f"{call} raised {outcome.error}")
            rule = MEMORY if outcome.error == "OutOfMemory" else NO_IDLE_ERROR
            rule = INTERRUPTION if call == "interrupted_save" else rule
            text = f"{call} of {job} raised {outcome.error}: {outcome.message}"
            require(outcome.error in excuses, rule, text)

    def found_damaged(self, save):
        save.found_damaged_at = min(save.found_damaged_at, self.tick())

    # Calls.

    def rivals(self, job):
        return [other for other in self.jobs if other is not job and other.may_write]

    def overtake(self, job):
        """This job, or with None a user, may have changed the directory under the others."""
        for other in self.jobs:
            if other is not job:
                other.is_current = False
                other.excuses.add("AlreadyExists")
                self.forgive([other])

    def begin_save(self, job, step, nans):
        if not job.saves and not job.has_called_restore:
            is_above = all(step > save.step for save in self.saves.values())
            job.is_current = not self.rivals(job) and (job.overwrite or is_above)
        if not job.is_current:
            job.excuses.add("AlreadyExists")
        number = self.tick()
        self.saves[number] = Save(number, step, job, frozenset(nans), job.sight, date=number)
        job.saves.append(self.saves[number])
        return self.saves[number]

    def end_save(self, save, outcome):
        job = save.job
        save.is_owed = job.is_current and not outcome.error
        # A save that raises an earlier one's failure has been staged all the same.
        if outcome.error != "AlreadyExists" or job.may_write:
            job.may_write = True
            self.overtake(job)

    def begin_link(self, step):
        number = self.tick()
        self.saves[number] = Save(number, step, None, date=number)
        return self.saves[number]

    def check_stored(self, job, claim):
        """`claim` has just said that the job's last save is durable."""
        last = job.saves[-1]
        require(last.is_stored, TRUE_SUCCESS, f"{claim}, but {last} is not in storage")
        for save in job.saves:
            is_multiple = job.keep_every and save.step % job.keep_every == 0
            if save.is_owed and is_multiple and not save.is_stored:
                is_replaced = any(s.step == save.step and s.date > save.date for s in job.saves)
                require(is_replaced, TRUE_SUCCESS, f"{claim}, but {save} of keep_every was dropped")
        self._count("success was true")

    def check_ending(self, job, claim):
        """An ending that succeeds vouches for the last save, unless its failure was reported."""
        last = job.saves[-1] if job.saves else None
        if last and job.last_error_at < last.number and not last.may_be_abandoned:
            self.check_stored(job, claim)

    def check_restore(self, job, wanted, outcome, before):
        """`before` has the steps that were committed as it began. Returns the save that it gave."""
        steady = {save for save in before.values() if self.steps.get(save.step) is save}
        # What a dead job left in this node's memory is as good as stored.
        ended = [j for j in self.jobs if j.node == job.node and (j is job or not j.is_alive)]
        on_offer = {s for s in steady | set(self.owed(ended)) if wanted in (None, s.step)}
        intact = {save for save in on_offer if not save.is_damaged}
        if wanted is None:
            intact = {s for s in intact if not s.has_diverged and not s.may_be_abandoned}
        # A number that names a sound save too does not mean the diverged one.
        sound_steps = {s.step for s in self.saves.values() if not s.has_diverged}
        intact = {s for s in intact if not (s.has_diverged and s.step in sound_steps)}
        step, tensors = outcome.result or (None, None)
        restored = None
        if step is not None:
            restored = self._check_contents(step, tensors, wanted)
            if better := [s for s in intact if self._is_preferred(s, restored, wanted)]:
                rule = RIGHT_RESTORE if better[0].is_stored else TRUE_SUCCESS
                require(False, rule, f"{job} restored {restored}, and not {better}")
        elif outcome.error == "Corrupt":
            require(not intact, BETTER_FIRST, f"{intact} was taken for damaged: {outcome.message}")
            is_spoilt = any(
                s.is_damaged or s.nans or s.may_be_abandoned for s in self.saves.values()
            )
            require(is_spoilt, NO_IDLE_ERROR, f"nothing was damaged, yet {outcome.message}")
        elif outcome.error == "NotFound":
            require(wanted is not None and not intact, RIGHT_RESTORE, outcome.message)
        elif not outcome.error:
            left = [save for save in on_offer if not save.may_be_abandoned]
            require(not left, RIGHT_RESTORE, f"{job} found no checkpoint, but there is {left}")
        if restored and wanted is None:
            for save in steady:
                if save.outranks(restored, self.saves.values()) and save.step > restored.step:
                    is_told = any(f"step {save.step}" in text for text in outcome.warnings)
                    require(is_told, RIGHT_RESTORE, f"{save} was passed over in silence")
                    self._count(f"restore passed {'damage' if save.is_damaged else 'NaNs'}")
        return restored

    def _is_preferred(self, save, restored, wanted):
        if wanted is not None:
            return save.is_newer_than(restored)
        return save.outranks(restored, self.saves.values())

    def _check_contents(self, step, tensors, wanted):
        save = self.saves.get(contents.number_in(tensors["mark"]))
        is_exact = save and tensors == contents.tensors(save.number, save.nans)
        require(is_exact and save.step == step, RIGHT_RESTORE, f"step {step} came as {tensors}")
        require(wanted in (None, step), RIGHT_RESTORE, f"{save} came for step {wanted}")
        if wanted is None:
            is_acceptable = save.was_rewound_to or not save.has_diverged
            require(is_acceptable, RIGHT_RESTORE, f"{save} has diverged")
            require(not save.is_abandoned, RIGHT_RESTORE, f"a rewind abandoned {save}")
        save.was_restored = True
        self._count("restore was right")
        return save

    def end_restore(self, job, wanted, outcome, restored):
        job.has_called_restore = True
        if outcome.error and job.sight is None:
            return
        missed = [
            save
            for save in self.saves.values()
            if restored and wanted is None and save.is_newer_than(restored)
            if not (save.is_stored or save.has_diverged or save.may_be_abandoned)
        ]
        job.sight = Sight(self.tick(), frozenset(missed))
        if not outcome.error and not self.rivals(job):
            job.is_current = True

    def rewind(self, job, step, target):
        """With no `target` the rewind has failed, and may or may not have taken effect."""
        time = self.tick()
        for save in self.saves.values():
            save.was_rewound_to |= save.step == step
            if save.step <= step:
                # Whether this rewind revives what an earlier one abandoned is left open.
                save.is_abandoned = False
                save.may_be_abandoned |= not target or not target.is_newer_than(save)
            else:
                # A job that could not reach the store yet has its first look at it later.
                save.is_abandoned |= bool(target) and (save.is_stored or save.sight is not None)
                save.may_be_abandoned = True
        self.overtake(job)
        self.forgive(self.jobs)
        if target:
            require(target.stored_at != NEVER, TRUE_SUCCESS, f"rewound to {target}, not stored")
            # A rewind names a step, and so renews every save of it that is kept.
            for twin in self.stored:
                if twin.step == step:
                    twin.date = twin.stored_at = time
            target.date = target.stored_at = time
            target.may_be_abandoned = False
            self._rewinds.append((time, job))
            self._count("rewind lasted")


def _reason_to_stay(save, newest, present, uncommitted):
    """Why the job that has just committed `newest` may not prune `save`, or None if it may."""
    job = newest.job
    if job.keep is None:
        return f"{job} keeps every step"
    if job.keep_every and save.step % job.keep_every == 0:
        return f"{job} keeps multiples of {job.keep_every}"
    better = [
        other
        for other in present - {save}
        if not other.is_link and other.found_damaged_at > newest.number
        if not save.outranks(other, present | uncommitted)
    ]
    if len(better) < job.keep:
        return f"{job} keeps {job.keep}, and only {better} are better"
    flaw = None if save.is_link else _flaw_that_only_it_lacks(save, newest, better)
    return flaw and f"it is the last step without {flaw}"


def _flaw_that_only_it_lacks(save, newest, others):
    virtues = {
        "NaNs": lambda s: not s.nans,
        "divergence": lambda s: not s.has_diverged,
        **{f"NaNs in {key}": lambda s, key=key: key not in s.nans for key in newest.nans},
    }
    for flaw, is_free in virtues.items():
        if is_free(save) and not any(map(is_free, others)):
            return flaw
    return None
