"""`stoker run` owns every process of its job: it signals each once, and leaves none behind."""

import os
import signal
import time

import pytest
from support.private_stack import descendants, eventually
from support.supervised_job import PYTHON, SupervisedJob, causes, is_gone

# It reports each SIGTERM or SIGUSR1, and ends at a SIGUSR2. The wakeup descriptor counts signals
# that Python's own handlers would merge.
LISTENER = """
import os, signal
read, write = os.pipe()
os.set_blocking(write, False)
signal.set_wakeup_fd(write)
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda *_: None)
print("listening", os.getpid(), flush=True)
while (number := os.read(read, 1)[0]) != signal.SIGUSR2:
    print("got", number, flush=True)
"""
LAUNCHERS = {
    "python": [*PYTHON, "listener.py"],
    "script": ["bash", "-c", "python listener.py; echo after"],
    "script with a clean-up": [
        "bash",
        "-c",
        "trap 'rm -f lock' EXIT; python listener.py; echo after",
    ],
    "pipeline": ["sh", "-c", "python listener.py | cat"],
    "forwarding script": ["bash", "-c", "trap 'kill $!' TERM; python listener.py & wait; wait"],
}


def to_supervisor(job, number):
    job.signal(number)


def to_group(job, number):
    os.killpg(job.process.pid, number)


def to_every_process(job, number):
    for pid, name in [(job.process.pid, ""), *descendants(job.process.pid).items()]:
        if not name.startswith("stoker-"):
            os.kill(pid, number)


@pytest.mark.parametrize(
    ("launcher", "send"),
    [(launcher, to_supervisor) for launcher in LAUNCHERS]
    + [
        (launcher, send)
        for launcher in ("python", "script")
        for send in (to_group, to_every_process)
    ],
)
def test_the_trainer_gets_a_signal_once(shared_stack, tmp_path, launcher, send):
    (tmp_path / "listener.py").write_text(LISTENER)
    with SupervisedJob(shared_stack, ["--restarts=3"], LAUNCHERS[launcher], cwd=tmp_path) as job:
        (pid,) = job.await_lines("listening")
        send(job, signal.SIGTERM)
        job.await_lines("got")
        # Signals are passed on in order, so a second SIGTERM would come before this one.
        job.signal(signal.SIGUSR2)
        job.process.wait(60)
        assert is_gone(pid)
        assert job.lines("got") == ["15"]
        assert job.lines("listening") == [pid]
        assert "after" not in job.output


@pytest.mark.parametrize("launcher", ["script", "script with a clean-up"])
def test_a_notice_reaches_the_trainer_and_spares_its_script(shared_stack, tmp_path, launcher):
    (tmp_path / "listener.py").write_text(LISTENER)
    with SupervisedJob(shared_stack, [], LAUNCHERS[launcher], cwd=tmp_path) as job:
        job.await_lines("listening")
        job.signal(signal.SIGUSR1)
        assert job.await_lines("got") == ["10"]
        job.signal(signal.SIGUSR2)
        job.finish()
        assert "after" in job.output


def test_an_attempt_is_gone_before_the_next_starts(shared_stack, tmp_path):
    script = """
    if [ $STOKER_ATTEMPT = 2 ]; then
      for pid in $(cat pids); do [ ! -e /proc/$pid ] || exit 9; done
      exit
    fi
    setsid env -i sleep 1000 & echo $! >pids
    (trap '' TERM; sleep 1000 & echo $! >>pids)
    sleep 1000 & echo $! >>pids; kill -STOP $!
    exit 1
    """
    with SupervisedJob(shared_stack, ["--restarts=1"], ["sh", "-c", script], cwd=tmp_path) as job:
        assert [cause for cause, _ in causes(job.finish())] == ["exit", "finished"]


def test_a_killed_supervisor_takes_the_job_with_it(shared_stack, tmp_path):
    command = ["sh", "-c", "setsid sleep 1000 & echo child $!; wait"]
    with SupervisedJob(shared_stack, [], command, cwd=tmp_path) as job:
        (pid,) = job.await_lines("child")
        job.process.kill()
        eventually(lambda: is_gone(pid))


def test_a_daemon_that_the_job_started_outlives_it(stack, tmp_path):
    script = "stoker up >/dev/null; stoker status --json >status-$STOKER_ATTEMPT; exit 1"
    with SupervisedJob(stack, ["--restarts=1"], ["sh", "-c", script], cwd=tmp_path) as job:
        job.finish(1)
    for attempt in (1, 2):
        assert str(stack.pid("stager")) in (tmp_path / f"status-{attempt}").read_text()


def test_a_crash_loop_backs_off_and_is_given_up(shared_stack, tmp_path):
    began = time.monotonic()
    with SupervisedJob(
        shared_stack, ["--restarts=50"], ["sh", "-c", "exit 3"], cwd=tmp_path
    ) as job:
        assert causes(job.finish(3)) == [("exit", None)] * 3
        assert time.monotonic() - began > 5
        assert "giving up: 3 attempts in a row got no further" in job.errors


def test_a_signal_during_the_back_off_ends_the_job(shared_stack, tmp_path):
    with SupervisedJob(
        shared_stack, ["--restarts=50"], ["sh", "-c", "exit 3"], cwd=tmp_path
    ) as job:
        eventually(lambda: "restart 2 of 50" in job.errors)
        job.signal(signal.SIGTERM)
        assert len(job.finish(3)["attempts"]) == 2


@pytest.mark.parametrize("value", ["0", "-5", "soon", "nan", ""])
def test_a_bad_hang_timeout_is_refused(shared_stack, value):
    result = shared_stack.cli("run", f"--hang-timeout={value}", "--", "echo", "ran", check=False)
    assert result.returncode != 0
    assert "--hang-timeout" in result.stderr
    assert result.stdout == ""
