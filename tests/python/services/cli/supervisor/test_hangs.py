"""`stoker run` finds a job that hangs, and leaves alone one that is only slow."""

import contextlib
import pickle
import re
import socket
import threading
import time
from pathlib import Path

import pytest
from support.private_stack import eventually
from support.supervised_job import PYTHON, TRAINER, SupervisedJob, causes, torchrun

QUICK = {"STOKER_MIN_HANG_TIMEOUT": "3"}
PAUSE = 6


def stacks_shown(errors):
    """The innermost function of each stack in the report, by the ranks that share it."""
    stacks = re.findall(r"^  (ranks? [-\d, ]+):\n((?:    .*\n)+)", errors, re.MULTILINE)
    return {ranks: stack.split()[-1] for ranks, stack in stacks}


def test_the_rank_that_hangs_is_named_and_each_stack_is_shown_once(shared_stack, tmp_path):
    command = [*torchrun(3), TRAINER, 8, "1:5:1:deadlock"]
    env = QUICK | {"TORCH_FR_BUFFER_SIZE": "100"}
    with SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path, env=env) as job:
        report = job.finish()
        assert causes(report) == [("hang", 1), ("finished", None)]
        assert report["attempts"][0]["seconds_lost"] > 3
        assert "rank 1 is not in the collective where the rest wait" in job.errors
        assert stacks_shown(job.errors) == {
            "ranks 0, 2": "_engine_run_backward",
            "rank 1": "deadlock",
        }
        folder = Path(re.search("flight recorder are saved in (.*)", job.errors)[1])
    assert pickle.loads((folder / "rank_0").read_bytes())["entries"]


def test_a_stopped_rank_is_named(shared_stack, tmp_path):
    command = [*torchrun(2), TRAINER, 8, "1:5:1:stop"]
    with SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path, env=QUICK) as job:
        assert causes(job.finish()) == [("hang", 1), ("finished", None)]
        assert "rank 1 is stopped" in job.errors
        assert stacks_shown(job.errors)["rank 1"] == "stop"


def test_a_lone_process_may_hang_in_native_code_or_in_its_loader(shared_stack, tmp_path):
    command = [*PYTHON, TRAINER, 8, "1:3:0:deadlock_holding_python", "2:6:0:stuck_data"]
    with SupervisedJob(shared_stack, ["--restarts=2"], command, cwd=tmp_path, env=QUICK) as job:
        assert causes(job.finish()) == [("hang", 0), ("hang", 0), ("finished", None)]
        assert "in deadlock_holding_python" in job.errors
        assert "in stuck_data" in job.errors


def serve_slowly(server, size):
    with server.accept()[0] as client:
        while data := client.recv(1 << 16):
            time.sleep(PAUSE * len(data) / size)


def test_slow_work_on_one_rank_is_no_hang(shared_stack, tmp_path):
    kinds = ["evaluate", "sleep", "slow_data", "run_compiler", "upload"]
    troubles = [f"1:{2 + at}:{at % 2}:{kind}" for at, kind in enumerate(kinds)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        size = 16 << 20
        threading.Thread(target=serve_slowly, args=(server, size), daemon=True).start()
        env = QUICK | {
            "PAUSE_SECONDS": str(PAUSE),
            "UPLOAD_PORT": str(server.getsockname()[1]),
            "UPLOAD_BYTES": str(size),
        }
        command = [*torchrun(2), TRAINER, 8, *troubles]
        options = ["--restarts=1", "--no-standby"]
        with SupervisedJob(shared_stack, options, command, cwd=tmp_path, env=env) as job:
            assert causes(job.finish()) == [("finished", None)]
            assert job.lines("trouble") == kinds


def test_a_number_of_seconds_counts_only_steps_and_heartbeats(shared_stack, tmp_path):
    command = [*PYTHON, TRAINER, 8, "1:2:0:beat", "1:5:0:loop_for_ever"]
    options, env = ["--restarts=1", "--hang-timeout=2"], {"PAUSE_SECONDS": "4"}
    with SupervisedJob(shared_stack, options, command, cwd=tmp_path, env=env) as job:
        report = job.finish()
        assert causes(report) == [("hang", 0), ("finished", None)]
        assert report["attempts"][0]["last_step"] == 4


# It takes one step, and then shows no sign until it can open the pipe.
BLOCKED = "import stoker; stoker.heartbeat(); print('blocked', flush=True); open('pipe').read()"


@pytest.mark.parametrize(
    ("options", "env", "reason"),
    [
        ([], {}, "it has no restart left"),
        (["--restarts=1"], {"RANK": "0", "WORLD_SIZE": "2"}, "it may be waiting for ranks"),
    ],
)
def test_a_hang_that_a_restart_would_not_mend_is_only_reported(
    shared_stack, tmp_path, options, env, reason
):
    shared_stack.run("mkfifo", tmp_path / "pipe")
    command = [*PYTHON, "-c", BLOCKED]
    with SupervisedJob(shared_stack, options, command, cwd=tmp_path, env=QUICK | env) as job:
        eventually(lambda: f"it is left running, since {reason}" in job.errors)
        (tmp_path / "pipe").write_text("")
        assert causes(job.finish()) == [("finished", None)]


def test_a_second_hang_at_one_step_doubles_the_limit(shared_stack, tmp_path):
    command = [*PYTHON, TRAINER, 8, "*:4:0:sleep"]
    options, env = ["--restarts=5", "--hang-timeout=4"], {"PAUSE_SECONDS": "6.5"}
    with SupervisedJob(shared_stack, options, command, cwd=tmp_path, env=env) as job:
        assert causes(job.finish()) == [("hang", 0), ("hang", 0), ("finished", None)]


SPIN = """
#include <time.h>
extern "C" void spin(int seconds) {
  for (time_t end = time(0) + seconds; time(0) < end;) {
    for (volatile int i = 0; i < 10000000; i = i + 1) {}
  }
}
"""
# The same native loop is work in one library, and a wait for the device in the other.
SPINNING = f"""
import ctypes, os, stoker
driver, work = ctypes.CDLL("./libcuda.so.1"), ctypes.CDLL("./libwork.so")
stoker.heartbeat()
if os.environ["STOKER_ATTEMPT"] == "1":
    work.spin({PAUSE})
    print("worked", flush=True)
    driver.spin(1000)
"""


def test_spinning_in_the_gpus_driver_is_a_hang_and_other_computing_is_not(shared_stack, tmp_path):
    (tmp_path / "spin.cpp").write_text(SPIN)
    for name in ("libcuda.so.1", "libwork.so"):
        shared_stack.run("g++", "-shared", "-fPIC", "spin.cpp", "-o", name, cwd=tmp_path)
    command = [*PYTHON, "-c", SPINNING]
    with SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path, env=QUICK) as job:
        assert causes(job.finish()) == [("hang", 0), ("finished", None)]
        assert job.output == "worked\n"


WAITS = f"""
import asyncio, multiprocessing, os, select, subprocess, sys, threading, time, stoker
from concurrent.futures import ThreadPoolExecutor
in_thread = lambda work: ThreadPoolExecutor().submit(work).result()
if sys.argv[1] == "for_more_work":
    with multiprocessing.Pool(1) as pool:
        pool.apply(stoker.heartbeat)
        for _ in range({PAUSE} * 2):
            time.sleep(0.5)
    sys.exit()
stoker.heartbeat()
held = threading.Lock()
held.acquire()
{{
    "in_select": lambda: select.select([os.pipe()[0]], [], [], {PAUSE}),
    "for_lock": lambda: held.acquire(timeout={PAUSE}),
    "for_asyncio": lambda: in_thread(lambda: asyncio.run(asyncio.sleep({PAUSE}))),
    "for_event": lambda: in_thread(lambda: threading.Event().wait({PAUSE})),
    "for_child": lambda: subprocess.run(
        [sys.executable, "-c", "import asyncio; asyncio.run(asyncio.sleep({PAUSE}))"]
    ),
}}[sys.argv[1]]()
"""


def test_a_wait_with_a_timeout_is_no_hang(shared_stack, tmp_path):
    def start(kind):
        command = [*PYTHON, "-c", WAITS, kind]
        return SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path, env=QUICK)

    kinds = ["in_select", "for_lock", "for_asyncio", "for_event", "for_child", "for_more_work"]
    with contextlib.ExitStack() as stack:
        jobs = {kind: stack.enter_context(start(kind)) for kind in kinds}
        endings = {kind: job.process.wait(60) == 0 and job.errors for kind, job in jobs.items()}
    assert [kind for kind, errors in endings.items() if not errors or "hang" in errors] == []
