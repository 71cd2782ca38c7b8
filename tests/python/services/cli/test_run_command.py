import json
import os
import pty
import signal
import subprocess

import pytest
from support.private_stack import BIN


def test_arguments_streams_and_status_pass_through(shared_stack):
    arguments = ["[a,b]", "--json", "--", "", "two words", "$HOME"]
    script = 'cat; printf "<%s>" "$@"; exit 7'
    result = shared_stack.cli(
        "run", "--", "sh", "-c", script, "-", *arguments, input="in", check=False
    )
    assert result.returncode == 7
    assert result.stdout == "in" + "".join(f"<{argument}>" for argument in arguments)
    assert result.stderr == "stoker: nothing was compiled\n"


def test_the_users_compiler_stays_behind_the_wrapper(shared_stack):
    script = "echo $CXX $STOKER_CXX"
    nested = ["run", "--", "stoker", "run", "--", "sh", "-c", script]
    assert shared_stack.cli(*nested, env={"CXX": "g++-12"}).stdout == "stoker-c++ g++-12\n"


def test_other_descriptors_are_inherited(shared_stack):
    read, write = os.pipe()
    shared_stack.cli("run", "--", "bash", "-c", f"echo through >&{write}", pass_fds=[write])
    os.close(write)
    with open(read) as pipe:
        assert pipe.read() == "through\n"


def test_a_failed_command_is_restarted_until_it_succeeds(shared_stack, tmp_path):
    script = "echo >> tries; [ $(wc -l < tries) = 3 ] || kill -KILL $$"
    result = shared_stack.cli(
        "run", "--restarts=5", "--json", "--", "sh", "-c", script, cwd=tmp_path
    )
    assert "ended with SIGKILL (Killed); restart 2 of 5" in result.stderr
    assert json.loads(result.stderr.splitlines()[-1])["restarts"] == 2


def test_restarts_run_out(shared_stack):
    result = shared_stack.cli(
        "run", "--restarts=2", "--", "sh", "-c", "echo x; exit 3", check=False
    )
    assert (result.returncode, result.stdout) == (3, "x\n" * 3)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_command_with_no_restart(number):
    command = [BIN / "stoker", "run", "--restarts=5", "--", "sh", "-c", "echo up; exec sleep 1000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        assert job.stdout.readline() == b"up\n"
        job.send_signal(number)
        assert job.stdout.read() == b""
    assert job.returncode == (-number if number == signal.SIGKILL else 128 + number)


def test_nohup_still_protects_the_command(shared_stack):
    command = ["nohup", "stoker", "run", "--", "sh", "-c", "kill -HUP $$ $PPID; echo alive"]
    assert shared_stack.run(*command).stdout == "alive\n"


def test_a_missing_command_is_named(shared_stack):
    result = shared_stack.cli("run", "--", "no-such-trainer", check=False)
    assert result.returncode == 1
    assert "no-such-trainer" in result.stderr


def test_the_command_runs_even_if_the_cache_cannot_start(stack):
    stack.configure("[cache]\nsize_capp = 1\n")
    result = stack.cli("run", "--", "echo", "ran")
    assert result.stdout == "ran\n"
    assert "size_capp" in result.stderr


def test_a_full_log_disk_costs_neither_restarts_nor_the_status(shared_stack):
    script = "stoker run --restarts=2 -- sh -c 'echo x; exit 3' 2>/dev/full"
    result = shared_stack.run("sh", "-c", script, check=False)
    assert (result.returncode, result.stdout) == (3, "x\n" * 3)


def test_a_report_that_cannot_be_written_is_a_failure(shared_stack):
    result = shared_stack.run("sh", "-c", "stoker keys show >/dev/full", check=False)
    assert (result.returncode, "No space left" in result.stderr) == (1, True)


def test_the_status_survives_a_launcher_that_ignores_sigchld(shared_stack):
    command = ["env", "--ignore-signal=CHLD", "stoker", "run", "--", "sh", "-c", "exit 5"]
    assert shared_stack.run(*command, check=False).returncode == 5


def test_ctrl_c_ends_a_shell_loop():
    keyboard, terminal = pty.openpty()
    loop = "for i in 1 2; do stoker run -- sh -c 'echo up; exec sleep 1000'; done"
    command = ["setsid", "--ctty", "env", "--default-signal=INT", "bash", "-c", loop]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as shell:
        assert shell.stdout.readline() == b"up\n"
        os.write(keyboard, b"\x03")
        after = shell.stdout.readline()
        os.write(keyboard, b"\x03")
    os.close(keyboard)
    os.close(terminal)
    assert after == b""
