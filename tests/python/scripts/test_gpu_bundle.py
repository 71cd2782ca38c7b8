"""The GPU bundle, from an empty folder, with no GPU."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.private_stack import REPOSITORY, eventually


def unpacked(tmp_path, *options):
    archive, folder = tmp_path / "bundle.tar.gz", tmp_path / "empty földer"
    subprocess.run([REPOSITORY / "scripts/gpu-bundle", *options, "-o", archive], check=True)
    assert archive.stat().st_size < 50 << 20
    folder.mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return folder / "stoker-gpu"


def run(bundle, *arguments, **variables):
    """The exit status, the report, and its counts of passed, failed and skipped by part."""
    done = subprocess.run(
        [sys.executable, bundle / "run", *arguments],
        cwd=bundle.parent,
        env={"PATH": "/usr/bin:/bin", "HOME": str(bundle.parent), "LANG": "C.UTF-8", **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    rows = re.findall(
        r"^(\w+): (\d+) passed, (\d+) failed, (\d+) skipped", done.stdout, re.MULTILINE
    )
    counts = {name: tuple(map(int, numbers)) for name, *numbers in rows}
    return done.returncode, done.stdout + done.stderr, counts


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("bundle"), "--python", sysconfig.get_python_version())


def test_it_needs_no_library_of_the_hosts_but_the_c_and_cxx_runtimes(bundle):
    binaries = [*bundle.glob("bin/stoker*"), *bundle.glob("python/stoker/*.so")]
    binaries += [
        bundle / "libexec/stoker" / name for name in ("backends/vulkan.so", "torch-runtime.so")
    ]
    found = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=True).stdout
    outside = {
        name for name, path in re.findall(r"(\S+)\.so\S* => (.*)", found) if str(bundle) not in path
    }
    # The runtime of models uses those of the host's PyTorch.
    outside -= {"libtorch_cpu", "libc10"}
    assert outside <= {"libc", "libm", "libpthread", "libresolv", "libgcc_s", "libstdc++"}


def test_its_benchmarks_import_only_what_the_manual_asks_of_a_host(bundle):
    files = list(bundle.glob("bench/**/*.py"))
    text = "".join(file.read_text() for file in files)
    imported = set(re.findall(r"^(?:from|import) (\w+)", text, re.MULTILINE))
    own = {name for file in files for name in (file.stem, file.parent.name)}
    assert imported - own - sys.stdlib_module_names == {"psutil", "stoker", "torch", "transformers"}


def rehearse(bundle, *parts, **variables):
    return run(bundle, "--rehearse", "--seconds=3600", *parts, **variables)


@pytest.mark.full
@pytest.mark.parametrize(
    ("parts", "figures"),
    [(["resume", "restart"], 2), (["overlap", "restore"], 8), (["--as-cuda"], 8), (["compile"], 2)],
)
def test_the_main_job_is_rehearsed_and_gives_no_figure(bundle, parts, figures):
    status, report, _ = rehearse(bundle, *parts)
    assert status == 0, report
    assert len(re.findall(r"^\w+: rehearsed: ", report, re.MULTILINE)) == figures, report
    assert not re.search(r": (met|missed|measured): ", report), report


@pytest.mark.full
def test_the_agent_passes_on_the_double_and_finds_libtorch(bundle):
    status, report, counts = rehearse(bundle, "agent", "conformance", "models", "triton")
    assert status == 0, report
    assert counts["agent"][0] >= 30, report
    assert counts["conformance"][0] >= 12, report
    assert (counts["models"], counts["triton"]) == ((1, 0, 1), (0, 0, 2)), report
    assert "needs the driver double" not in report


def test_a_sample_of_the_agents_tests_passes_on_the_double(bundle):
    sample = "-k 'outlives or other_streams or stuck or mps'"
    status, report, counts = rehearse(bundle, "agent", PYTEST_ADDOPTS=sample)
    assert (status, counts) == (0, {"agent": (4, 0, 0)}), report


@pytest.mark.full
def test_its_vulkan_parts_pass_on_this_hosts_driver(bundle):
    status, report, counts = run(bundle, "--seconds=3600", "vulkan", "shaders")
    assert status == 0, report
    assert counts["vulkan"] == (13, 0, 0), report
    assert counts["shaders"][0] >= 40, report


def test_with_no_gpu_it_says_so_and_measures_nothing(bundle):
    status, report, counts = run(bundle, CUDA_VISIBLE_DEVICES="")
    assert (status, counts) == (1, {}), report
    assert f"in {bundle}/python/stoker" in report
    assert "There is no usable NVIDIA GPU" in report


def with_benchmark(bundle, folder, code):
    """A copy of the bundle in which every benchmark is that code."""
    copy = shutil.copytree(bundle, folder / "copy", symlinks=True, copy_function=os.link)
    for name in ("bench/gpu.py", "pyvenv.cfg"):
        (copy / name).unlink(missing_ok=True)
    shutil.rmtree(copy / "lib", ignore_errors=True)
    (copy / "bench/gpu.py").write_text(code)
    return copy


def test_a_part_that_dies_is_a_failure_and_the_next_one_runs(bundle, tmp_path):
    code = (
        "import sys; print('passed: a check'); sys.exit('no more' if 'resume' in sys.argv else 0)"
    )
    copy = with_benchmark(bundle, tmp_path, code)
    status, report, counts = rehearse(copy, "resume", "restore", "--output", tmp_path)
    assert (status, counts) == (1, {"resume": (1, 1, 0), "restore": (1, 0, 0)}), report
    assert "no more" in report
    assert (tmp_path / "results.txt").read_text() == report


ENDLESS = """
import os, signal
if os.fork() == 0:
    os.setsid()
    print("passed: a daemon", os.getpid())
signal.pause()
"""


def test_a_result_is_saved_at_once_and_a_signal_to_stop_leaves_no_process(bundle, tmp_path):
    copy = with_benchmark(bundle, tmp_path, ENDLESS)
    command = [sys.executable, copy / "run", "--rehearse", "--seconds=3600", "--output", tmp_path]
    results = tmp_path / "results.txt"
    results.touch()
    with subprocess.Popen(command) as suite:
        try:
            daemon = eventually(lambda: re.search(r"a daemon (\d+)\n", results.read_text()))[1]
        finally:
            suite.terminate()
    assert not Path("/proc", daemon).exists()


def test_parts_that_never_end_are_stopped_when_the_time_is_up(bundle, tmp_path):
    copy = with_benchmark(bundle, tmp_path, "import signal; signal.pause()")
    status, report, _ = run(
        copy, "--rehearse", "--seconds=3", "--output", tmp_path, "resume", "restore"
    )
    assert status == 1
    assert len(re.findall("failed: (stopped after|no time was left)", report)) == 2, report


@pytest.mark.full
def test_by_default_it_is_for_python_3_12(tmp_path):
    bundle = unpacked(tmp_path)
    assert [file.name for file in bundle.glob("python/stoker/*.so")] == ["_native.abi3.so"]
    assert list(bundle.glob("python/nanobind_backend/*.cpython-312-*.so"))
    python = shutil.which("python3.12")
    if not python or subprocess.run([python, "-V"], capture_output=True, check=False).returncode:
        pytest.skip("needs python3.12 to load the module")
    script = "import stoker; assert stoker.device('cpu').zeros(3).nbytes == 12"
    environment = {**os.environ, "PYTHONPATH": str(bundle / "python")}
    subprocess.run([python, "-c", script], env=environment, check=True)
