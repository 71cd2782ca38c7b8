"""A restart goes on from the stager's memory while its dead job's step is still being written."""

import contextlib
import json

import torch
import torch.distributed as dist
from support.checkpoint.jobs import KILLED, die, run_job
from support.checkpoint.numbered_steps import listed, script, state_of
from support.private_stack import eventually

import stoker


def own_state(rank, step):
    return {"w": state_of(step)["w"] + rank}


def die_while_storage_stalls(rank, directory, storage):
    checkpoints = stoker.Checkpointer(directory)
    checkpoints.save(1, own_state(rank, 1)).wait()
    if rank == 0:
        storage.hold_creation("step-2/")
    dist.barrier()
    checkpoints.save(2, own_state(rank, 2))
    dist.barrier()
    die()


def kill_job(storage, ranks, directory):
    assert run_job(ranks, die_while_storage_stalls, directory, storage) == [KILLED] * ranks

    def has_stager_noticed():
        with contextlib.suppress(FileNotFoundError):
            leases = [json.loads(file.read_text()) for file in directory.glob(".stoker/*.lease")]
            return [lease["finishing"] for lease in leases] == [True] * ranks
        return False

    eventually(has_stager_noticed)


def train_on(rank, directory, storage):
    checkpoints, state = stoker.Checkpointer(directory, keep=2), own_state(rank, 0)
    for step in checkpoints.steps(state, 5, every=1):
        assert torch.equal(state["w"], own_state(rank, step - 1)["w"])
        state["w"].copy_(own_state(rank, step)["w"])
        if step == 4:  # The restart has restored, and has saved step 3.
            committed = [file.parent.name for file in directory.glob("*/stoker.json")]
            dist.barrier()
            storage.release()
    return checkpoints.restored_from, committed


def test_every_rank_restores_and_saves_before_the_write_has_ended(tmp_path, stack, storage):
    kill_job(storage, 2, tmp_path)
    assert run_job(2, train_on, tmp_path, storage) == [("memory", ["step-1"])] * 2
    assert listed(stack, tmp_path) == {4: "committed", 3: "committed"}


def restore_on_two_nodes(rank, directory, storage):
    with stoker.Checkpointer(directory) as checkpoints:
        gather, calls = checkpoints._ranks.gather, []

        def release_once_the_stagers_have_answered(value):
            calls.append(gathered := gather(value))
            if len(calls) == 3:
                storage.release()
            return gathered

        checkpoints._ranks.gather = release_once_the_stagers_have_answered
        step = checkpoints.restore(state := own_state(rank, 0))
    assert torch.equal(state["w"], own_state(rank, 2)["w"])
    return step, checkpoints.restored_from


def test_ranks_on_another_node_make_all_wait_for_the_same_step(
    tmp_path, stack, shared_stack, storage
):
    kill_job(storage, 2, tmp_path)
    homes = [stack.home, shared_stack.home]
    restored = run_job(2, restore_on_two_nodes, tmp_path, storage, homes=homes)
    assert restored == [(2, "memory"), (2, "storage")]


def test_a_restart_with_nothing_left_to_do_fails_if_the_write_does(tmp_path, stack, storage):
    kill_job(storage, 1, tmp_path)
    job = script("""
        checkpoints = stoker.Checkpointer(sys.argv[1])
        print(checkpoints.restore(state_of(0)))
        open(sys.argv[2] + ".new", "w").write("fail create step-2/")
        os.replace(sys.argv[2] + ".new", sys.argv[2])
    """)
    ended = stack.run(*job, tmp_path, stack.home / "fault", check=False)
    assert (ended.returncode, ended.stdout) == (1, "2\n")
    assert "step 2 was restored from the stager's memory, and cannot be written" in ended.stderr
    storage.release()
    eventually(lambda: listed(stack, tmp_path) == {2: "committed", 1: "committed"})
