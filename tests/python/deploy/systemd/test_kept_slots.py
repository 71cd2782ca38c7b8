"""What systemd's descriptor store carries from one stager to the next."""

import json
import signal

import pytest
from support.hosts.machine import PYTHON
from support.private_stack import eventually
from support.programs import PROGRAMS

UNIT = "stoker-stager@ann"


class Saver:
    def __init__(self, machine, user, *arguments):
        self.machine = machine
        self.process = machine.start(*PYTHON, PROGRAMS / "stepwise_saver.py", *arguments, user=user)
        self.pid = self("pid")

    def __call__(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the saver failed at {request}"
        return json.loads(answer)

    def save(self, step, durable=False):
        self("begin", step, durable)
        self("finish")

    def kill(self):
        if self.process.poll() is None:
            self.machine.signal(self.pid)
        self.process.communicate()


@pytest.fixture
def saver(machine, request):
    """Starts savers on one directory, with a stager that holds nothing."""
    machine.run("systemctl", "stop", UNIT)
    machine.run("systemctl", "start", UNIT)

    def start(user="ann", rank=0, ranks=1):
        started = Saver(machine, user, "run-" + request.node.name, rank, ranks)
        request.addfinalizer(started.kill)
        return started

    return start


def crash(machine):
    pid = machine.pid(UNIT)
    machine.signal(pid)
    machine.await_successor(UNIT, pid)


def await_stored_slots(machine, count):
    # Each slot has its memory and its record there, and they share their directory.
    expected = 2 * count + 1 if count else 0
    eventually(lambda: int(machine.show(UNIT, "NFileDescriptorStore")) == expected)


def test_a_script_resumes_from_memory_after_it_and_its_stager_are_killed(machine):
    command = [*PYTHON, PROGRAMS / "crashing_trainer.py", machine.pid(UNIT)]
    result = machine.run("stoker", "run", "--restarts=1", "--", *command, user="ann")
    assert json.loads(result.stdout) == {"step": 2, "source": "memory", "same": True}
    assert machine.private_daemons() == []


def test_a_snapshot_outlives_crashes_and_is_written_when_its_trainer_dies(machine, saver):
    trainer, reader = saver(), saver()
    trainer.save(1)
    for _ in range(2):
        crash(machine)
        assert reader("steps") == {"1": "staged"}
        assert reader("restore", 1, True) == ["memory", True]
    trainer.kill()
    eventually(lambda: reader("steps") == {"1": "committed"})
    assert reader("restore", 1, False) == ["storage", True]


@pytest.mark.parametrize("unit", [UNIT, "stoker.target"])
def test_a_restart_writes_the_newest_step_and_keeps_it_in_memory(machine, saver, unit):
    trainer, reader = saver(), saver()
    trainer.save(1)
    pid = machine.pid(UNIT)
    machine.run("systemctl", "restart", unit)
    machine.await_successor(UNIT, pid)
    assert reader("steps") == {"1": "committed"}
    assert reader("restore", 1, True) == ["memory", True]
    assert reader("restore", 1, False) == ["storage", True]
    assert trainer("wait") is None
    trainer.save(2)
    trainer("close")
    assert reader("restore", 2, True) == ["storage", True]
    await_stored_slots(machine, 0)


def test_a_write_that_a_crash_cut_short_commits_with_no_help_from_the_trainer(
    machine, saver, request
):
    trainer, reader = saver(), saver()
    trainer("begin", 1, True)
    # The stager reads this file before it writes a step, and a pipe keeps it waiting.
    control = f"run-{request.node.name}/.stoker/id"
    machine.run("mv", control, "set-aside", user="ann")
    machine.run("mkfifo", control, user="ann")
    trainer("finish")
    assert machine.metrics("stager", "ann")["stoker_stager_pending_writes"] == 1
    machine.signal(machine.pid(UNIT), signal.SIGSTOP)
    machine.run("mv", "set-aside", control, user="ann")
    assert not machine.path(f"/home/ann/run-{request.node.name}/step-1/stoker.json").exists()
    crash(machine)
    eventually(lambda: reader("steps") == {"1": "committed"})
    assert reader("restore", 1, False) == ["storage", True]
    assert trainer("wait") is None


def test_a_half_filled_slot_is_never_offered_and_its_save_can_still_end(machine, saver):
    trainer, reader = saver(), saver()
    trainer.save(1)
    trainer.save(2)
    trainer("begin", 3, False)
    await_stored_slots(machine, 2)
    crash(machine)
    assert reader("steps") == {"2": "staged"}
    assert reader("restore", 2, True) == ["memory", True]
    await_stored_slots(machine, 1)
    trainer("finish")
    crash(machine)
    assert reader("restore", 3, True) == ["memory", True]


def test_the_parts_of_several_ranks_commit_after_all_die_with_their_stager(machine, saver):
    ranks, reader = [saver(rank=rank, ranks=2) for rank in range(2)], saver()
    for rank in ranks:
        rank.save(1)
    machine.signal(machine.pid(UNIT), signal.SIGSTOP)
    for rank in ranks:
        rank.kill()
    crash(machine)
    eventually(lambda: reader("steps") == {"1": "committed"})
    assert reader("restore", 1, True) == ["memory", True]


def test_a_save_that_failed_is_not_revived_by_the_next_stager(machine, saver, request):
    trainer, reader = saver(), saver()
    trainer("begin", 1, True)
    machine.run("chmod", "-w", f"run-{request.node.name}", user="ann")
    trainer("finish")
    assert "Permission denied" in trainer("wait")
    machine.run("chmod", "u+w", f"run-{request.node.name}", user="ann")
    crash(machine)
    assert reader("steps") == {}


def test_a_stop_writes_the_newest_step_and_frees_the_memory(machine, saver):
    trainer, reader = saver(), saver()
    trainer.save(1)
    machine.run("systemctl", "stop", UNIT)
    machine.run("systemctl", "start", UNIT)
    await_stored_slots(machine, 0)
    assert reader("restore", 1, True) == ["storage", True]


def test_each_user_has_a_stager_that_writes_as_them(machine, saver, request):
    anns, bobs = saver("ann"), saver("bob")
    anns.save(1)
    bobs.save(2)
    pid = machine.pid("stoker-stager@bob")
    crash(machine)
    assert machine.status("bob")["stager"]["pid"] == pid
    assert machine.status("ann")["stager"]["pid"] == machine.pid(UNIT)
    assert machine.metrics("stager", "ann")["stoker_stager_staged_total"] == 1
    assert machine.run("test", "-x", "/run/stoker/stager-ann", user="bob", check=False).returncode
    for user, trainer, step in [("ann", anns, 1), ("bob", bobs, 2)]:
        trainer("close")
        manifest = f"run-{request.node.name}/step-{step}/stoker.json"
        assert machine.run("stat", "-c%U", manifest, user=user).stdout == f"{user}\n"
