"""Each finding of `stoker doctor` is provoked, and goes once it is mended."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support.monitored_job import driver_double
from support.private_stack import BIN, eventually

pytestmark = pytest.mark.full

SMALL_BUDGET = '[stager]\nmemory_budget = "64 KiB"\n'
# In a user namespace even root is held to the limit.
LOCKING_64_KIB = ["unshare", "--map-current-user", "prlimit", "--memlock=65536"]
CONFINED = ["bwrap", "--dev-bind", "/", "/"]


@pytest.fixture
def run_doctor(stack, tmp_path):
    """Runs it after the words given, and gives the findings by name."""
    # PyTorch takes most of the time, so all but its own tests have one that is refused at once.
    old = tmp_path / "old torch"
    old.mkdir()
    (old / "torch.py").write_text('__version__ = "2.4.1+cu121"\n')

    def run(*launcher, **variables):
        env = {"PYTHONPATH": str(old), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
        command = [*launcher, BIN / "stoker", "doctor", "--json"]
        result = stack.run(*command, env={**env, **variables}, check=False, cwd=old)
        checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
        assert result.returncode == (0 if all(c["ok"] for c in checks.values()) else 1)
        return checks

    return run


def assert_problem(check, detail, mend):
    assert not check["ok"], check
    assert re.search(detail, check["detail"]), check
    assert mend in check["mend"], check


def test_a_sound_host_has_no_problem_and_no_daemon_is_started(stack, run_doctor):
    stack.configure(SMALL_BUDGET)
    checks = run_doctor(PYTHONPATH="")
    assert list(checks)[4:] == ["memlock", "sandbox", "nvrtc", "driver", "torch", "inductor"]
    assert [check for check in checks.values() if not check["ok"]] == []
    assert re.match("CPU kernels use (avx|amx)", checks["inductor"]["detail"])
    assert [path.name for path in stack.home.iterdir()] == ["stoker.toml"]


def test_people_get_a_line_for_each_check_and_one_for_each_mend(stack, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch.so is missing')\n")
    result = stack.cli("doctor", env={"PYTHONPATH": str(tmp_path)}, check=False)
    assert result.returncode == 1
    assert result.stdout.startswith("ok      cache     not running; a job starts it\n")
    assert re.search(
        r"\nPROBLEM torch .*libtorch.so is missing\n +To mend: activate", result.stdout
    )


def test_a_memlock_limit_below_the_budget(stack, run_doctor):
    stack.configure('[stager]\nmemory_budget = "1 GiB"\n')
    too_low = "may lock 64 KiB of its 1 GiB", "memlock unlimited"
    assert_problem(run_doctor(*LOCKING_64_KIB)["memlock"], *too_low)
    stack.run(*LOCKING_64_KIB, "stoker", "up")
    assert_problem(run_doctor()["memlock"], *too_low)
    stack.cli("down")
    stack.configure(SMALL_BUDGET)
    assert run_doctor(*LOCKING_64_KIB)["memlock"]["ok"]


def test_no_bubblewrap_and_a_pool_that_started_without_it(stack, run_doctor):
    assert_problem(run_doctor(PATH=str(BIN))["sandbox"], "no sandbox.*bwrap", "install bubblewrap")
    stack.cli("up", env={"PATH": str(BIN)})
    assert_problem(run_doctor()["sandbox"], "no sandbox.*when it started", "stoker down")
    stack.cli("down")
    stack.cli("up")
    assert run_doctor(PATH=str(BIN))["sandbox"]["ok"]


def test_no_user_namespaces(run_doctor):
    forbidden = [*CONFINED, "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    assert_problem(run_doctor(*forbidden)["sandbox"], "no sandbox.*namespace", "user namespaces")


def test_no_nvrtc(run_doctor, tmp_path):
    (wheels,) = Path(sys.prefix).glob("lib/python3*/site-packages/nvidia")
    toolkits = [wheels, *Path("/usr/local").glob("cuda")]
    hidden = [word for folder in toolkits for word in ("--tmpfs", folder.resolve())]
    with_gpu = run_doctor(*CONFINED, *hidden, **driver_double(tmp_path))
    assert_problem(with_gpu["nvrtc"], "cannot find NVRTC", "nvidia-cuda-nvrtc")
    checks = run_doctor(*CONFINED, *hidden)
    assert checks["nvrtc"]["ok"] == ("no NVIDIA driver" in checks["driver"]["detail"])
    absent = str(tmp_path / "libnvrtc.so")
    assert_problem(run_doctor(STOKER_NVRTC=absent)["nvrtc"], re.escape(absent), "STOKER_NVRTC")


def test_a_driver_older_than_the_toolkit(run_doctor, tmp_path):
    def with_driver(version):
        return run_doctor(**driver_double(tmp_path), CUDA_DOUBLE_VERSION=str(version))["driver"]

    toolkit = run_doctor()["nvrtc"]["detail"].removeprefix("CUDA ")
    major, minor = map(int, toolkit.split("."))
    assert_problem(
        with_driver(1000 * (major - 1) + 40),
        f"driver is for CUDA {major - 1}.4 and NVRTC is {toolkit}",
        f"upgrade the driver, or set STOKER_NVRTC to the libnvrtc.so of CUDA {major - 1}.4",
    )
    assert with_driver(1000 * major + 10 * minor)["ok"]


def test_a_compiler_that_leaves_inductor_with_scalar_code(run_doctor, tmp_path):
    compiler = tmp_path / "old-g++"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *-mavx*) exit 1;; esac\nexec {shutil.which("g++")} "$@"\n'
    )
    compiler.chmod(0o755)
    assert_problem(run_doctor(PYTHONPATH="", CXX=str(compiler))["inductor"], "scalar", "g++ 12")


def test_a_variable_that_does_so_and_a_torch_whose_compiler_has_changed(run_doctor, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch._inductor.remote_cache as caches\ndel caches.RemoteDynamoPGOCache\n"
    )
    checks = run_doctor(PYTHONPATH=str(tmp_path), ATEN_CPU_CAPABILITY="default")
    assert_problem(checks["inductor"], "scalar", "unset ATEN_CPU_CAPABILITY")
    stood_down = "does not share profiles.*graphs.remote_profiles.*RemoteDynamoPGOCache"
    assert [name for name in checks if name.startswith("patch")] == ["patch graphs.remote_profiles"]
    assert_problem(checks["patch graphs.remote_profiles"], stood_down, "or use torch 2.14")
    assert checks["torch"]["ok"]


def test_a_minor_patch_that_stands_down_is_listed_and_is_no_problem(stack, run_doctor, tmp_path):
    stack.configure(SMALL_BUDGET)
    # Only a parameter's name changes, so that Inductor can still probe the processor.
    (tmp_path / "sitecustomize.py").write_text(
        "from torch._inductor.cpu_vec_isa import VecISA\n"
        "load = VecISA._probe_load\n"
        "VecISA._probe_load = lambda self, path: load(self, path)\n"
    )
    checks = run_doctor(PYTHONPATH=str(tmp_path))
    assert "starts seconds later" in checks["patch kernels.isa_probes"]["detail"]
    assert [check for check in checks.values() if not check["ok"]] == []


def test_a_torch_that_is_too_old(run_doctor):
    assert_problem(run_doctor()["torch"], r"2\.4\.1\+cu121 is older", "install torch 2.11 or later")


def test_a_config_that_was_refused_and_would_stop_the_next_start(stack, run_doctor):
    stack.cli("up")
    stack.configure("[stager]\nmemory_budget = 'lots'\n")
    os.kill(stack.pid("stager"), signal.SIGHUP)
    eventually(lambda: stack.metrics("stager")["stoker_config_valid"] == 0)
    assert_problem(run_doctor()["stager"], "reload failed", "stager.log")
    stack.cli("down")
    assert_problem(run_doctor()["stager"], "cannot start.*stoker.toml:2", "correct the config")
