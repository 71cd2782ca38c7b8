"""The facts that the model keeps: who saved what, and when. Times are ticks of one counter."""

import dataclasses
import math

from . import contents

NEVER = math.inf


@dataclasses.dataclass(frozen=True)
class Sight:
    """The most that a job can know of the directory: what was saved before `until`."""

    until: int
    # Saves that were on their way, and that a restore showed the job had not seen.
    missed: frozenset = frozenset()

    def covers(self, save):
        return save.number < self.until and save not in self.missed


@dataclasses.dataclass(eq=False)
class Job:
    name: str
    node: int
    keep: int | None = None
    keep_every: int | None = None
    overwrite: bool = False
    is_alive: bool = True
    saves: list = dataclasses.field(default_factory=list)
    # None until it restores, or until its first step is stored.
    sight: Sight | None = None
    has_called_restore: bool = False
    # It may hold the lease, or its stager may still write for it.
    may_write: bool = False
    # It is sure to have seen all that others did, so nothing entitles Stoker to refuse it.
    is_current: bool = False
    # The errors that some fault in its lifetime can explain.
    excuses: set = dataclasses.field(default_factory=set)
    last_error_at: int = 0

    def __repr__(self):
        return self.name

    @property
    def has_met_a_fault(self):
        return bool(self.excuses - {"AlreadyExists"})


@dataclasses.dataclass(eq=False)
class Save:
    """One call of `save`, or with no job, a link to another run's step."""

    number: int
    step: int
    job: Job | None
    nans: frozenset = frozenset()
    sight: Sight | None = None
    # When it was made, or last rewound to.
    date: int = 0
    stored_at: float = NEVER
    # Stoker must store it, unless a later save of its job takes its place.
    is_owed: bool = False
    was_restored: bool = False
    was_rewound_to: bool = False
    is_damaged: bool = False
    found_damaged_at: float = NEVER
    # A lasting rewind has left it behind for certain, or may have.
    is_abandoned: bool = False
    may_be_abandoned: bool = False

    def __repr__(self):
        return f"step {self.step} (#{self.number} of {self.job or 'another run'})"

    @property
    def is_link(self):
        return self.job is None

    @property
    def is_stored(self):
        """Whether it has ever been seen committed."""
        return self.stored_at != NEVER

    @property
    def has_diverged(self):
        return contents.has_diverged(self.nans)

    def is_newer_than(self, other):
        """Of two jobs' saves that were on their way together, neither is."""
        return self.date > other.date and (self.job is other.job or self.date > other.stored_at)

    def outranks(self, other, among):
        """Whether it is the better step for certain. Where the rules leave room, neither is."""
        lower = [save for save in among if save.step < self.step]
        if self.may_be_abandoned or not all(self.is_newer_than(save) for save in lower):
            return False
        return self.is_newer_than(other) or other.is_abandoned
