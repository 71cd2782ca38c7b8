"""`stoker jobs`, and the records that it reads, of real runs."""

import json
import os
import pwd
import re
import shutil
import signal
import sys

import pytest
from support.private_stack import eventually
from support.waiting_job import listed_jobs, tell, waiting_job

KEPT = 200
DIES_ONCE = """
import os, sys, time, torch, stoker
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
state = {"model": model, "optim": optimizer}
with stoker.Checkpointer(sys.argv[1]) as checkpoints:
    for step in range((checkpoints.restore(state) or 0) + 1, 11):
        model(torch.ones(2)).sum().backward()
        time.sleep(0.1)
        optimizer.step()
        if step == 4:
            checkpoints.save(step, state).wait()
        if step == 7 and os.environ["STOKER_ATTEMPT"] == "1":
            raise ValueError("bad \\x1b[2J batch")
"""
HANGS_THEN_FAILS = """
import sys, stoker
stoker.heartbeat()
print("up", flush=True)
sys.stdin.read()
raise TimeoutError
"""


def folder_of(stack):
    (folder,) = stack.home.glob("hosts/*/jobs")
    return folder


def shown(stack, name):
    return json.loads(stack.cli("jobs", "show", name, "--json").stdout)


def states(stack):
    return [(job["name"], job["state"]) for job in listed_jobs(stack)]


def test_a_new_host_has_no_jobs_and_listing_them_makes_nothing(stack):
    assert listed_jobs(stack) == []
    assert stack.cli("jobs").stdout.startswith("no job has run")
    missing = stack.cli("jobs", "show", "gpt2", check=False)
    assert (missing.returncode, '"gpt2"; see `stoker jobs`' in missing.stderr) == (1, True)
    assert stack.cli("jobs", "show", check=False).returncode == 2
    assert list(stack.home.iterdir()) == []


def test_each_way_of_ending_is_told_apart_after_the_daemons_have_gone(stack):
    with waiting_job(stack, "--name=live"):
        stack.cli("run", "--name=good", "--", "true")
        stack.cli("run", "--name=bad", "--", "false", check=False)
        for name, number in {"told": signal.SIGTERM, "shot": signal.SIGKILL}.items():
            with waiting_job(stack, f"--name={name}") as job:
                job.send_signal(number)
                job.wait()
        stack.cli("down")
        assert states(stack) == [
            ("live", "running"),
            ("shot", "killed"),
            ("told", "stopped"),
            ("bad", "failed"),
            ("good", "finished"),
        ]
        assert "last seen running" in stack.cli("jobs", "show", "shot").stdout
    assert states(stack)[-1] == ("live", "finished")
    assert not any(daemon["pid"] for daemon in stack.status().values())


def test_a_live_job_says_whose_it_is_and_why_it_restarted(stack):
    with waiting_job(stack, "--name=gpt2", "--restarts=1") as job:
        tell(job, 3)
        eventually(lambda: shown(stack, "gpt2")["restarts"] == 1)
        live = shown(stack, "gpt2")
        assert (live["user"], live["pid"]) == (pwd.getpwuid(os.getuid()).pw_name, job.pid)
        assert [attempt["cause"] for attempt in live["attempts"]] == ["exit", None]
        row = rf"^{live['id'][:8]} +gpt2 +{live['user']} +running +- +- +1"
        for view, rest in {"jobs": " .* ago +", "top": "\n  last failure: "}.items():
            assert re.search(f"{row}{rest}error exit$", stack.cli(view).stdout, re.MULTILINE)
        (watched,) = json.loads(stack.cli("top", "--json").stdout)["jobs"]
        assert watched["id"] == live["id"]
    assert "gpt2" not in stack.cli("top").stdout


def test_a_name_picks_the_newest_job_and_an_id_any(stack):
    for word in ("older", "newer"):
        stack.cli("run", "--name=twin", "--", "echo", word)
    _, older = listed_jobs(stack)
    assert shown(stack, "twin")["command"] == ["echo", "newer"]
    assert shown(stack, older["id"]) == shown(stack, older["id"][:8]) == older


def test_an_attempt_is_told_how_long_those_before_it_trained(stack):
    script = """
import os, sys, time, stoker
print(os.environ["STOKER_SECONDS_TRAINED"])
for _ in range(20 if os.environ["STOKER_ATTEMPT"] == "1" else 0):
    stoker.heartbeat()
    time.sleep(0.1)
sys.exit(os.environ["STOKER_ATTEMPT"] == "1")
"""
    run = stack.cli("run", "--restarts=1", "--no-standby", "--", sys.executable, "-c", script)
    first, second = map(int, run.stdout.split())
    assert (first, second > 0) == (0, True)


def test_the_report_and_the_timeline_account_for_a_failure(stack, tmp_path):
    (tmp_path / "train.py").write_text(DIES_ONCE)
    run = ["run", "--restarts=1", "--no-standby", "--json", "--", sys.executable, "train.py", "out"]
    report = json.loads(stack.cli(*run, cwd=tmp_path).stderr.splitlines()[-1])
    failed, finished = report["attempts"]
    assert set(failed) == {
        *("cause", "rank", "resumed_from", "last_step", "seconds_lost", "standby"),
        *("seconds", "ending", "exception"),
    }
    assert (failed["cause"], finished["cause"], finished["resumed_from"]) == ("exit", "finished", 4)
    parts = [attempt["seconds"] for attempt in report["attempts"]]
    training, total = sum(p["training"] for p in parts), sum(sum(p.values()) for p in parts)
    assert report["goodput"] == pytest.approx(training / total)

    stored = shown(stack, "train")
    assert stored["goodput"] == pytest.approx(report["goodput"])
    assert [{**one, "began": None} for one in stored["attempts"]] == [
        {**one, "began": None} for one in report["attempts"]
    ]
    timeline = stack.cli("jobs", "show", "train").stdout
    assert f"goodput {report['goodput']:.1%}" in timeline
    assert "ValueError: bad \\x1b[2J batch\n" in timeline
    first, second = re.findall(r"^  \|(.*)\|$", timeline, re.MULTILINE)
    assert re.fullmatch("s+r*=+w*x+d*", first)
    assert re.fullmatch("s+r*=+w*", second)


def test_a_job_that_is_left_hanging_shows_it_and_gets_no_goodput_for_it(stack):
    command = [sys.executable, "-c", HANGS_THEN_FAILS]
    with waiting_job(stack, "--name=stuck", "--hang-timeout=1", command=command):
        eventually(lambda: states(stack) == [("stuck", "hung")])
        assert "\n  hung" in stack.cli("jobs", "show", "stuck").stdout
        eventually(lambda: 1 in (v for k, v in stack.metrics("cache").items() if "job_hung" in k))
        before = shown(stack, "stuck")["seconds"]
    (attempt,) = shown(stack, "stuck")["attempts"]
    assert attempt["ending"] == "exit status 1, while it hung"
    assert attempt["seconds"]["training"] == pytest.approx(before["training"], abs=0.01)
    assert attempt["seconds_lost"] >= before["detecting"] >= 1


def test_secrets_are_only_in_a_file_that_its_owner_alone_can_read(stack):
    stack.run("sh", "-c", "umask 0; stoker run -- echo hunter2")
    (telling,) = (file for file in folder_of(stack).iterdir() if "hunter2" in file.read_text())
    assert telling.stat().st_mode & 0o777 == 0o600
    telling.unlink()
    (job,) = listed_jobs(stack)
    assert (job["state"], job["command"]) == ("finished", None)


def test_a_jobs_own_text_stays_text(stack):
    stack.cli("run", "--name=naïve {} 'x'", "--", "true", "\x1b[2J\n", os.fsdecode(b"\xff"))
    timeline = stack.cli("jobs", "show", "naïve {} 'x'").stdout
    assert "command: true \\x1b[2J\\n \ufffd\n" in timeline


DAMAGE = {
    "empty": lambda file, text: file.write_text(""),
    "cut": lambda file, text: file.write_text(text[:100]),
    "nested": lambda file, text: file.write_text("[" * 400_000 + "]" * 400_000),
    "huge": lambda file, text: file.write_text(text + " " * 2**20),
    "wrong type": lambda file, text: file.write_text(text.replace('"pid":', '"pid":[],"x":')),
    "later": lambda file, text: file.write_text(text.replace('"version":1', '"version":2')),
    "another id": lambda file, text: file.write_text(text.replace(file.stem, "0" * 32)),
    "pipe": lambda file, text: os.mkfifo(file),
    "folder": lambda file, text: file.mkdir(),
    "link": lambda file, text: file.symlink_to(next(file.parent.glob("*.json"))),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_is_named_and_hides_no_other(stack, damage):
    for name in ("whole", "damaged"):
        stack.cli("run", f"--name={name}", "--", "true", env={"STOKER_AUTOSTART": "0"})
    file = folder_of(stack) / f"{shown(stack, 'damaged')['id']}.json"
    text = file.read_text()
    file.unlink()
    DAMAGE[damage](file, text)
    assert states(stack) == [("whole", "finished")]
    assert file.name in stack.cli("jobs").stderr


def test_the_oldest_ended_jobs_make_room_and_a_live_one_never_does(stack):
    with waiting_job(stack, "--name=live") as live:
        # Stopped, it cannot rewrite its record, which so stays the oldest.
        live.send_signal(signal.SIGSTOP)
        try:
            stack.cli("run", "--name=first", "--", "true")
            folder, first = folder_of(stack), shown(stack, "first")["id"]
            text = (folder / f"{first}.json").read_text().replace("first", "copy")
            for file in folder.iterdir():
                os.utime(file, (0, 0))
            for number in range(KEPT - 1):
                (folder / f"{number:032}.json").write_text(text.replace(first, f"{number:032}"))
            stack.cli("run", "--name=last", "--", "true")
            names = [name for name, _ in states(stack)]
        finally:
            live.send_signal(signal.SIGCONT)
    assert names == ["live", "last", *["copy"] * (KEPT - 1)]
    assert not list(folder.glob(f"{first}*"))


def test_a_live_job_comes_back_after_its_files_are_deleted(stack):
    with waiting_job(stack, "--name=live"):
        for file in folder_of(stack).iterdir():
            file.unlink(missing_ok=True)
        eventually(lambda: states(stack) == [("live", "running")])


def test_a_job_whose_record_cannot_be_written_says_so_once_and_runs(stack):
    stack.cli("run", "--", "true")
    shutil.rmtree(folder := folder_of(stack))
    folder.touch()
    result = stack.cli("run", "--restarts=1", "--", "sh", "-c", "echo x; exit 3", check=False)
    assert (result.returncode, result.stdout) == (3, "x\nx\n")
    assert result.stderr.count("may not show this job") == 1
