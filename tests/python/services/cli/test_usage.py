"""What the command line says to someone who gets it wrong."""

import subprocess
from pathlib import Path

import pytest
from support.private_stack import BIN, REPOSITORY


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("stoker stauts", 'unknown command "stauts"; did you mean "status"?'),
        ("stoker stop", 'did you mean "down"?'),
        ("stoker ls", 'did you mean "keys ls" or "cache ls" or "checkpoint ls"?'),
        ("stoker logs", "they are under hosts/*/log"),
        ("stoker train.py", "goes after `stoker run --`"),
        ("stoker run -- test_usage.py", "put python before it"),
        ("stoker cache frobnicate", "there are stats, ls, explain"),
        ("stoker checkpoint ls --jsno runs", 'did you mean "--json"?'),
        ("stoker build scale.cpp", "--output is required"),
        ("stoker build scale.cu -o scale.cubin", "give --target sm_90"),
        ("stoker run python train.py", "give the command after --"),
        ("stoker run --restart 3 -- true", 'did you mean "--restarts"?'),
        ("stoker-cache --size_cap=1GiB", 'did you mean "--size-cap"?'),
    ],
)
def test_a_mistake_gets_advice_and_an_example(shared_stack, line, advice):
    program, *words = line.split()
    result = shared_stack.run(BIN / program, *words, check=False, cwd=Path(__file__).parent)
    assert (result.returncode, result.stdout) == (2, "")
    assert advice in result.stderr
    assert f"\nExample: {program}" in result.stderr


@pytest.mark.parametrize("words", [[], ["cache"]])
def test_a_group_alone_lists_its_commands(shared_stack, words):
    result = shared_stack.cli(*words, check=False)
    assert (result.returncode, result.stderr) == (2, shared_stack.cli(*words, "--help").stdout)


def test_help_may_come_first(shared_stack):
    asked = shared_stack.cli("help", "cache", "pin").stdout
    assert "--undo" in asked
    assert asked == shared_stack.cli("cache", "pin", "--help").stdout


def test_the_usage_of_run_shows_where_the_command_goes(shared_stack):
    assert "stoker run [OPTIONS] -- COMMAND...\n" in shared_stack.cli("run", "--help").stdout


def test_a_variable_that_is_nearly_a_setting_is_warned_of(shared_stack):
    given = dict.fromkeys(
        ["STOKER_CACHE_SIZECAP", "STOKER_CACHE_SIZE_CAP", "STOKER_CACHE_PORT"], "1GiB"
    )
    printed = shared_stack.run("stoker-cache", "--check-config", env=given).stderr
    (warning,) = (line for line in printed.splitlines() if "STOKER_" in line)
    assert warning.endswith("STOKER_CACHE_SIZECAP is ignored; did you mean STOKER_CACHE_SIZE_CAP?")


def test_the_tuners_help_does_not_wait_for_pytorch(shared_stack):
    imports = shared_stack.cli("tune", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert ("argparse" in imports, "torch" in imports) == (True, False)


def test_listing_the_wrong_directory_says_so(shared_stack, tmp_path):
    assert "holds no step" in shared_stack.cli("checkpoint", "ls", tmp_path).stderr


@pytest.mark.parametrize(
    "name",
    ["demo", "test", "setup", "lint", "fuzz", "test-torch-versions", "test-adapter-versions"],
)
def test_a_script_gives_help_without_setting_up(name):
    text = subprocess.check_output([REPOSITORY / "scripts" / name, "--help"], text=True)
    assert f"\nUsage: scripts/{name} " in text
    assert "==>" not in text
