"""The units of deploy/systemd, under a real systemd."""

import json
import re
import signal

import pytest
from support.hosts.machine import PYTHON
from support.private_stack import eventually

UNITS = {
    "cache": "stoker-cache.service",
    "compile": "stoker-compile.service",
    "stager": "stoker-stager@ann.service",
    "agent": "stoker-agent.service",
}
CONFIG = "/etc/stoker/stoker.toml"
LAUNCH = """
import numpy, stoker
with stoker.device("cpu") as device:
    source = 'extern "C" void scale(float* x, float a, long n) { while (n--) x[n] *= a; }'
    x = device.tensor(numpy.arange(3, dtype="float32"))
    device.kernel(source, "scale")(x, 2.0, 3)
    device.synchronize()
    print(numpy.from_dlpack(x).tolist())
"""


@pytest.fixture
def configure(machine):
    original = machine.path(CONFIG).read_text()
    yield lambda old, new: machine.write(CONFIG, original.replace(old, new))
    machine.write(CONFIG, original)
    machine.run("systemctl", "reload", "stoker-*")


def memlock_limit(machine, pid):
    limits = machine.path(f"/proc/{pid}/limits").read_text()
    return re.search(r"Max locked memory +\S+ +(\S+)", limits)[1]


def test_the_target_has_started_only_once_all_four_take_clients(machine):
    machine.run("systemctl", "stop", "stoker.target")
    eventually(lambda: not any(machine.path("/run/stoker").iterdir()))
    started = machine.run("sh", "-c", "systemctl start stoker.target && ls /run/stoker/*/*.side")
    assert len(started.stdout.split()) == 6
    status = machine.status("ann")
    for daemon, unit in UNITS.items():
        assert machine.show(unit, "Type") == "notify"
        assert status[daemon]["healthy"]
        assert status[daemon]["pid"] == machine.pid(unit)


@pytest.mark.parametrize("daemon", UNITS)
def test_a_daemon_is_unprivileged_and_confined(machine, daemon):
    pid = machine.pid(UNITS[daemon])
    owner = machine.run("stat", "-c%U", f"/proc/{pid}").stdout.strip()
    assert owner == ("ann" if daemon == "stager" else f"stoker-{daemon}")
    status = machine.path(f"/proc/{pid}/status").read_text().splitlines()
    assert {"CapBnd:\t" + "0" * 16, "NoNewPrivs:\t1", "Seccomp:\t2"} <= set(status)
    etc = machine.run("findmnt", f"--task={pid}", "--target=/etc", "-no", "VFS-OPTIONS").stdout
    assert etc.splitlines()[-1].startswith("ro")


@pytest.mark.parametrize("daemon", ["cache", "stager", "agent"])
def test_a_daemon_may_lock_as_much_memory_as_systemd_can_grant(machine, daemon):
    assert machine.show(UNITS[daemon], "LimitMEMLOCK") == "infinity"
    granted = memlock_limit(machine, machine.pid(UNITS[daemon]))
    assert granted == memlock_limit(machine, 1)
    assert granted != memlock_limit(machine, machine.pid("systemd-journald"))


def test_the_agent_is_not_shut_off_from_devices(machine):
    machine.run("touch", "/dev/nvidia0")
    assert machine.path(f"/proc/{machine.pid(UNITS['agent'])}/root/dev/nvidia0").exists()
    assert not machine.path(f"/proc/{machine.pid(UNITS['cache'])}/root/dev/nvidia0").exists()
    assert machine.show(UNITS["agent"], "DevicePolicy") == "auto"
    assert machine.show(UNITS["agent"], "DeviceAllow") == ""


@pytest.mark.parametrize("unit", UNITS.values())
def test_at_shutdown_a_daemon_stops_before_the_network(machine, unit):
    # Not by way of network-online.target, which orders nothing unless some unit wants it.
    assert "network.target" in machine.show(unit, "After").split()


def test_systemd_finds_no_fault_in_the_units(machine):
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", "stoker.target"]
    assert machine.run(*verify, *UNITS.values()).stderr == ""


@pytest.mark.parametrize("unit", UNITS.values())
def test_exposure_is_under_four(machine, unit):
    report = machine.run("systemd-analyze", "security", unit).stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) < 4


def test_one_users_sandboxed_build_is_anothers_hit(machine):
    origins = []
    for user in ("ann", "bob"):
        machine.write("twice.cpp", 'extern "C" int twice(int x) { return 2 * x; }', user=user)
        build = ["stoker", "build", "twice.cpp", "--target=cpu", "-o", "twice.so", "--json"]
        origins.append(json.loads(machine.run(*build, user=user).stdout)["origin"])
    assert origins == ["pool", "cache"]
    call = "import ctypes; print(ctypes.CDLL('./twice.so').twice(21))"
    assert machine.run(*PYTHON, "-c", call, user="bob").stdout == "42\n"
    assert machine.metrics("compile", "ann")["stoker_compile_sandboxed"] == 1
    assert machine.private_daemons() == []


def test_a_kernel_runs_on_the_agent_even_as_systemd_replaces_it(machine):
    machine.signal(machine.pid(UNITS["agent"]))
    assert machine.run(*PYTHON, "-c", LAUNCH, user="ann").stdout == "[0.0, 2.0, 4.0]\n"
    assert machine.private_daemons() == []


def test_up_and_down_leave_the_systems_daemons_alone(machine):
    before = machine.status("ann")
    machine.run("stoker", "up", user="ann")
    assert machine.private_daemons() == []
    assert "left running" in machine.run("stoker", "down", user="ann").stderr
    assert machine.status("ann") == before


def test_a_user_outside_the_group_gets_private_daemons(machine):
    status = json.loads(machine.run("stoker", "up", "--json", user="eve").stdout)["daemons"]
    assert [daemon for daemon in status if status[daemon]["system"]] == ["stager"]
    assert len(machine.private_daemons()) == 3
    machine.run("stoker", "down", user="eve")
    assert machine.private_daemons() == []


def test_a_private_daemon_does_not_speak_for_the_service_that_started_it(machine):
    job = "stoker up && stoker down && systemd-notify --ready && exec sleep infinity"
    service = ["--unit=job", "--uid=eve", "--service-type=notify", "-pNotifyAccess=all"]
    machine.run("systemd-run", *service, "sh", "-c", job)
    assert machine.private_daemons() == []
    assert machine.show("job", "SubState") == "running"
    machine.run("systemctl", "stop", "job")


def test_the_watchdog_replaces_daemons_that_hang_and_no_others(machine):
    pids = {unit: machine.pid(unit) for unit in UNITS.values()}
    bystander = machine.pid("stoker-stager@bob")
    for pid in pids.values():
        machine.signal(pid, signal.SIGSTOP)
    for unit, pid in pids.items():
        machine.await_successor(unit, pid)
        assert "Watchdog timeout" in machine.journal(unit)
    assert all(state["healthy"] for state in machine.status("ann").values())
    assert machine.pid("stoker-stager@bob") == bystander


def test_a_bad_reload_fails_and_keeps_the_old_config(machine, configure):
    def stager(name):
        return machine.metrics("stager", "ann")[name]

    pid = machine.pid(UNITS["stager"])
    configure('# memory_budget = "32 GiB"', 'memory_budget = "1 GiB"')
    machine.run("systemctl", "reload", "stoker-*")
    eventually(lambda: stager("stoker_stager_memory_budget_bytes") == 1 << 30)

    configure('# memory_budget = "32 GiB"', 'memory_budget = "plenty"')
    refused = machine.run("systemctl", "reload", "stoker-*", check=False)
    assert refused.returncode != 0
    assert UNITS["stager"] in refused.stderr
    eventually(lambda: "plenty" in machine.journal(UNITS["stager"]))
    eventually(lambda: stager("stoker_config_valid") == 0)
    assert stager("stoker_stager_memory_budget_bytes") == 1 << 30
    assert machine.pid(UNITS["stager"]) == pid


def test_the_hosts_keys_let_a_client_in_and_shut_it_out(machine, configure):
    def may_launch():
        script = LAUNCH.replace('"cpu"', f'"cpu@{host_key}@127.0.0.1:7473"')
        return machine.run(*PYTHON, "-c", script, user="bob", check=False).returncode == 0

    host_key = machine.run("stoker", "keys", "show", "--system").stdout.strip()
    bobs_key = machine.run("stoker", "keys", "show", user="bob").stdout.strip()
    configure('# listen = "0.0.0.0:7473"', 'listen = "127.0.0.1:7473"')
    machine.run("systemctl", "restart", UNITS["agent"])
    machine.run("stoker", "keys", "allow", "--system", bobs_key, "bob", "run")
    assert may_launch()
    machine.run("stoker", "keys", "revoke", "--system", "bob")
    assert not may_launch()
    assert machine.run("test", "-r", "/etc/stoker/identity", user="eve", check=False).returncode
    assert machine.metrics("stager", "eve")["stoker_config_valid"] == 1

    machine.write("/etc/stoker/allowed_keys", "a line with no key\n")
    assert machine.run("systemctl", "reload", UNITS["agent"], check=False).returncode != 0
    machine.write("/etc/stoker/allowed_keys", "")


def test_root_is_shown_the_users_stagers_and_pointed_to_the_hosts_files(machine):
    report = json.loads(machine.run("stoker", "status", "--json").stdout)
    assert report["stagers"]["ann"] == {"pid": machine.pid(UNITS["stager"])}
    assert "running for eve" in machine.run("stoker", "status").stdout
    assert "add --system" in machine.run("stoker", "keys", "ls").stderr
    assert f"--config {CONFIG}" in machine.run("stoker-stager", "--check-config").stderr
    assert machine.run("stoker-stager", "--check-config", "--config", CONFIG).stderr == ""


def test_a_private_stager_is_still_seen_and_stopped_once_the_unit_is_back(machine):
    machine.run("systemctl", "stop", UNITS["stager"])
    machine.run("stoker", "up", user="ann")
    private = machine.status("ann")["stager"]["pid"]
    machine.run("systemctl", "start", UNITS["stager"])
    assert f"a private one (pid {private})" in machine.run("stoker", "status", user="ann").stderr
    machine.run("stoker", "down", user="ann")
    assert "private" not in machine.run("stoker", "status", user="ann").stderr
    assert not machine.private_daemons()
