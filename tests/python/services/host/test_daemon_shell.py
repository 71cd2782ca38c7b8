"""What all four daemons have in common."""

import os
import select
import shutil
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomllib
from support.private_stack import BIN, DAEMONS, PrivateStack, eventually, http_get


def settings(stack, daemon, *flags, **options):
    printed = stack.run(f"stoker-{daemon}", "--print-config", *flags, **options).stdout
    return tomllib.loads(printed)[daemon]


def test_up_starts_four_healthy_daemons_and_down_stops_them(stack):
    assert stack.cli("status", check=False).returncode == 1
    stack.cli("up")
    daemons = stack.status()
    assert list(daemons) == DAEMONS
    for status in daemons.values():
        assert status["healthy"]
        assert status["metrics_url"].startswith("http://127.0.0.1:")
        site = status["metrics_url"].removesuffix("/metrics")
        assert http_get(f"{site}/-/healthy") == "healthy\n"
        assert http_get(f"{site}/-/live") == "live\n"
        assert http_get(f"{site}/-/ready") == "ready\n"
        assert "\nstoker_healthy 1" in http_get(status["metrics_url"])
        assert os.getsid(status["pid"]) == status["pid"]
    stack.cli("down")
    assert [status["pid"] for status in stack.status().values()] == [None] * 4


def test_up_replaces_only_the_dead(stack):
    stack.cli("up")
    before = stack.status()
    stack.kill("stager")
    stack.cli("up")
    after = stack.status()
    assert [name for name in DAEMONS if before[name]["pid"] != after[name]["pid"]] == ["stager"]
    assert after["stager"]["healthy"]


def test_many_starters_at_once_get_one_stack(stack):
    with ThreadPoolExecutor(6) as pool:
        reports = set(pool.map(lambda _: stack.cli("up", "--json").stdout, range(6)))
    assert len(reports) == 1


def test_a_second_daemon_on_one_home_is_refused(stack):
    stack.cli("up")
    second = stack.run("stoker-stager", check=False)
    assert second.returncode == 1
    assert f"as process {stack.pid('stager')}" in second.stderr
    assert stack.status()["stager"]["healthy"]


def test_two_homes_do_not_collide_however_long_their_paths(stack, tmp_path):
    with PrivateStack(tmp_path / ("long " * 40)) as other:
        stack.cli("up")
        other.cli("up")
        urls = {s["metrics_url"] for one in (stack, other) for s in one.status().values()}
        assert len(urls) == 8


def test_sockets_are_for_their_owner_alone(stack):
    stack.cli("up", umask=0)
    (run,) = stack.home.glob("hosts/*/run")
    assert stat.S_IMODE(run.stat().st_mode) == 0o700


def test_daemons_inherit_no_descriptors(stack):
    read, write = os.pipe()
    stack.cli("up", pass_fds=[write])
    os.close(write)
    os.set_blocking(read, False)
    assert os.read(read, 1) == b""
    os.close(read)


def test_an_idle_private_daemon_exits(stack):
    stack.configure('[stager]\nidle_exit = "1s"\n')
    stack.cli("up")
    eventually(lambda: "info: stopped" in stack.log("stager"))
    assert stack.status()["cache"]["healthy"]


def test_private_daemons_exit_once_their_home_is_deleted(stack):
    stack.cli("up")
    processes = [os.pidfd_open(status["pid"]) for status in stack.status().values()]
    shutil.rmtree(stack.home)
    for process in processes:
        assert select.select([process], [], [], 60)[0]
        os.close(process)


def test_a_stopped_daemon_is_unhealthy_and_can_still_be_brought_down(stack):
    stack.cli("up")
    pid = stack.pid("stager")
    os.kill(pid, signal.SIGSTOP)
    status = stack.status()["stager"]
    assert (status["pid"], status["healthy"]) == (pid, False)
    stack.cli("down")
    assert stack.pid("stager") is None


def test_a_foreground_daemon_drains_on_sigterm(stack):
    with subprocess.Popen([BIN / "stoker-stager"], stderr=subprocess.DEVNULL) as daemon:
        eventually(lambda: stack.status()["stager"]["healthy"])
        daemon.terminate()
    assert daemon.returncode == 0


def test_a_daemon_disarms_systemds_watchdog_once_it_can_ping_no_more(stack):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.settimeout(60)
        manager.bind("")  # Under a free name of the abstract namespace.
        environment = {**os.environ, "NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode()}
        heard = iter(lambda: manager.recv(100).decode(), None)
        with subprocess.Popen([BIN / "stoker-cache"], env=environment) as daemon:
            try:
                assert "READY=1" in heard
            finally:
                daemon.terminate()
            assert "STOPPING=1" in heard
            assert "WATCHDOG_USEC=0" in heard
        assert not select.select([manager], [], [], 0)[0]


@pytest.mark.parametrize("daemon", DAEMONS)
def test_printed_config_reads_back_the_same(stack, daemon):
    printed = stack.run(f"stoker-{daemon}", "--print-config", "--idle-exit=61.2345 s").stdout
    stack.configure(printed)
    assert stack.run(f"stoker-{daemon}", "--print-config").stdout == printed
    assert tomllib.loads(printed)[daemon]["idle_exit"] == "61.2345 s"


def test_flags_win_over_environment_over_file(stack):
    stack.configure('[cache]\nidle_exit = "3s"\n')
    environment = {"STOKER_CACHE_IDLE_EXIT": "4s"}
    assert settings(stack, "cache")["idle_exit"] == "3 s"
    assert settings(stack, "cache", env=environment)["idle_exit"] == "4 s"
    assert settings(stack, "cache", "--idle-exit=5s", env=environment)["idle_exit"] == "5 s"


def test_a_config_saved_on_windows_reads_like_a_clean_one(stack):
    (stack.home / "stoker.toml").write_bytes(b'\xef\xbb\xbf[cache]\r\nlog_level = "Debug"\r\n')
    assert settings(stack, "cache")["log_level"] == "debug"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "[cache]\n\nsize_capp = 1\n",
            ':3: unknown cache key "size_capp"; did you mean "size_cap"?',
        ),
        ('[cache]\nsize_cap = "lots"\n', ':2: cache.size_cap: "lots" is not a size'),
        ("[cache]\nsize_cap = [1]\n", ":2: cache.size_cap: give one string, number or boolean"),
        ('[cache]\nlisten = "7400"\n', ':2: cache.listen: "7400" is not HOST:PORT'),
        ("[Cache]\n", ':1: unknown section "Cache"; did you mean "cache"?'),
        ("size_cap = 1\n", ':1: "size_cap" must be under one of [cache]'),
        ("[cache]\nsize_cap = 10 GB\n", ":2: "),
        ("a." * 100_000 + "b = 1\n", ": a line has more than 256 dots"),
        ("#" * 2**21, " is 2 MiB, over the limit of 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_config_names_the_file_line_and_key(stack, text, expected):
    stack.configure(text)
    for command in (["stoker-cache", "--check-config"], ["stoker", "up"]):
        result = stack.run(*command, check=False)
        assert result.returncode == 1
        assert f"{stack.home / 'stoker.toml'}{expected}" in result.stderr


def test_a_named_config_must_exist(stack):
    result = stack.run("stoker-cache", "--check-config", "--config", "absent.toml", check=False)
    assert result.returncode == 1
    assert str(Path.cwd() / "absent.toml") in result.stderr


def test_sighup_reloads_a_good_config_and_survives_a_bad_one(stack):
    stack.cli("up")
    pid = stack.pid("stager")
    stack.configure('[stager]\nidle_exit = "1s"\nlog_level = "loud"\n')
    os.kill(pid, signal.SIGHUP)
    eventually(lambda: "keeping the old config" in stack.log("stager"))
    assert stack.status()["stager"]["healthy"]
    stack.configure('[stager]\nidle_exit = "1s"\n')
    os.kill(pid, signal.SIGHUP)
    eventually(lambda: "info: stopped" in stack.log("stager"))


@pytest.mark.parametrize(
    "command", ["stoker", "stoker frobnicate", "stoker run", "stoker up -x", "stoker-cache --nope"]
)
def test_wrong_usage_exits_with_2(stack, command):
    result = stack.run(*command.split(), check=False)
    assert result.returncode == 2
    assert result.stderr
