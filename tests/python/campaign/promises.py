"""Which saves of one checkpoint directory a restore owes, given the faults so far."""

import dataclasses
import itertools
import math

from .contents import KEEP, RANKS


@dataclasses.dataclass
class _Save:
    began_at: int
    begun: set = dataclasses.field(default_factory=set)
    returned: set = dataclasses.field(default_factory=set)
    durable_at: float = math.inf
    # Since it began, the stager has been killed, or the disk has been full or has failed.
    exposed: bool = False
    flipped: bool = False

    @property
    def is_safely_staged(self):
        return len(self.returned) == RANKS and not self.exposed


class Promises:
    """A save is named `(job, step)`. Of two saves, the one that began later is the newer."""

    def __init__(self):
        self._saves = {}
        self._now = itertools.count().__next__
        # By job: when its restore began and which jobs were alive then, and when it returned.
        self._restores = {}
        self._restored_at = {}

    def begin(self, name, rank, exposed):
        self._saves.setdefault(name, _Save(self._now(), exposed=exposed)).begun.add(rank)

    def staged(self, name, rank):
        self._saves[name].returned.add(rank)

    def durable(self, name):
        self._saves[name].durable_at = min(self._saves[name].durable_at, self._now())

    def begin_restore(self, job, living):
        self._restores.setdefault(job, (self._now(), living))

    def end_restore(self, job):
        self._restored_at.setdefault(job, self._now())

    def _had_ended(self, name, before):
        """Whether the job of this save had ended before the restore of that job began."""
        began_at, living = self._restores[before]
        return name[0] not in living and self._saves[name].began_at < began_at

    def restored(self, name, by):
        """A restart waits until the dead job's newest step has been written."""
        if not self._saves[name].exposed and self._had_ended(name, by):
            self.durable(name)

    def clash(self, name):
        """Another job's durable save, if the later of the two came from a job that had restored
        before the earlier began. Such a job must be refused."""
        for other, save in self._saves.items():
            if other[0] != name[0] and save.durable_at != math.inf:
                earlier, later = (name, other) if self.is_older(name, other) else (other, name)
                unseen = self._saves[earlier]
                # A flip in its manifest may have hidden it.
                if (
                    unseen.began_at > self._restored_at.get(later[0], math.inf)
                    and not unseen.flipped
                ):
                    return other
        return None

    def is_older(self, name, other):
        """What was never saved, None included, is older than any save."""
        return name not in self._saves or self._saves[name].began_at < self._saves[other].began_at

    def expose(self):
        for save in self._saves.values():
            save.exposed = True

    def flip(self, step):
        for (_, saved_step), save in self._saves.items():
            save.flipped |= saved_step == step

    def was_saved(self, name):
        return name in self._saves and len(self._saves[name].begun) == RANKS

    def flipped_after(self, name):
        """Whether a save newer than `name`, which may be None, was damaged."""
        return any(s.flipped for n, s in self._saves.items() if self.is_older(name, n))

    def owed(self, job):
        """The oldest save that the job's restore may give, and the promise behind it, or Nones."""
        flipped = set()
        for name, save in reversed(self._saves.items()):
            if save.flipped:
                flipped.add(name[1])
                if len(flipped) == KEEP:  # All that is older may have been pruned for these.
                    break
            elif save.durable_at < self._restores[job][0]:
                return name, "durable"
            # One that was only in memory may have made way for a later one, since damaged.
            elif save.is_safely_staged and not flipped and self._had_ended(name, job):
                return name, "staged"
        return None, None
