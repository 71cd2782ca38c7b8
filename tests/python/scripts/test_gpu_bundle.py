"""The GPU bundle, from an empty folder, against the driver double."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support.private_stack import REPOSITORY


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
    rows = re.findall(r"^(\w+) +(\d+) +(\d+) +(\d+) +\d+$", done.stdout, re.MULTILINE)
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


@pytest.mark.full
def test_it_passes_on_the_double_and_counts_what_needs_hardware_as_skipped(bundle):
    status, report, counts = run(bundle, "--double", VK_DRIVER_FILES="/no/such.json")
    assert status == 0, report
    assert f"in {bundle}/python/stoker" in report
    assert "Driver double 0" in report
    assert counts["agent"][0] >= 30, report
    assert counts["conformance"][0] >= 12, report
    assert counts["conformance"][1:] == (0, 0), report
    for part in ("staging", "triton", "vulkan", "shaders", "speed"):
        assert counts[part][:2] == (0, 0), report
        assert counts[part][2] > 0, report
    assert "the driver double" not in report.partition("seconds")[2]


@pytest.mark.full
def test_its_vulkan_parts_pass_on_this_hosts_driver(bundle):
    status, report, counts = run(bundle, "vulkan", "shaders")
    assert status == 0, report
    assert counts["vulkan"] == (13, 0, 0), report
    assert counts["shaders"][0] >= 40, report
    assert "\nshaders: on " in report


def test_a_part_that_dies_is_a_failure(bundle, tmp_path):
    broken = shutil.copytree(bundle, tmp_path / "broken", symlinks=True, copy_function=os.link)
    (broken / "bin/conformance_tests").unlink()
    status, report, counts = run(broken, "--double", "conformance")
    assert (status, counts["all"]) == (1, (0, 1, 0)), report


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
