"""The operations that Hypothesis draws from.

Which rules apply depends only on earlier draws, and never on what Stoker answered, so a seed always
gives the same operations. How they interleave with the stagers' work is up to the machine.
"""

import functools

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support.faults.failing_disk import FOREVER

from . import contents
from .world import World

# Most operations fall to the job of the moment. Were all equal, nearly every save would be refused.
seats = st.sampled_from([0, 0, 0, 0, 0, 0, 1, 2])
nodes = st.integers(0, 1)
# How far a step is from the highest that is committed.
depths = st.sampled_from([0, 0, 1, 1, 2, 3])
durations = st.integers(1, 5)
nans = st.sets(st.sampled_from(contents.KEYS), min_size=1)
settings = st.fixed_dictionaries(
    {
        "node": nodes,
        "keep": st.sampled_from([2, 1, 3, None]),
        "keep_every": st.sampled_from([None, None, 4]),
        "storage_every": st.sampled_from([1, 1, 3]),
        "overwrite": st.sampled_from([False, False, True]),
    }
)
# So many rules pass between two that wait for a lease, a timeout or a new process.
_SLOW_GAP = 16


def operation(slow=False, store=None, **strategies):
    """A rule that is followed by a look at the store, and whose failure carries the trace."""

    def decorate(function):
        @precondition(lambda self: self.allows(slow, store))
        @rule(**strategies)
        @functools.wraps(function)
        def checked(self, **arguments):
            self.since_slow = 0 if slow else self.since_slow + 1
            self.guarded(lambda: self.perform(function, arguments))

        return checked

    return decorate


class Operations(RuleBasedStateMachine):
    def __init__(self, cluster):
        super().__init__()
        self.cluster = cluster
        self.world = None
        self.since_slow = _SLOW_GAP
        self.may_exit = False
        self._seats = [None] * 3
        self._settings = None
        self._fault_left = 0
        self._has_failed = False

    def allows(self, slow, store):
        is_on_store = store is None or (store == "s3") == self.world.on_s3
        return is_on_store and (self.since_slow >= _SLOW_GAP or not slow)

    def guarded(self, action):
        try:
            action()
        except Exception as error:
            self._has_failed = True
            done = self.cluster.operations.total()
            error.add_note("\n".join([f"After {done} operations, by:", *self.world.trace]))
            self.cluster.failures.append(error)
            raise

    def perform(self, function, arguments):
        function(self, **arguments)
        self._fault_left -= 1
        if self._fault_left == 0:
            self.world.heal()
        self.world.look()

    def teardown(self):
        if self.world is None:
            return
        try:
            if not self._has_failed:
                self.guarded(self.world.finish)
        finally:
            self.world.clear(self._has_failed)

    def job(self, seat):
        """The job in that seat. If there is none, one starts and restores."""
        if self._seats[seat] is None:
            self.world.restore(self._start(seat, self._settings[seat]))
        return self._seats[seat]

    def _start(self, seat, settings):
        self._settings[seat] = settings
        self._seats[seat] = self.world.start(**settings)
        return self._seats[seat]

    def _end(self, seat, how):
        running, self._seats[seat] = self._seats[seat], None
        if running:
            how(running)

    def _promote(self, seat):
        for each in (self._seats, self._settings):
            each[0], each[seat] = each[seat], each[0]

    def _step(self, depth):
        steps = sorted(self.world.model.steps, reverse=True)
        return steps[depth % len(steps)] if steps else depth

    @initialize(
        on_s3=st.sampled_from([False, False, False, True]),  # It costs three times as much.
        may_exit=st.booleans(),
        umask=st.sampled_from([0o022, 0o027, 0o077]),
        settings=st.lists(settings, min_size=3, max_size=3),
        steps=st.integers(0, 3),
    )
    def begin(self, on_s3, may_exit, umask, settings, steps):
        self.may_exit = may_exit
        self.world = World(self.cluster, on_s3, umask)
        self._settings = list(settings)
        self.guarded(lambda: [self.world.save(self.job(0)) for _ in range(steps)])

    # Training.

    @operation()
    def save(self):
        self.world.save(self.job(0))

    @operation(seat=st.integers(1, 2))
    def save_as_rival(self, seat):
        self.world.save(self.job(seat))

    @operation(seat=seats)
    def save_and_wait(self, seat):
        self.world.save(self.job(seat))
        self.world.wait(self.job(seat))

    @operation(steps=st.integers(2, 6))
    def save_several(self, steps):
        for _ in range(steps):
            self.world.save(self.job(0))

    @operation(nans=nans, steps=st.integers(1, 3))
    def save_nans(self, nans, steps):
        for _ in range(steps):
            self.world.save(self.job(0), nans)

    @operation(calls=st.integers(0, 400), handler_saves=st.booleans())
    def save_interrupted(self, calls, handler_saves):
        self.world.interrupt(self.job(0), calls, handler_saves)

    @operation(seat=seats)
    def wait(self, seat):
        self.world.wait(self.job(seat))

    @operation(seat=seats)
    def restore(self, seat):
        self.world.restore(self.job(seat))

    @operation(seat=seats, depth=depths)
    def restore_step(self, seat, depth):
        self.world.restore(self.job(seat), self._step(depth))

    @operation(seat=seats, depth=depths)
    def rewind(self, seat, depth):
        self.world.restore(self.job(seat), self._step(depth), rewind=True)

    # Jobs come and go.

    @operation(successor=st.integers(0, 2))
    def save_and_close(self, successor):
        self.world.save(self.job(0))
        self._end(0, self.world.close)
        self._promote(successor)

    @operation(successor=st.integers(0, 2))
    def kill_job(self, successor):
        self._end(0, self.world.kill)
        self._promote(successor)

    @precondition(lambda self: self.may_exit)
    @operation(slow=True)
    def save_and_exit(self):
        self.may_exit = False  # Python takes long to exit.
        self.world.save(self.job(0))
        self._end(0, self.world.exit)

    @operation(seat=st.integers(0, 2), settings=settings)
    def start_job(self, seat, settings):
        self._end(seat, self.world.close)
        self.world.restore(self._start(seat, settings))

    @operation(seat=seats, settings=settings, back=st.sampled_from([0, 0, 1, 3]))
    def start_job_without_restore(self, seat, settings, back):
        self._end(seat, self.world.close)
        running = self._start(seat, settings)
        running.next_step = max(running.next_step - back, 0)

    # A user steps in.

    @operation(node=nodes, depth=depths, closes_first=st.booleans())
    def rewind_by_command(self, node, depth, closes_first):
        if closes_first:
            self._end(0, self.world.close)
        self.world.rewind_by_command(node, self._step(depth))

    @operation(node=nodes)
    def verify(self, node):
        self.world.verify(node)

    @operation(store="directory", node=nodes, ahead=st.integers(0, 2))
    def link(self, node, ahead):
        self.world.link(node, self.job(0).next_step + ahead)

    # Faults.

    @operation(depth=depths, part=st.sampled_from(["data", "data", "manifest"]))
    def damage(self, depth, part):
        self.world.damage(self._step(depth), part)

    @operation(
        place=st.sampled_from([None, 0, 1]),
        spared=st.integers(0, 20),
        failed=st.sampled_from([1, 1, 1, 2, 8, FOREVER]),
        lasts=durations,
    )
    def fail_reads(self, place, spared, failed, lasts):
        self.world.fail(place, "read", spared, failed)
        self._fault_left = lasts + 1

    @operation(
        place=st.sampled_from([0, 1, None]),
        spared=st.integers(0, 20),
        failed=st.sampled_from([1, 1, 2, FOREVER]),
        lasts=durations,
    )
    def fail_writes(self, place, spared, failed, lasts):
        self.world.fail(place, "write", spared, failed)
        self._fault_left = lasts + 1

    @operation(seat=seats, spared=st.integers(0, 20), failed=st.sampled_from([1, 4, 1, FOREVER]))
    def restore_amid_errors(self, seat, spared, failed):
        running = self.job(seat)
        self.world.fail(None, "read", spared, failed)
        self.world.restore(running)
        self.world.heal()

    @operation(slow=True, store="s3", lasts=durations)
    def outage(self, lasts):
        self.world.begin_outage()
        self._fault_left = lasts + 1

    @operation(slow=True, store="s3", saves=st.integers(0, 2), is_killed=st.booleans())
    def expire_token(self, saves, is_killed):
        """The job of the moment works on with its old token, and then dies or gets a new one."""
        running = self.job(0)
        self.world.expire_token()
        for _ in range(saves):
            self.world.save(running)
        if is_killed:
            self._end(0, self.world.kill)
        for running in filter(None, self._seats):
            self.world.refresh_token(running)

    @operation(slow=True, node=nodes)
    def kill_stager(self, node):
        self.world.kill_stager(node)

    @operation(
        slow=True,
        in_mid_write=st.booleans(),
        settings=settings,
        saves=st.integers(0, 2),
        rival_stays=st.booleans(),
    )
    def lose_lease(self, in_mid_write, settings, saves, rival_stays):
        """The job's stager freezes, and a rival starts on the other node."""
        holder = self.job(0)
        self._end(1, self.world.close)
        with self.world.frozen(holder, in_mid_write):
            rival = self._start(1, {**settings, "node": 1 - holder.job.node})
            self.world.restore(rival)
            for _ in range(saves):
                self.world.save(rival)
            self.world.wait(rival)
            if not rival_stays:
                self._end(1, self.world.close)
        self.world.wait(holder)
