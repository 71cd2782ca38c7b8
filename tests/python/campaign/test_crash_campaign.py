"""A short campaign of faults, and proof that its judge and the soak's rule can say no."""

import json
import sys
from random import Random

import pytest
from support.programs import WITH_SUPPORT

from campaign import contents, enclosure, flatness
from campaign.judge import BOUND, PROGRESS, Judge
from campaign.record import Record


def test_short_campaign_breaks_no_promise(shared_stack):
    if reason := enclosure.refusal():
        pytest.skip(reason)
    command = [sys.executable, "-m", "campaign.crash", "--seed", 7, "--faults", 68, "--json"]
    ran = shared_stack.run(*command, env=WITH_SUPPORT)
    report = json.loads(ran.stdout)
    assert report["violations"] == []
    assert report["total"] >= 68
    targets = ["trainer", "client", "cache", "compile", "stager", "agent", "worker", "executor"]
    assert set(report["faults"]) == {
        *(f"{verb} {target}" for verb in ("kill", "stop") for target in targets),
        *(f"fill {volume}" for volume in ("checkpoints", "cache", "home")),
        *(f"flip {stored}" for stored in ("checkpoint", "cache", "memo")),
        "kill job and stager",
        "fail reads",
        "fail writes",
        "start rival",
        "start stale rival",
    }
    assert {*PROGRESS, "restore from storage", "restore owed a durable step"} <= set(
        report["checked"]
    )
    assert report["checked"]["I/O errors given"] > 0


class History:
    """Tells a judge a made-up record."""

    def __init__(self):
        self.judge = Judge()
        self.now = 0.0
        self.job = 1
        self.faults = 0

    def tell(self, event, pid=1, **fields):
        self.judge.hear({"event": event, "time": self.now, "pid": pid, **fields})

    def call(self, name, results=None, **arguments):
        self.tell("call", call=name, **arguments)
        self.tell("return", arguments.get("pid", 1), **results or {})

    def begin_fault(self, **effects):
        self.faults += 1
        self.tell("fault", number=self.faults, kind="some", **effects)

    def heal(self):
        self.tell("healed", number=self.faults)

    def fault(self, **effects):
        self.begin_fault(**effects)
        self.heal()

    def save(self, step, wait=False, ranks=(0, 1)):
        for name in ["save", "wait"] if wait else ["save"]:
            for rank in ranks:
                self.call(name, run="a", job=self.job, rank=rank, step=step)

    def restore(self, *steps, **results):
        """Each rank gets its step of the first job, or all get the one that is given."""
        self.job += 1
        for rank, step in enumerate(steps * (2 // len(steps))):
            digest = contents.state_digest(step or 0, rank)
            right = {"job": 1, "step": step, "digest": digest, "origin": "storage"}
            self.call("restore", {**right, **results}, run="a", job=self.job, rank=rank)

    def verdict(self):
        return {violation["kind"] for violation in self.judge.violations}


@pytest.fixture
def history():
    return History()


LOST = {"lost checkpoint"}
REFUSED = {"error": "Corrupt", "message": "no checkpoint is intact"}


@pytest.mark.parametrize(("restored", "verdict"), [(2, set()), (1, LOST), (None, LOST)])
def test_durable_step_is_owed_whatever_is_killed(history, restored, verdict):
    history.save(1, wait=True)
    history.save(2, wait=True)
    history.fault(exposes=True)
    history.restore(restored)
    assert history.verdict() == verdict


@pytest.mark.parametrize(
    ("when", "verdict"), [("never", LOST), ("before", LOST), ("during", set()), ("after", set())]
)
def test_staged_step_is_owed_unless_its_stager_or_disk_failed_since(history, when, verdict):
    history.save(1, wait=True)
    history.begin_fault(exposes=when in ("before", "during"))
    if when == "before":
        history.heal()
    history.save(2)
    history.fault(exposes=when == "after")
    history.restore(1)
    assert history.verdict() == verdict


@pytest.mark.parametrize(("restored", "verdict"), [(1, set()), (2, {"wrong restore"})])
def test_step_that_one_rank_saved_is_neither_owed_nor_allowed(history, restored, verdict):
    history.save(1)
    history.save(2, ranks=[0])
    history.restore(restored)
    assert history.verdict() == verdict


def test_step_that_a_restart_found_is_owed_from_then_on(history):
    history.save(1)
    history.restore(1)
    history.fault(exposes=True)
    history.restore(None)
    assert history.verdict() == LOST


@pytest.mark.parametrize(("restored", "verdict"), [(3, set()), (2, set()), (1, LOST)])
def test_flip_excuses_only_its_own_step(history, restored, verdict):
    for step in (1, 2, 3):
        history.save(step, wait=True)
    history.fault(run="a", step=3)
    history.restore(restored)
    assert history.verdict() == verdict


@pytest.mark.parametrize(("flipped", "verdict"), [([], LOST), ([3, 4], LOST), ([2, 3, 4], set())])
def test_refusal_needs_every_kept_step_to_be_flipped(history, flipped, verdict):
    for step in (1, 2, 3, 4):
        history.save(step, wait=True)
    history.fault()
    for step in flipped:
        history.fault(run="a", step=step)
    history.restore(None, **REFUSED)
    assert history.verdict() == verdict


@pytest.mark.parametrize(
    ("results", "verdict"),
    [
        ({"step": 2}, set()),
        ({"error": "StorageError", "message": ""}, set()),
        ({"step": 1}, LOST),
        (REFUSED, LOST),
    ],
)
def test_read_error_may_fail_a_restore_but_is_no_damage(history, results, verdict):
    history.save(1, wait=True)
    history.save(2, wait=True)
    history.begin_fault(exposes=True, errs=True)
    history.restore(results.get("step"), **results)
    assert history.verdict() == verdict


def test_restore_must_work_once_the_read_errors_are_over(history):
    history.fault(errs=True)
    history.restore(None, error="StorageError", message="")
    assert history.verdict() == {"wrong error"}


RIVAL = {"pid": 2, "run": "a", "job": 9, "rank": 0}


def rival_restores(history, step):
    digest = contents.state_digest(step, 0)
    history.call(
        "restore", {"job": 1, "step": step, "digest": digest, "origin": "storage"}, **RIVAL
    )


@pytest.mark.parametrize(("is_stale", "verdict"), [(False, set()), (True, {"two writers"})])
def test_rival_may_store_a_step_only_if_it_has_seen_all_others(history, is_stale, verdict):
    history.save(1, wait=True)
    rival_restores(history, 1)
    if is_stale:
        history.save(2, wait=True)
    for call in ("save", "wait"):
        history.call(call, **RIVAL, step=2)
    assert history.verdict() == verdict


@pytest.mark.parametrize(("restored", "verdict"), [(3, set()), (2, set()), (1, LOST)])
def test_live_job_owes_a_rival_only_its_durable_steps(history, restored, verdict):
    history.save(1, wait=True)
    history.save(2, wait=True)
    history.save(3)
    rival_restores(history, restored)
    assert history.verdict() == verdict


@pytest.mark.parametrize(("has_rival", "verdict"), [(True, set()), (False, {"wrong error"})])
def test_only_a_rival_excuses_a_refused_save(history, has_rival, verdict):
    history.save(1, wait=True)
    history.fault()
    if has_rival:
        rival_restores(history, 1)
    history.call("save", {"error": "AlreadyExists", "message": ""}, run="a", job=1, rank=0, step=2)
    assert history.verdict() == verdict


def test_wrong_contents_are_caught_even_in_a_flipped_step(history):
    history.save(1, wait=True)
    history.fault(run="a", step=1)
    history.restore(1, digest=contents.state_digest(1, 0))  # On rank 1 too.
    assert history.verdict() == {"wrong restore"}


def test_ranks_that_restore_different_steps_are_caught(history):
    history.save(1)
    history.save(2)
    history.restore(2, 1)
    assert history.verdict() == {"wrong restore"}


@pytest.mark.parametrize(("got", "verdict"), [(4, set()), (5, {"wrong hit"})])
@pytest.mark.parametrize("call", ["lookup", "put", "build"])
def test_value_of_another_key_is_a_wrong_hit(history, call, got, verdict):
    value, kernel = contents.digest(contents.value(got)), contents.kernel_digest(got, [9])
    results = {"outcome": "hit", "origin": "cache", "digest": kernel if call == "build" else value}
    history.call(call, results, key=4, salts=[9])
    assert history.verdict() == verdict


@pytest.mark.parametrize(("ran", "verdict"), [([2, 3], set()), ([2], {"wrong launch"})])
def test_launch_that_is_silently_dropped_is_caught(history, ran, verdict):
    history.call("launch", {"digest": contents.kernel_digest(4, ran)}, key=4, salts=[2, 3])
    assert history.verdict() == verdict


@pytest.mark.parametrize(("after", "verdict"), [(BOUND - 1, set()), (BOUND + 1, {"hang"})])
@pytest.mark.parametrize("ending", ["returns", "is killed", "meets another stop"])
def test_call_must_end_within_the_bound_once_nothing_is_stopped(history, ending, after, verdict):
    history.tell("call", call="device")
    history.begin_fault(stops=True)
    history.now += 10 * BOUND
    history.heal()
    history.now += after
    if ending == "returns":
        history.tell("return")
    elif ending == "is killed":
        history.tell("exit", process=1, name="launch-0", status=-9, killed=True)
    else:
        history.begin_fault(stops=True)
    assert history.verdict() == verdict


def test_call_that_never_ends_is_a_hang_and_idleness_is_no_pass(history):
    history.tell("call", call="device")
    history.now += BOUND + 1
    history.tell("end")
    assert history.verdict() == {"hang", "no progress"}


@pytest.mark.parametrize(
    ("call", "error", "verdict"),
    [
        ("launch", "KernelFault", set()),
        ("launch", "Internal", {"wrong error"}),
        ("build", "CompileError", {"wrong error"}),
    ],
)
def test_fault_excuses_only_the_errors_that_it_can_cause(history, call, error, verdict):
    history.fault()
    history.call(call, {"error": error, "message": ""})
    assert history.verdict() == verdict


def test_client_that_goes_on_failing_after_the_fault_is_caught(history):
    history.fault()
    failure = {"error": "KernelFault", "message": ""}
    for _ in range(20):
        history.call("launch", failure)
    assert history.verdict() == {"wrong error"}


@pytest.mark.parametrize("status", [-9, -11])
def test_daemon_that_dies_by_itself_is_caught(history, status):
    history.tell("exit", process=5, name="stoker-cache", status=status, killed=False)
    assert history.verdict() == {"crash"}


def test_record_is_read_past_a_line_that_a_kill_cut_short(tmp_path):
    record = Record(tmp_path / "record")
    record.write("first")
    with open(tmp_path / "record", "a") as file:
        file.write('{"event": "cut sh')
    assert [event["event"] for event in record.news()] == ["first"]
    record.write("second")
    assert [event["event"] for event in record.news()] == ["second"]


@pytest.mark.parametrize(
    ("measure", "level", "leak_a_minute"),
    [
        ("memory MiB", 60, 0.5),
        ("descriptors", 100, 1.5),
        ("threads", 12, 0.5),
        ("disk MiB", 16, 0.5),
    ],
)
def test_soak_tells_a_leak_from_warming_up_and_bursts(measure, level, leak_a_minute):
    def is_flat(leak):
        random = Random(1)
        values = [
            level * min(second / 200, 1) * random.choice([1] * 9 + [3]) + leak * second / 60
            for second in range(1200)
        ]
        [trend] = flatness.trends([{("cache", measure): value} for value in values])
        return trend["flat"]

    assert is_flat(0)
    assert not is_flat(leak_a_minute)
