"""A promoted standby behaves as a new process would, or is not used."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.private_stack import eventually
from support.supervised_job import PYTHON, TRAINER, SupervisedJob, causes, is_gone, torchrun

# An installed library, which reads a variable as it is imported.
LIBRARY = """
import os
MODE = os.environ.get("LIBRARY_MODE")
print("library says hello", flush=True)
"""
# It prints all that it can see of itself. Its first attempt then goes on until it is killed.
SCRIPT = """
import json, os, signal, sys, threading, time
with open("runs", "a") as runs:
    runs.write("x")
if os.path.exists("mode"):
    os.environ["LIBRARY_MODE"] = open("mode").read()
import library, helper, stoker
variables = {k: v for k, v in os.environ.items() if not k.startswith("STOKER_")}
opened = [n for n in range(200) if os.path.exists(f"/proc/self/fd/{n}")]
inherited = filter(os.get_inheritable, opened)
streams = sys.stdin, sys.stdout, sys.stderr
print("facts", json.dumps({
    "argv": sys.argv, "orig_argv": sys.orig_argv, "path": sys.path, "flags": str(sys.flags),
    "main": [__name__, globals().get("__file__"), sys.modules["__main__"].__dict__ is globals()],
    "variables": variables, "cwd": os.getcwd(), "umask": os.umask(0o22),
    "name": open("/proc/self/comm").read(), "threads": threading.active_count(),
    "descriptors": {n: os.readlink(f"/proc/self/fd/{n}") for n in inherited},
    "streams": [(s.name, s.encoding, s.line_buffering) for s in streams],
    "signals": [str(signal.getsignal(n)) for n in range(1, 32)],
    "scheduling": [os.sched_getscheduler(0), os.nice(0), open("/proc/self/oom_score_adj").read()],
    "group": os.getpgrp(), "mode": library.MODE, "helper": helper.VALUE,
}), flush=True)
signal.signal(signal.SIGUSR1, lambda *_: print("got", flush=True))
stoker.heartbeat()
print("pid", os.getpid(), flush=True)
while os.environ["STOKER_ATTEMPT"] == "1" or os.path.exists("stay"):
    stoker.heartbeat()
    time.sleep(0.05)
sys.exit(int(os.environ.get("STATUS", "0")))
"""
SECOND_NEVER_STEPS = """
if os.environ["STOKER_ATTEMPT"] == "2":
    print("stuck", os.getpid(), flush=True)
    signal.pause()
stoker.heartbeat()
"""


class Workplace:
    """A job's folder, beside a virtual environment that has the library and sees Stoker's."""

    def __init__(self, stack, root):
        self.stack, self.folder = stack, root / "my jöb"
        self.folder.mkdir()
        subprocess.run([*PYTHON, "-m", "venv", "--without-pip", root / "venv"], check=True)
        self.python = root / "venv/bin/python"
        (self.packages,) = root.glob("venv/lib/*/site-packages")
        ours = next(each for each in sys.path if (Path(each) / "stoker.pth").exists())
        (self.packages / "stoker").symlink_to(Path(ours) / "stoker")
        (self.packages / "stoker.pth").symlink_to(Path(ours) / "stoker.pth")
        (self.packages / "library.py").write_text(LIBRARY)
        (self.folder / "train.py").write_text(SCRIPT)
        (self.folder / "helper.py").write_text("VALUE = 1\n")

    def start(self, *command, options=(), restarts=1, **more):
        command = command or [self.python, "train.py"]
        return SupervisedJob(
            self.stack, [f"--restarts={restarts}", *options], command, cwd=self.folder, **more
        )


@pytest.fixture
def workplace(shared_stack, tmp_path):
    return Workplace(shared_stack, tmp_path)


def fail_once_ready(job, change=lambda: None):
    (pid,) = job.await_lines("pid")
    job.await_standbys()
    change()
    job.kill_rank(pid)


def facts(job):
    return [json.loads(line) for line in job.lines("facts")]


@pytest.mark.parametrize(
    "arguments",
    [["train.py", "two words", "", "é"], ["-u", "-O", "-m", "train"], ["-c", "import train"]],
    ids=["script", "module", "text"],
)
def test_a_promoted_standby_sees_what_a_new_process_does(workplace, arguments):
    script = 'umask 027; trap "" HUP; exec 7>seven; export GREETING="a b"; "$@"; exit $?'
    command = ["sh", "-c", script, "-", workplace.python, *arguments]
    with workplace.start(*command, env={"STATUS": "7"}) as job:
        fail_once_ready(job)
        assert [each["standby"] for each in job.finish(7)["attempts"]] == [False, True]
        cold, warm = facts(job)
        assert warm == cold
        assert len(job.lines("library says hello")) == 2
    assert (workplace.folder / "runs").read_text() == "xx"


@pytest.mark.parametrize(("number", "is_used"), [(8, True), (3, False)])
def test_a_descriptor_may_have_any_number_that_no_library_has_taken(workplace, number, is_used):
    (workplace.packages / "library.py").write_text("MODE, log = 1, open('log', 'a')")
    script = f'[ "$STOKER_ATTEMPT" = 1 ] && exec 7>out || exec {number}>out; exec "$0" train.py'
    with workplace.start("sh", "-c", script, workplace.python) as job:
        fail_once_ready(job)
        assert job.finish()["attempts"][1]["standby"] == is_used
        assert [list(each["descriptors"])[3:] for each in facts(job)] == [["7"], [str(number)]]


def test_edits_to_the_jobs_own_code_are_seen(workplace):
    def edit():
        (workplace.folder / "helper.py").write_text("VALUE = 222\n")

    with workplace.start() as job:
        fail_once_ready(job, edit)
        assert job.finish()["attempts"][1]["standby"]
        assert [each["helper"] for each in facts(job)] == [1, 222]


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("../venv/lib/*/site-packages/library.py", "MODE = 'new'", "library.py has changed"),
        ("library.py", "MODE = 'new'", "gained or lost a module named library"),
        ("settings", "export LIBRARY_MODE=new", "the variable LIBRARY_MODE has changed"),
        ("mode", "new", "the script set LIBRARY_MODE differently"),
    ],
    ids=["upgraded library", "shadowed library", "launcher's variable", "script's variable"],
)
def test_a_standby_whose_imports_are_out_of_date_is_not_used(workplace, file, text, reason):
    def change():
        next(workplace.folder.glob(file), workplace.folder / file).write_text(text)

    (workplace.folder / "settings").touch()
    with workplace.start("sh", "-c", '. ./settings; exec "$0" train.py', workplace.python) as job:
        fail_once_ready(job, change)
        assert not job.finish()["attempts"][1]["standby"]
        assert [each["mode"] for each in facts(job)] == [None, "new"]
        assert reason in job.errors


def test_a_library_that_is_found_only_at_a_second_try_is_imported_early(workplace):
    (workplace.packages / "vendored").mkdir()
    (workplace.packages / "library.py").rename(workplace.packages / "vendored/library.py")
    probe = "import importlib.util, sys; importlib.util.find_spec('library')\n"
    extend = f"sys.path.append({str(workplace.packages / 'vendored')!r})\n"
    report = "print('early', 'library' in sys.modules)\n"
    (workplace.folder / "train.py").write_text(report.join([probe + extend, SCRIPT]))
    with workplace.start() as job:
        fail_once_ready(job)
        job.finish()
        assert job.lines("early") == ["False", "True"]


def test_a_library_that_draws_random_numbers_is_imported_after_the_scripts_seed(workplace):
    (workplace.packages / "library.py").write_text("import random\nMODE = random.random()")
    (workplace.folder / "train.py").write_text("import random; random.seed(1)\n" + SCRIPT)
    with workplace.start() as job:
        fail_once_ready(job)
        job.finish()
        cold, warm = facts(job)
        assert warm["mode"] == cold["mode"]


@pytest.mark.parametrize("how", ["module", "command", "from a folder"])
def test_the_jobs_own_package_is_not_run_early_though_it_is_installed(workplace, how):
    (package := workplace.packages / "mine").mkdir()
    (package / "__init__.py").touch()
    (package / "log.py").write_text("open('log', 'a').write('x')")
    (package / "train.py").write_text("import mine.log\n" + SCRIPT)
    (workplace.packages / "helper.py").write_text("VALUE = 1")
    arguments = {"module": ["-m", "mine.train"], "from a folder": ["-c", "import mine.train"]}
    arguments["command"] = [workplace.python.with_name("mine")]
    arguments["command"][0].write_text("import mine.log\nfrom mine.train import main\n")
    if how == "from a folder":
        (record := workplace.packages / "mine-1.dist-info").mkdir()
        (record / "direct_url.json").write_text('{"dir_info": {}, "url": "file:///src"}')
        (record / "RECORD").write_text("mine/log.py,,\n")
    with workplace.start(workplace.python, *arguments[how]) as job:
        job.await_standbys()
        assert (workplace.folder / "log").read_text() == "x"


@pytest.mark.parametrize(
    ("set_up", "mode"),
    [
        ("import sys; sys.stderr = open('errors', 'a')", "sys.stderr.name"),
        (
            "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
            "os.sched_getaffinity(0)",
        ),
        ("import sys; sys.modules['csv'] = None", "'csv' in sys.modules"),
    ],
    ids=["stream", "cores", "blocked module"],
)
def test_a_library_sees_what_the_script_has_set_up_for_it(workplace, set_up, mode):
    (workplace.packages / "library.py").write_text(f"import os, sys\nMODE = str({mode})")
    (workplace.packages / "earlier.py").touch()
    (workplace.folder / "train.py").write_text(f"import earlier\n{set_up}\n{SCRIPT}")
    with workplace.start() as job:
        fail_once_ready(job)
        assert job.finish()["attempts"][1]["standby"]
        cold, warm = facts(job)
        assert warm["mode"] == cold["mode"]


def test_a_variable_that_no_library_reads_may_differ(workplace):
    prelude = "import os; os.environ['RUN_NAME'] = os.environ['STOKER_ATTEMPT']"
    (workplace.folder / "train.py").write_text(prelude + SCRIPT)
    with workplace.start() as job:
        fail_once_ready(job)
        assert job.finish()["attempts"][1]["standby"]


def test_a_script_that_starts_again_has_its_input_and_no_old_children(workplace):
    prelude = """
import os, subprocess, sys
print("input", sys.stdin.read().strip(), flush=True)
print("child", subprocess.Popen(["sleep", "1000"]).pid, flush=True)
os.environ["LIBRARY_MODE"] = os.environ["STOKER_ATTEMPT"]
"""
    (workplace.folder / "train.py").write_text(prelude + SCRIPT)
    (workplace.folder / "stay").write_text("text")
    with workplace.start("sh", "-c", 'exec "$0" train.py <stay', workplace.python) as job:
        fail_once_ready(job)
        job.await_lines("pid", 2)
        assert job.lines("input") == ["text"] * 3
        assert [is_gone(pid) for pid in job.lines("child")] == [True, True, False]


def test_a_python_that_lacks_newer_system_calls_has_a_standby(workplace):
    remove = "import os; vars(os).pop('memfd_create', 0); vars(os).pop('pidfd_open', 0)\n"
    (workplace.packages / "old_libc.pth").write_text(remove)
    with workplace.start() as job:
        fail_once_ready(job)
        assert job.finish()["attempts"][1]["standby"]


def test_a_standby_that_has_died_costs_only_a_cold_start(workplace):
    with workplace.start() as job:
        fail_once_ready(job, lambda: job.kill_rank(job.standbys()[0]))
        assert [each["standby"] for each in job.finish()["attempts"]] == [False, False]


def test_a_waiting_standby_yields_to_the_job_and_ends_with_it(workplace):
    with workplace.start() as job:
        (standby,) = job.await_standbys()
        assert os.sched_getscheduler(standby) in (os.SCHED_IDLE, os.SCHED_BATCH)
        assert Path(f"/proc/{standby}/oom_score_adj").read_text() == "1000\n"
        job.signal(signal.SIGTERM)
        job.finish(128 + signal.SIGTERM)
        assert is_gone(standby)


def test_the_next_standby_warms_up_while_a_restart_begins(workplace):
    script = SCRIPT.replace('stoker.heartbeat()\nprint("pid"', SECOND_NEVER_STEPS + 'print("pid"')
    (workplace.folder / "train.py").write_text(script)
    with workplace.start(restarts=2) as job:
        (first,) = job.await_lines("pid")
        (standby,) = job.await_standbys()
        if os.sched_getscheduler(standby) != os.SCHED_IDLE:
            pytest.skip("a process here has no right to return from idle priority")
        job.kill_rank(first)
        (second,) = job.await_lines("stuck")
        job.await_standbys()
        job.kill_rank(second)
        assert job.finish()["attempts"][2]["standby"]


def test_no_standby_restarts_cold(workplace):
    with workplace.start(options=["--no-standby"]) as job:
        job.kill_rank(*job.await_lines("pid"))
        assert [each["standby"] for each in job.finish()["attempts"]] == [False, False]


@pytest.mark.parametrize("to_group", [False, True])
def test_a_promoted_standby_gets_each_signal_once(workplace, to_group):
    (workplace.folder / "stay").touch()
    with workplace.start() as job:
        fail_once_ready(job)
        pid = job.await_lines("pid", 2)[1]
        (os.killpg if to_group else os.kill)(job.process.pid, signal.SIGUSR1)
        job.await_lines("got")
        job.signal(signal.SIGTERM)
        last = job.finish(128 + signal.SIGTERM)["attempts"][1]
        assert (last["cause"], last["standby"]) == ("stopped", True)
        assert len(job.lines("got")) == 1
        eventually(lambda: is_gone(pid))


def test_ranks_that_restart_from_standbys_train_as_if_never_killed(shared_stack, tmp_path):
    def run(name, *troubles):
        (tmp_path / name).mkdir()
        command = [*torchrun(2), TRAINER, 10, *troubles]
        return SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path / name)

    with run("undisturbed") as job:
        job.finish()
        expected = sorted(job.lines("weights"))
    with run("killed", "1:6:1:wait_for_go") as job:
        (rank,) = job.await_lines("waiting")
        job.await_standbys(3)
        job.kill_rank(rank)
        report = job.finish()
        assert sorted(job.lines("weights")) == expected
        assert "standby" not in job.errors.rpartition('{"goodput')[0]
    assert causes(report) == [("signal", 1), ("finished", None)]
    assert report["attempts"][1]["standby"]


COMPILED = """
import os, sys, time, torch
print("early", "torch._inductor.lowering" in sys.modules)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
forward, step = torch.compile(model), torch.compile(optimizer.step)
for _ in range(3):
    forward(torch.randn(4, 8)).square().mean().backward()
    step()
counters = torch._dynamo.utils.counters
print("weights", model[0].weight.sum().item(), counters["stats"]["unique_graphs"])
print("misses", counters["inductor"]["fxgraph_cache_miss"])
print("pid", os.getpid(), flush=True)
while os.environ.get("STOKER_ATTEMPT") == "1":
    time.sleep(0.05)
"""


@pytest.mark.full
def test_a_promoted_standby_hits_the_graphs_of_a_new_process(shared_stack, tmp_path):
    (tmp_path / "train.py").write_text(COMPILED)
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "OMP_NUM_THREADS": "1"}
    bare = shared_stack.run(*PYTHON, "train.py", cwd=tmp_path, env=env).stdout
    command = [*PYTHON, "train.py"]
    with SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path, env=env) as job:
        fail_once_ready(job)
        assert job.finish()["attempts"][1]["standby"]
        assert job.lines("early") == ["False", "True"]
        assert job.lines("misses")[1] == "0"
        cold, warm = job.lines("weights")
    assert warm == cold
    assert f"weights {cold}" in bare


@pytest.mark.parametrize("flags", [[], ["-u"]], ids=["buffered", "unbuffered"])
def test_a_standby_is_used_when_its_output_is_a_pipe(stack, tmp_path, flags):
    workplace = Workplace(stack, tmp_path)
    piped = ["bash", "-o", "pipefail", "-c", '"$@" | cat', "bash", workplace.python, *flags]
    with workplace.start(*piped, "train.py") as job:
        (first,) = job.await_lines("pid")
        (standby,) = job.await_standbys()
        job.kill_rank(first)
        job.finish()
        assert job.lines("pid") == [first, str(standby)]


IN_GROUP = """
import os, time, torch.distributed as dist, stoker
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
os.environ["OMP_PLACES"] = "cores" if os.environ["STOKER_ATTEMPT"] == "1" else "threads"
import yaml
stoker.heartbeat()
print("pid", os.getpid(), flush=True)
while os.environ["STOKER_ATTEMPT"] == "1":
    time.sleep(0.05)
"""


def test_a_standby_that_proves_wrong_inside_its_group_costs_no_restart(shared_stack, tmp_path):
    command, env = [*PYTHON, "-c", IN_GROUP], {"GLOO_SOCKET_IFNAME": "lo"}
    with SupervisedJob(shared_stack, ["--restarts=1"], command, cwd=tmp_path, env=env) as job:
        fail_once_ready(job)
        assert causes(job.finish()) == [("signal", 0), ("exit", None), ("finished", None)]


ON_TWO_NODES = """
import os, sys, time, torch, torch.distributed as dist, stoker
dist.init_process_group("gloo")
if os.environ["RANK"] == sys.argv[1]:
    os.environ["OMP_PLACES"] = "cores" if os.environ["STOKER_ATTEMPT"] == "1" else "threads"
import yaml
dist.barrier()
stoker.heartbeat()
print("pid", os.getpid(), flush=True)
while os.environ["STOKER_ATTEMPT"] == "1":
    dist.barrier()
    time.sleep(0.05)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("wrong", [1, pytest.param(0, marks=pytest.mark.full)])
def test_a_standby_that_proves_wrong_costs_other_nodes_no_restart(shared_stack, tmp_path, wrong):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    arguments = shared_stack, ["--restarts=1"], [*PYTHON, "-c", ON_TWO_NODES, wrong]
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(SupervisedJob(*arguments, cwd=tmp_path, env=env | {"RANK": rank}))
            for rank in "01"
        ]
        fail_once_ready(jobs[wrong], jobs[1 - wrong].await_standbys)
        for job in jobs[1 - wrong], jobs[wrong]:
            assert job.finish()["attempts"][1]["ending"] == "a standby that could not be used"


def test_a_process_with_no_standby_is_not_asked_for_its_arguments(shared_stack):
    shared_stack.run(*PYTHON, "-c", "import sys; sys.argv = []; import stoker; stoker.heartbeat()")


SPAWNED_WORKERS = """
import os, time, torch, stoker
class Pids(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return os.getpid()
if __name__ == "__main__":
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(Pids(), **options)
    def print_workers():
        batches = iter(loader)
        print("workers", next(batches), next(batches), flush=True)
        return batches
    alive = print_workers()
    stoker.heartbeat()
    while not os.path.exists("next epoch"):
        time.sleep(0.05)
    del alive
    print_workers()
    print("pid", os.getpid(), flush=True)
    while os.environ["STOKER_ATTEMPT"] == "1":
        time.sleep(0.05)
"""


@pytest.mark.full
def test_spawned_workers_have_standbys_for_a_restart_and_not_for_an_epoch(shared_stack, tmp_path):
    (tmp_path / "train.py").write_text(SPAWNED_WORKERS)
    with SupervisedJob(shared_stack, ["--restarts=1"], [*PYTHON, "train.py"], cwd=tmp_path) as job:
        standbys = set(map(str, job.await_standbys(3)))
        (tmp_path / "next epoch").touch()
        job.kill_rank(*job.await_lines("pid"))
        job.finish()
        promoted = [len(standbys & set(line.split())) for line in job.lines("workers")]
    assert promoted == [0, 0, 2, 0]


SPAWNED_RANK = """
import multiprocessing, os, time
def train():
    import stoker
    stoker.heartbeat()
    print("pid", os.getpid(), flush=True)
    while os.environ["STOKER_ATTEMPT"] == "1":
        time.sleep(0.05)
if __name__ == "__main__":
    (rank := multiprocessing.get_context("spawn").Process(target=train)).start()
    rank.join()
    if os.environ["STOKER_ATTEMPT"] == "2":
        {parent}
    raise SystemExit(rank.exitcode != 0)
os.environ["LIBRARY_MODE"] = os.environ["STOKER_ATTEMPT"]
import library
"""


@pytest.mark.parametrize(
    "parent",
    ["pass", "raise SystemExit", "multiprocessing.Queue().get()"],
    ids=["fails", "succeeds", "waits"],
)
def test_a_spawned_standby_that_proves_wrong_restarts_whatever_its_parent_does(workplace, parent):
    (workplace.folder / "train.py").write_text(SPAWNED_RANK.format(parent=parent))
    with workplace.start() as job:
        fail_once_ready(job)
        assert causes(job.finish()) == [("signal", 0), ("exit", None), ("finished", None)]


READS_ARGUMENTS = """
import multiprocessing, os, sys, time
{first}
import library, stoker
def train():
    print("facts", library.ARGUMENTS, flush=True)
    stoker.heartbeat()
    print("pid", os.getpid(), flush=True)
    while os.environ["STOKER_ATTEMPT"] == "1":
        time.sleep(0.05)
if __name__ == "__main__" and "spawn" in sys.argv:
    (rank := multiprocessing.get_context("spawn").Process(target=train)).start()
    rank.join()
    raise SystemExit(rank.exitcode != 0)
elif __name__ == "__main__":
    train()
"""


@pytest.mark.parametrize(
    ("arguments", "first"),
    [(["-m", "train"], ""), (["train.py"], "sys.argv += ['-x']"), (["train.py", "spawn"], "")],
    ids=["module", "edited", "spawned"],
)
def test_a_library_reads_the_arguments_that_it_would_in_a_new_process(workplace, arguments, first):
    (workplace.packages / "library.py").write_text("import sys; ARGUMENTS = list(sys.argv)")
    (workplace.folder / "train.py").write_text(READS_ARGUMENTS.format(first=first))
    with workplace.start(workplace.python, *arguments) as job:
        fail_once_ready(job)
        assert job.finish()["attempts"][1]["standby"]
        cold, warm = job.lines("facts")
    assert warm == cold


@pytest.mark.parametrize(("most_nodes", "waits"), [(1, False), (2, True)])
def test_a_lone_torchrun_does_not_wait_before_its_rendezvous(shared_stack, most_nodes, waits):
    script = f"""
import random, torch
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry
random.uniform = lambda *_: print("waits") or 0
options = dict(local_addr="127.0.0.1", last_call_timeout=1)
meeting = RendezvousParameters("c10d", "127.0.0.1:0", "job", 1, {most_nodes}, **options)
handler = registry.get_rendezvous_handler(meeting)
assert handler.next_rendezvous().world_size == 1
handler.shutdown()
"""
    assert ("waits" in shared_stack.cli("run", "--", *PYTHON, "-c", script).stdout) == waits


def test_pytorch_may_be_outside_site_packages(workplace):
    installed = next(each for each in sys.path if (Path(each) / "torch").is_dir())
    (workplace.folder / "train.py").write_text(
        "import torch\nprint('sum', torch.ones(2).sum().item())"
    )
    with workplace.start(env={"PYTHONPATH": installed}) as job:
        assert len(job.finish(0)["attempts"]) == 1
    assert job.lines("sum") == ["2.0"]
