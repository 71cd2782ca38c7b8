"""No call reports success for a step that a store has not taken, and no only copy is dropped."""

import collections
import contextlib
import itertools
import time

import pytest
from support.checkpoint.numbered_steps import listed, restored, save_steps, script, state_of
from support.private_stack import eventually
from support.stores.mock_store import MockStore, use_endpoint

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*(lock|was skipped)")

RUN = "s3://bucket/run"
AWAY = 503, "ServiceUnavailable"


@pytest.fixture
def store(stack, tmp_path, monkeypatch):
    with MockStore() as store:
        use_endpoint(monkeypatch, tmp_path, store.endpoint)
        monkeypatch.setenv("AWS_SESSION_TOKEN", "old")
        stack.configure('[stager]\nlease_time = "1s"\nstop_timeout = "1s"\n')
        yield store
        store.fault = lambda _: None
        stack.cli("down")


def committed(store):
    keys = [key for key in list(store.objects) if key.endswith("/stoker.json")]
    return sorted(int(key.split("/")[-2].removeprefix("step-")) for key in keys)


def refuse_step(store, step, answer=AWAY):
    """From the first request for that step on, the store refuses all that the old token signs."""
    began = []

    def fault(request):
        began.extend([True] * (f"/step-{step}/" in request.key))
        return answer if began and request.headers["x-amz-security-token"] == "old" else None

    store.fault = fault


def die_after_saving(stack, steps):
    job = script("""
        checkpoints = stoker.Checkpointer(sys.argv[1])
        for step in map(int, sys.argv[2:]):
            checkpoints.save(step, state_of(step))
        os.kill(os.getpid(), 9)
    """)
    assert stack.run(*job, RUN, *steps, check=False).returncode == -9


@pytest.mark.parametrize("restores", [True, False])
def test_a_first_save_during_an_outage_is_staged_and_written_later(store, restores):
    with stoker.Checkpointer(RUN) as checkpoints:
        if restores:
            checkpoints.restore({})
        store.fault = lambda _: AWAY
        assert not checkpoints.save(1000, state_of(1000)).skipped
        store.fault = lambda _: None
    assert restored(RUN) == 1000


@pytest.mark.parametrize(
    ("losses", "kept"),
    [((5, 1, 3, 4, 2, 3), [1, 5]), ((1, 2, 3, 4, 5, 6), [0, 5]), ((6, 5, 4, 3, 2, 1), [5])],
)
def test_a_best_step_is_not_replaced_unwritten_during_an_outage(store, losses, kept):
    with stoker.Checkpointer(RUN, keep=1, keep_best=1, metric="loss") as checkpoints:
        checkpoints.save(0, state_of(0), {"loss": losses[0]}).wait()
        store.fault = lambda _: AWAY
        # These return, so the steps that are not the best do not hold up training.
        for step, loss in enumerate(losses[1:], 1):
            checkpoints.save(step, state_of(step), {"loss": loss})
        store.fault = lambda _: None
    assert committed(store) == kept
    assert restored(RUN, step="best") == kept[0]


def test_a_claim_that_an_outage_put_off_still_guards_the_steps_that_are_there(store):
    save_steps(RUN, [5])
    store.fault = lambda _: AWAY
    checkpoints = stoker.Checkpointer(RUN, keep=1)
    checkpoints.save(1, state_of(1))
    store.fault = lambda _: None
    with pytest.raises(stoker.AlreadyExists, match="already holds step 5"):
        checkpoints.close()
    assert committed(store) == [5]


def test_a_fresh_token_in_the_environment_is_used(store, monkeypatch):
    refuse_step(store, 2, (400, "ExpiredToken"))
    with stoker.Checkpointer(RUN, timeout=60) as checkpoints:
        checkpoints.save(1, state_of(1)).wait()
        checkpoints.save(2, state_of(2))
        monkeypatch.setenv("AWS_SESSION_TOKEN", "fresh")
    assert committed(store) == [1, 2]


def test_a_restart_with_a_fresh_token_stores_and_restores_what_the_dead_job_left(
    store, stack, monkeypatch
):
    refuse_step(store, 2, (400, "ExpiredToken"))
    die_after_saving(stack, [1, 2, 3])
    monkeypatch.setenv("AWS_SESSION_TOKEN", "fresh")
    assert restored(RUN) == 3
    assert committed(store)[-1] == 3


def test_save_raises_once_storage_is_its_timeout_behind_and_the_step_is_kept(store):
    refuse_step(store, 2)
    with stoker.Checkpointer(RUN, timeout=1) as checkpoints:
        with pytest.raises(stoker.Outage, match=r"no step has reached storage.*503"):
            for step in itertools.count(1):
                checkpoints.save(step, state_of(step))
        store.fault = lambda _: None
        eventually(lambda: step in committed(store))


def test_a_step_that_keep_every_keeps_is_not_replaced_in_an_outage(store):
    refuse_step(store, 10)
    with stoker.Checkpointer(RUN, keep=1, keep_every=10) as checkpoints:
        for step in range(9, 16):
            checkpoints.save(step, state_of(step))
        store.fault = lambda _: None
    assert committed(store) == [10, 15]


def test_the_only_copy_outlasts_the_lifetime_and_other_jobs_need_for_memory(store, stack, tmp_path):
    settings = 'lease_time = "1s"\nsnapshot_lifetime = "1ms"\nmemory_budget = "100 KiB"'
    stack.configure(f"[stager]\n{settings}\n")
    refuse_step(store, 2)
    die_after_saving(stack, [1, 2])
    eventually(lambda: stack.metrics("stager")["stoker_stager_storage_outages"])
    with pytest.warns(RuntimeWarning, match="straight to storage"):
        save_steps(tmp_path / "other", [1])
    store.fault = lambda _: None
    eventually(lambda: committed(store) == [1, 2])
    eventually(lambda: stack.metrics("stager")["stoker_stager_orphaned_bytes"] == 0)


def test_down_keeps_trying_a_store_that_is_away(store, stack):
    stack.configure('[stager]\nlease_time = "1s"\n')
    refuse_step(store, 2)
    die_after_saving(stack, [1, 2])
    refusals = iter([AWAY] * 12)
    store.fault = lambda _: next(refusals, None)
    stack.cli("down")
    assert committed(store) == [1, 2]


def test_down_fails_naming_the_step_and_only_force_stops_the_stager(store, stack):
    refuse_step(store, 2)
    die_after_saving(stack, [1, 2])
    refused = stack.cli("down", check=False)
    assert (refused.returncode, f"{RUN}/step-2" in refused.stderr) == (1, True)
    assert stack.status()["stager"]["healthy"]

    forced = stack.cli("down", "--force", check=False)
    assert (forced.returncode, stack.pid("stager")) == (1, None)
    [copy] = stack.home.glob("hosts/*/stager/unwritten/*")
    assert str(copy.parent) in forced.stderr
    assert (listed(stack, copy), restored(copy)) == ({2: "committed"}, 2)


def test_close_raises_if_the_last_step_had_neither_memory_nor_a_store(store, stack):
    stack.configure('[stager]\nmemory_budget = "1 KiB"\n')
    checkpoints = stoker.Checkpointer(RUN)
    with pytest.warns(RuntimeWarning, match="straight to storage"):
        checkpoints.save(1, state_of(1))
    refuse_step(store, 2)
    assert checkpoints.save(2, state_of(2)).skipped
    with pytest.raises(stoker.Outage, match="the newest step is not in storage"):
        checkpoints.close()
    assert committed(store) == [1]


def test_no_key_is_written_twice_in_a_second(store, stack):
    stack.configure("")
    writes = collections.defaultdict(list)

    def note(request):
        if request.method == "PUT":
            writes[request.key].append(time.monotonic())

    store.fault = note
    with contextlib.closing(stoker.Checkpointer(RUN, keep=1)) as checkpoints:
        for step in range(5):
            checkpoints.save(step, state_of(step)).wait()
        eventually(lambda: any(len(times) > 1 for times in list(writes.values())))
    assert min(b - a for times in writes.values() for a, b in itertools.pairwise(times)) >= 1
