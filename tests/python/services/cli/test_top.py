import fcntl
import json
import os
import re
import select
import signal
import subprocess
import termios

import pytest
from support.monitored_job import build_command, driver_double, running_job
from support.private_stack import BIN, eventually

ENTER, LEAVE, CLEAR = "\x1b[?1049h\x1b[?7l", "\x1b[?7h\x1b[?1049l", "\x1b[H\x1b[J"
DAEMONS = ["stager", "compile", "cache", "agent"]


class Terminal:
    """`stoker top` in the foreground of a pseudo-terminal."""

    def __init__(self, stack):
        self.keyboard, self.device = os.openpty()
        self.resize(24)
        self.modes, self.output = termios.tcgetattr(self.device), b""
        self.top = subprocess.Popen(
            ["setsid", "--ctty", BIN / "stoker", "top", "--interval", "0.1"],
            env=stack.env,
            stdin=self.device,
            stdout=self.device,
            stderr=self.device,
        )

    def resize(self, rows):
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, bytes([rows, 0, 80, 0, 0, 0, 0, 0]))

    def read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.output += os.read(self.keyboard, 65536)
        return self.output.decode(errors="replace").replace("\r\n", "\n")

    def shows(self, pattern):
        """Waits for a new screen that matches, and gives it."""
        seen = self.read().count(CLEAR)

        def match():
            screens = self.read().split(CLEAR)[seen + 1 : -1]
            return next((s for s in screens if re.search(pattern, s, re.MULTILINE)), None)

        return eventually(match)

    def exit_status(self):
        eventually(lambda: self.read() and self.top.poll() is not None)
        return self.top.returncode


@pytest.fixture
def terminal(stack):
    opened = Terminal(stack)
    opened.shows("q quits")
    yield opened
    opened.top.kill()
    opened.top.wait()
    os.close(opened.keyboard)
    os.close(opened.device)


def report(stack):
    return json.loads(stack.cli("top", "--json").stdout)["daemons"]


def test_the_screen_follows_daemons_as_they_start_work_and_die(stack, terminal, tmp_path):
    assert terminal.shows("q quits").splitlines()[:4] == [f"{d:<8} not running" for d in DAEMONS]
    stack.cli("up")
    screen = terminal.shows(r"(?s)(\w +healthy\n.*){4}")
    assert len(screen.splitlines()) == 24
    assert re.search(r"builds +0\n", screen)
    assert screen.endswith(str(stack.home))
    stack.run(*build_command(tmp_path))
    terminal.shows(r"^  builds +1$")
    assert re.search(r"builds +1 +[\d.]+/s\n", terminal.read())
    stack.kill("compile")
    assert "builds" not in terminal.shows("^compile +not running$")


def test_a_short_terminal_keeps_the_first_lines_and_the_way_out(stack, terminal):
    stack.cli("up")
    terminal.resize(4)
    terminal.shows(r"\Astager +healthy\n.*\n  work lost if a trainer dies now.*\nq quits.*\Z")


@pytest.mark.parametrize("ending", [b"q", b"\x03", signal.SIGTERM], ids=["q", "Ctrl-C", "SIGTERM"])
def test_it_leaves_the_terminal_as_it_found_it(terminal, ending):
    assert termios.tcgetattr(terminal.device) != terminal.modes
    if isinstance(ending, bytes):
        os.write(terminal.keyboard, b"x" + ending)
    else:
        terminal.top.send_signal(ending)
    assert terminal.exit_status() == 0
    assert termios.tcgetattr(terminal.device) == terminal.modes
    assert terminal.read().startswith(ENTER)
    eventually(lambda: terminal.read().endswith(LEAVE))


def test_a_pipe_gets_one_plain_screen_and_no_daemon_is_started(stack):
    assert stack.cli("top").stdout == "".join(f"{daemon:<8} not running\n" for daemon in DAEMONS)
    assert report(stack) == {daemon: {"state": "not running"} for daemon in DAEMONS}


@pytest.mark.parametrize("interval", ["0", "-1", "nan", "inf", "soon"])
def test_an_interval_that_is_no_time_is_wrong_usage(shared_stack, interval):
    result = shared_stack.cli("top", f"--interval={interval}", check=False)
    assert (result.returncode, "--interval" in result.stderr) == (2, True)


@pytest.mark.full
def test_json_has_the_figures_of_a_job(stack, tmp_path):
    with running_job(stack, tmp_path) as order:
        for action in ("launch", "launch", "save", "commit", "save"):
            order(action)
        eventually(lambda: report(stack)["stager"]["at_risk_trainer_seconds"] > 1)
        stager, pool, cache, agent = report(stack).values()
    assert (stager["trainers"], stager["staged"], stager["failed"]) == (1, 2, 0)
    assert stager["at_risk_node_seconds"] > stager["at_risk_trainer_seconds"]
    assert stager["written_bytes"] == pytest.approx(2**25, rel=0.1)
    assert stager["slot_bytes"] >= 2 * 2**25
    assert stager["saving_seconds"] > 0
    assert (pool["builds"], pool["queued"], cache["hits"], cache["misses"]) == (1, 0, 1, 1)
    assert cache["saved_seconds"] == pytest.approx(pool["compiling_seconds"])
    assert (agent["state"], agent["healthy_devices"], agent["faults"]) == ("healthy", 1, 0)


@pytest.mark.full
def test_a_daemon_in_trouble_says_why_and_hides_no_other(stack, tmp_path):
    stack.cli("up", env=driver_double(tmp_path))
    stack.cli("devices")
    (tmp_path / "lost").touch()
    stack.configure("[cache]\nsize_cap = 'lots'\n")
    os.kill(stack.pid("cache"), signal.SIGHUP)
    eventually(lambda: report(stack)["agent"]["healthy_devices"] == 1)
    os.kill(stager := stack.pid("stager"), signal.SIGSTOP)
    states = {daemon: figures["state"] for daemon, figures in report(stack).items()}
    os.kill(stager, signal.SIGCONT)
    assert states["agent"].startswith("cuda:0 is lost")
    assert states["cache"].startswith("healthy, but its last reload failed: ")
    assert states["compile"] == "healthy"
    assert "answer" in states["stager"]
