"""Runs each page's examples as they are printed, in order, in one folder and one stack."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import pytest
from support.checkpoint.jobs import run_job
from support.docs.manual import PAGES, examples_of
from support.docs.page_setups import SETUPS
from support.private_stack import BIN

#: Examples that need more than a folder and a stack, by their place and how they start. Beside
#: each is what runs the same steps. Here only their syntax is checked.
ELSEWHERE = {
    ("CONTRIBUTING.md", ""): "scripts/setup, the conformance suite and test_links.py",
    ("README.md", "./scripts/demo"): "examples/test_demo.py",
    ("docs/backends.md", ""): "packaging/test_plugin.py",
    ("docs/checkpoints.md#object-storage", ""): "cluster/test_s3_checkpoints.py",
    ("docs/checkpoints/adapters.md#with-no-edit", ""): "adapters/test_unedited_scripts.py",
    ("docs/gpu.md", ""): "the tests that scripts/gpu-bundle runs",
    ("docs/jobs.md", ""): "services/cli/supervisor/",
    ("docs/kernels.md#another-host", ""): "device_agent/test_remote.py",
    ("docs/operations.md#systemd", ""): "systemd/",
    ("docs/operations.md#the-c-client", ""): "packaging/test_find_package.py",
    ("docs/operations.md#the-wheel", ""): "packaging/test_wheel.py",
    (
        "docs/operations/cluster.md#workers-on-other-hosts",
        "",
    ): "compile_worker/test_joined_hosts.py",
    ("docs/operations/schedulers.md", ""): "deploy/, except for Docker and kubectl",
    ("docs/performance.md", ""): "bench/",
    ("docs/reference/", ""): "nothing, since these are declarations",
    ("docs/reliability.md", ""): "campaign/ and protocol/; the rest are run by hand",
    ("docs/tutorial.md", ""): "test_tutorial.py",
}
SLOW = {"docs/checkpoints/adapters.md", "docs/compiling.md", "docs/kernels.md", "docs/models.md"}


def matches(example, place, start):
    return example.place.startswith(place) and example.code.startswith(start)


def runs_here(example):
    return example.language in RUNNERS and not any(matches(example, *key) for key in ELSEWHERE)


def quietly(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done


def run_python(example, names):
    exec(compile(example.code, example.place, "exec"), names)


def run_shell(example, _):
    quietly("bash", "-ec", example.code)


def check_config(example, _):
    key = quietly("stoker", "keys", "show").stdout.strip()
    Path("example.toml").write_text(example.code.replace("KEY@", f"{key}@"))
    for daemon in re.findall(r"^\[(\w+)\]", example.code, re.MULTILINE):
        quietly(f"stoker-{daemon}", "--config", "example.toml", "--check-config")


def run_cxx(example, _):
    """What follows the includes is the body of `main`, which reports errors on standard error."""
    includes, _, body = example.code.partition("\n\n")
    given = "#include <iostream>\nstd::string build(std::string text) { return text; }"
    Path("example.cpp").write_text(f"{includes}\n{given}\nint main() {{\n{body}}}\n")
    library = BIN.parent / "lib"
    flags = [f"-I{BIN.parent}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lstoker"]
    quietly("g++", "-std=c++20", "example.cpp", *flags, "-o", "example")
    errors = quietly("./example").stderr.splitlines()
    assert [line for line in errors if "ulimit -l" not in line] == []


RUNNERS = {"python": run_python, "sh": run_shell, "toml": check_config, "cpp": run_cxx}


def follow(_rank, page, folder, path):
    os.chdir(folder)
    os.environ["PATH"] = path
    setup = SETUPS[page]()
    names = next(setup)
    for example in filter(runs_here, examples_of(page)):
        RUNNERS[example.language](example, names)
    with contextlib.suppress(StopIteration):
        setup.send(names)
    return "followed"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.full] if page in SLOW else [])
        for page in PAGES
        if any(map(runs_here, examples_of(page)))
    ],
)
def test_a_page_can_be_followed(page, stack, tmp_path):
    assert page in SETUPS, "give the page a setup in page_setups.py"
    assert run_job(1, follow, page, tmp_path, stack.env["PATH"]) == ["followed"]


def test_the_examples_that_run_elsewhere_exist_and_parse():
    examples = [each for page in PAGES for each in examples_of(page) if not runs_here(each)]
    assert [key for key in ELSEWHERE if not any(matches(each, *key) for each in examples)] == []
    for example in examples:
        if example.language == "python":
            compile(example.code, example.place, "exec")
        elif example.language == "sh":
            quietly("bash", "-nc", example.code)
