"""What the users of a host's stack can see of each other's jobs, and do to their records."""

import json

import pytest
from support.private_stack import eventually

FOLDER = "/var/lib/stoker/jobs"


def jobs_seen_by(machine, user):
    return json.loads(machine.run("stoker", "jobs", "--json", user=user).stdout)["jobs"]


@pytest.fixture
def anns_job(machine):
    run = "umask 077; exec stoker run --name=gpt2 -- sh -c 'echo up; cat' --token=hunter2"
    with machine.start("sh", "-c", run, user="ann") as job:
        job.stdout.readline()
        yield eventually(lambda: jobs_seen_by(machine, "ann"))[0]
    machine.run("find", FOLDER, "-type", "f", "-delete")


def test_the_group_sees_a_job_and_only_its_user_and_root_see_its_command(machine, anns_job):
    for user, sees_command in {"ann": True, "root": True, "bob": False}.items():
        (job,) = jobs_seen_by(machine, user)
        assert (job["name"], job["user"], job["state"]) == ("gpt2", "ann", "running")
        assert ("hunter2" in str(job)) == sees_command
    assert machine.run("grep", "-r", "hunter2", FOLDER, user="bob", check=False).stdout == ""
    assert jobs_seen_by(machine, "eve") == []


def test_the_hosts_cache_exports_every_users_jobs(machine, anns_job):
    series = f'stoker_job_attempt{{job_id="{anns_job["id"]}",job_name="gpt2",user="ann"}}'
    eventually(lambda: machine.metrics("cache", "bob").get(series) == 1)


def test_a_user_can_neither_change_anothers_record_nor_write_one_in_her_name(machine, anns_job):
    record = f"{FOLDER}/{anns_job['id']}.json"
    copy = f"{FOLDER}/abcd.json"
    text = machine.run("cat", record, user="bob").stdout
    machine.write(copy, text.replace(anns_job["id"], "abcd"), user="bob")
    for change in (["rm", "-f", record], ["mv", "-f", copy, record], ["truncate", "-s0", record]):
        assert machine.run(*change, user="bob", check=False).returncode != 0
    owners = {job["id"]: (job["user"], job["state"]) for job in jobs_seen_by(machine, "root")}
    assert owners == {anns_job["id"]: ("ann", "running"), "abcd": ("bob", "killed")}
    machine.run("stoker", "run", "--name=gpt2", "--", "true", user="bob")
    shown = machine.run("stoker", "jobs", "show", "gpt2", "--json", user="ann").stdout
    assert json.loads(shown)["id"] == anns_job["id"]
