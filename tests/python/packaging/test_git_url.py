import shlex
import subprocess
import sys

import pytest
from support.hosts.virtual_environment import InstalledStack, VirtualEnvironment
from support.install_checks import train_kill_and_resume
from support.private_stack import REPOSITORY

# With a cold ccache, this is a whole build.
pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

# Makes pip's clone look to ccache like the checkout, whose build/release has filled the cache.
LAUNCHER = """#!/bin/bash
venv={venv}
clone=$(realpath ../..)
ln -sT "$venv" "$clone/.venv" 2>/dev/null
CCACHE_BASEDIR=$clone CCACHE_NOHASHDIR=1 exec ccache "${{@/#"$venv"/../../.venv}}"
"""


def commit_working_tree(repository):
    """To a repository of its own, so that what is tested includes what is not yet committed."""
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = ["git", f"--git-dir={repository}", f"--work-tree={REPOSITORY}"]
    git += ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgSign=false"]
    subprocess.run([*git, "add", "--all"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--message=snapshot"], check=True)


def test_pip_builds_from_a_git_url_and_a_job_resumes_after_a_kill(tmp_path, monkeypatch):
    # CMake then reaches Debian's packages through /lib, which is a link.
    monkeypatch.setenv("PATH", "/bin:/usr/bin")
    commit_working_tree(tmp_path / "stoker.git")
    venv = VirtualEnvironment(tmp_path / "venv")
    launcher = tmp_path / "launcher"
    launcher.write_text(LAUNCHER.format(venv=shlex.quote(sys.prefix)))
    launcher.chmod(0o755)
    settings = [
        "build-dir=build/release",
        f"cmake.define.CMAKE_CXX_COMPILER_LAUNCHER={launcher}",
        "cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=true",
        "cmake.define.CMAKE_CXX_COMPILER=c++",
    ]
    venv.pip(
        *["install", "--no-index", "--no-build-isolation", "--check-build-dependencies"],
        *(f"--config-settings={setting}" for setting in settings),
        f"git+{(tmp_path / 'stoker.git').as_uri()}",
    )

    assert (venv.packages / "stoker.pth").is_file()
    for plugin in ("backends/vulkan.so", "torch-runtime.so"):
        assert (venv.prefix / "libexec/stoker" / plugin).is_file()
    with InstalledStack(tmp_path, venv.bin) as stack:
        train_kill_and_resume(stack.run, venv)
        assert {program.parent for program in stack.programs_running()} == {venv.bin}
