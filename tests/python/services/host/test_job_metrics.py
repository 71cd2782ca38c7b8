"""What the daemons' metrics and logs say of each job."""

import contextlib
import json
import os
import pwd
import re
import signal
import subprocess
import sys

from support.private_stack import eventually
from support.programs import PROGRAMS
from support.waiting_job import choose_metrics_addresses, listed_jobs, tell, waiting_job

USER = pwd.getpwuid(os.getuid()).pw_name
TRAINER = [sys.executable, PROGRAMS / "interactive_job.py"]


def job_series(stack, daemon):
    return {series: value for series, value in stack.metrics(daemon).items() if "job_id" in series}


def test_a_job_has_series_while_it_lives_and_its_memory_has_one_while_it_is_held(stack, tmp_path):
    choose_metrics_addresses(stack)
    name = 'a "b" \\c'
    with waiting_job(stack, f"--name={name}", command=[*TRAINER, tmp_path / "steps"]) as job:
        for action in ("step", "save"):
            tell(job, action)
        (record,) = listed_jobs(stack)
        labels = f'job_id="{record["id"]}",job_name={json.dumps(name)},user="{USER}"'
        eventually(lambda: job_series(stack, "cache").get(f"stoker_job_step{{{labels}}}") == 1)
        figures = job_series(stack, "cache")
        assert 0 <= figures[f"stoker_job_goodput_ratio{{{labels}}}"] < 1
        assert figures[f"stoker_job_hung{{{labels}}}"] == 0
        age = f"stoker_job_step_age_seconds{{{labels}}}"
        eventually(lambda: job_series(stack, "cache")[age] > figures[age])

        def slots(held_for):
            metrics = stack.metrics("stager")
            whole = sum(v for k, v in metrics.items() if k.startswith("stoker_stager_slot_bytes"))
            return (
                metrics.get(f'stoker_stager_job_slot_bytes{{held_for="{held_for}",{labels}}}')
                == whole
            )

        eventually(lambda: slots("trainer"))
        arrival = rf'rank 0 of job "{re.escape(name)}" \({record["id"]}\) arrived as process (\d+)'
        os.kill(int(re.search(arrival, stack.log("stager"))[1]), signal.SIGKILL)
    eventually(lambda: slots("restart"))
    eventually(lambda: not job_series(stack, "cache"))
    assert "died, or left without closing; its last save was step 1\n" in stack.log("stager")
    row = rf"^    {re.escape(name)} of {USER} +\d.* MiB  {record['id'][:8]}  kept for a restart$"
    assert re.search(row, stack.cli("top").stdout, re.MULTILINE)


def test_failures_are_counted_by_cause_and_the_default_address_names_no_job(stack):
    with waiting_job(stack, "--name=secret-project", "--restarts=1") as job:
        tell(job, 3)
        (record,) = listed_jobs(stack)
        failures = f'stoker_job_failures_total{{cause="exit",job_id="{record["id"]}"}}'
        eventually(lambda: job_series(stack, "cache").get(failures) == 1)
        assert not [series for series in stack.metrics("cache") if "secret" in series]
        job.kill()
        eventually(lambda: not job_series(stack, "cache"))


def test_a_job_without_stoker_run_is_named_for_its_script(stack, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*TRAINER, tmp_path / "steps"], env=stack.env, **pipes) as job:
        job.stdout.readline()
        tell(job, "save")
        (slots,) = eventually(lambda: json.loads(stack.cli("top", "--json").stdout)["slots"])
        assert (slots["job_name"], slots["user"]) == ("interactive_job", USER)
        assert slots["bytes"] >= 2**25
        assert list(job_series(stack, "stager")) == [
            'stoker_stager_job_slot_bytes{held_for="trainer",job_id=""}'
        ]
    assert '"interactive_job" finished; its last save was step 1\n' in stack.log("stager")
    eventually(lambda: not job_series(stack, "stager"))


def test_only_so_many_jobs_are_labelled_and_all_are_counted(stack):
    with contextlib.ExitStack() as jobs:
        for _ in range(66):
            jobs.enter_context(waiting_job(stack))
        eventually(lambda: stack.metrics("cache")["stoker_jobs_live"] == 66)
        assert sum("stoker_job_attempt" in series for series in job_series(stack, "cache")) == 64
        assert "and 58 more; see `stoker jobs`\n" in stack.cli("top").stdout
