"""A short search for a broken property, and sequences that only a long one would meet.

`scripts/protocol-test` runs a long search.
"""

import itertools

import pytest

from . import contents
from .cluster import Cluster
from .search import describe, search
from .world import World


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def world(cluster, request):
    world = World(cluster, on_s3=request.param == "s3", umask=0o022)
    yield world
    world.clear(has_failed=False)


def test_no_mix_of_operations_breaks_a_property(cluster, capsys):
    search(cluster, seed=1, operations=1000)
    with capsys.disabled():
        print(f"\n{describe(cluster.operations, cluster.situations)}")
    # A search that met none of these would have proved nothing.
    assert {
        "step pruned",
        "success was true",
        "restore was right",
        "rewind lasted",
        "save raised AlreadyExists",
        "I/O error struck",
    } <= set(cluster.situations)


@pytest.mark.parametrize("world", ["directory"], indirect=True)
def test_link_does_not_stand_in_for_the_last_step_without_nans(world):
    job = world.start(0, keep=1)
    world.save(job)
    world.wait(job)
    world.link(0, step=2)
    world.restore(job)
    world.save(job, nans={"a"})
    world.close(job)
    assert sorted(world.model.steps) == [1, 2, 3]


@pytest.mark.parametrize("world", ["directory", "s3"], indirect=True)
def test_step_saved_again_with_a_nan_does_not_replace_the_last_without_one(world):
    job = world.start(0, keep=1, storage_every=3)
    world.save(job)
    world.wait(job)
    world.save(job)
    world.restore(job, step=1)
    world.save(job, nans={"a"})
    world.close(job)
    assert sorted(bool(save.nans) for save in world.model.stored) == [False, True]


@pytest.mark.parametrize("world", ["s3"], indirect=True)
def test_restart_gets_the_step_of_a_job_whose_token_expired_before_its_first_save(world):
    first = world.start(0)
    world.save(first)
    world.close(first)
    second = world.start(0)
    world.restore(second)
    world.expire_token()
    world.save(second)
    world.kill(second)
    step, _ = world.restore(world.start(0)).result
    assert step == 2


@pytest.mark.parametrize("world", ["directory", "s3"], indirect=True)
def test_job_that_loses_its_lease_in_mid_write_commits_nothing(world):
    holder = world.start(0)
    world.restore(holder)
    with world.frozen(holder, in_mid_write=True):
        rival = world.start(1)
        world.restore(rival)
        rival.next_step = 10
        world.save(rival)
        world.close(rival)
    world.wait(holder)
    assert sorted(world.model.steps) == [1, 10]


@pytest.mark.parametrize("world", ["s3"], indirect=True)
def test_no_failed_read_makes_a_restore_pass_over_the_newest_step(world):
    writer = world.start(0)
    world.save(writer)
    world.save(writer)
    world.close(writer)
    reader = world.start(1)
    for spared in itertools.count():
        world.fail(None, "read", spared, failed=1)
        outcome = world.restore(reader)
        assert outcome.error == "PermissionDenied" or outcome.result[0] == 2
        if not world.cluster.s3.struck:
            break


@pytest.mark.parametrize("world", ["s3"], indirect=True)
@pytest.mark.parametrize("fault", ["begin_outage", "expire_token"])
def test_step_saved_while_the_store_refuses_is_stored_afterwards(world, fault):
    job = world.start(0)
    world.save(job)
    world.wait(job)
    getattr(world, fault)()
    world.save(job)
    assert world.wait(job), "the save should still be on its way"
    world.heal()
    world.refresh_token(job)
    world.finish()
    assert 2 in world.model.steps


@pytest.mark.parametrize("world", ["directory"], indirect=True)
def test_job_that_was_overtaken_restores_the_rivals_step_and_leaves_it_be(world):
    holder = world.start(0, storage_every=10)
    world.restore(holder)
    with world.frozen(holder, in_mid_write=False):
        rival = world.start(1)
        world.restore(rival)
        world.save(rival)
        world.close(rival)
    world.save(holder)  # This one stays in memory, so nothing refuses it yet.
    _, tensors = world.restore(holder).result
    assert contents.number_in(tensors["mark"]) == rival.job.saves[-1].number
    world.close(holder)
    assert world.model.steps[2] is rival.job.saves[-1]


@pytest.mark.parametrize("world", ["directory"], indirect=True)
def test_steps_in_memory_from_before_a_rival_do_not_return_with_a_new_claim(world):
    holder = world.start(0, storage_every=10)
    world.restore(holder)
    with world.frozen(holder, in_mid_write=False):
        rival = world.start(1)
        world.restore(rival)
        world.save(rival)
        world.close(rival)
    world.save(holder)
    world.save(holder)
    world.restore(holder, step=2, rewind=True)
    _, tensors = world.restore(holder).result
    assert contents.number_in(tensors["mark"]) == rival.job.saves[-1].number
    world.close(holder)
    assert world.model.steps[2] is rival.job.saves[-1] and 3 not in world.model.steps
