"""Checks that Stoker works after each way of installing it.

Each takes `run`, a function that runs a command where Stoker was installed, as `PrivateStack.run`
does.
"""

import json
import signal
from pathlib import Path

from support.private_stack import REPOSITORY
from support.programs import PROGRAMS

TRAINER = PROGRAMS / "killed_trainer.py"
EXAMPLE = REPOSITORY / "examples/four_daemons.cpp"
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(MyTrainer CXX)
find_package(Stoker 0.1 REQUIRED)
add_executable(my_trainer four_daemons.cpp)
target_link_libraries(my_trainer PRIVATE Stoker::client)
"""


def train_kill_and_resume(run, venv, *options):
    """Returns what `stoker run` reports of the second run, whose local caches are empty."""
    command = ["stoker", "run", "--json", "--", venv.python, "-", *options]

    def start(local_cache, check):
        variable = f"TORCHINDUCTOR_CACHE_DIR={local_cache}"
        return run("env", variable, *command, input=TRAINER.read_text(), check=check)

    killed = start("first", check=False)
    assert killed.returncode == 128 + signal.SIGKILL, killed.stderr
    resumed = start("second", check=True)
    report = json.loads(resumed.stdout)
    assert Path(report["package"]).parent == venv.packages / "stoker"
    assert report["restored_from"] == "memory"
    assert report["losses"] == report["uninterrupted"][4:]
    run("stoker", "checkpoint", "verify", "run", "--step", "8")
    return json.loads(resumed.stderr.splitlines()[-1])


def build_and_run_the_cxx_example(run, *cmake_options):
    run("tee", "CMakeLists.txt", input=PROJECT)
    run("tee", EXAMPLE.name, input=EXAMPLE.read_text())
    run("cmake", "-G", "Ninja", "-B", "build", *cmake_options)
    run("cmake", "--build", "build")

    first = run("build/my_trainer", "line", "200").stdout.splitlines()
    assert first[:3] == ["points: made", "kernel: built", "first step: 1"]
    *second, fitted = run("build/my_trainer", "line", "400").stdout.splitlines()
    assert second == ["points: from the cache", "kernel: from the cache", "first step: 201"]
    slope, offset = (float(part.split()[1]) for part in fitted.split(","))
    assert (round(slope, 1), round(offset, 1)) == (3, -1)
