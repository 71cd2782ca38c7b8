import json
import os
import signal

from support.private_stack import eventually

import stoker

# A key whose effect a metric shows, and a mistake that only this daemon can judge.
KEYS = {
    "cache": ("size_cap", "stoker_cache_size_cap_bytes", 'upstream = "node7"'),
    "compile": ("workers", "stoker_compile_workers_limit", 'join = "node7"'),
    "stager": ("memory_budget", "stoker_stager_memory_budget_bytes", 'peer = "node7"'),
    "agent": (
        "memory_limit",
        'stoker_agent_memory_limit_bytes{device="cpu:0"}',
        'plugins = "a.so"',
    ),
}


def test_an_invalid_reload_keeps_the_old_config_and_shows_until_it_is_corrected(stack):
    def value(daemon, amount):
        return amount if daemon == "compile" else amount << 30

    def write(amount, mistake=lambda _: ""):
        stack.configure(
            "".join(
                f"[{daemon}]\n{key} = {value(daemon, amount)}\n{mistake(daemon)}\n"
                for daemon, (key, _, _) in KEYS.items()
            )
        )

    def reload_gives(amount, valid):
        for pid in pids:
            os.kill(pid, signal.SIGHUP)
        for daemon, (_, gauge, _) in KEYS.items():
            expected = {("stoker_config_valid", valid), (gauge, value(daemon, amount))}
            eventually(lambda d=daemon, e=expected: e <= stack.metrics(d).items())

    write(3)
    stack.cli("up")
    pids = [status["pid"] for status in stack.status().values()]
    assert [stack.metrics(daemon)["stoker_config_valid"] for daemon in KEYS] == [1] * 4

    mistakes = [lambda daemon: KEYS[daemon][2], lambda _: "wrokers = 1", lambda _: "half a li"]
    for count, mistake in enumerate(mistakes, 1):
        write(5, mistake)
        reload_gives(3, valid=0)
        for daemon in KEYS:
            complaint = f"keeping the old config: {stack.home / 'stoker.toml'}:"
            eventually(lambda d=daemon, c=complaint, n=count: stack.log(d).count(c) == n)
    # These two daemons set their gauges only once a second.
    assert json.loads(stack.cli("cache", "stats", "--json").stdout)["size_cap_bytes"] == 3 << 30
    with stoker.device("cpu"):
        eventually(lambda: stack.metrics("agent")['stoker_agent_clients{device="cpu:0"}'])
    assert stack.metrics("agent")[KEYS["agent"][1]] == 3 << 30
    assert [(s["pid"], s["healthy"]) for s in stack.status().values()] == [(p, True) for p in pids]

    write(7)
    reload_gives(7, valid=1)


def test_up_applies_an_edit_and_says_what_it_could_not(stack):
    stack.cli("up")
    pid = stack.pid("cache")
    stack.configure('[cache]\nsize_cap = "1 GiB"\nmetrics_address = "localhost:0"\n')
    assert "stoker-cache: it must be restarted to apply metrics_address" in stack.cli("up").stderr
    assert stack.metrics("cache")["stoker_restart_needed"] == 1
    assert json.loads(stack.cli("cache", "stats", "--json").stdout)["size_cap_bytes"] == 1 << 30

    stack.configure("[stager]\nmemory_budgte = 1\n")
    refused = stack.cli("up", check=False)
    assert refused.returncode == 1
    complaints = refused.stderr
    assert "stoker-stager: its last reload failed: " in complaints
    assert 'toml:2: unknown stager key "memory_budgte"; did you mean "memory_budget"?' in complaints
    assert "stoker-cache" not in complaints

    stack.configure("[cache]\nsize_cap = 50GB\n")
    complaints = stack.cli("up", check=False).stderr
    assert "stoker-cache, stoker-compile, stoker-stager, stoker-agent: " in complaints
    assert complaints.count("with the quotes") == 1
    assert stack.pid("cache") == pid
