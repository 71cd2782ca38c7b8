"""Packs Stoker, its libraries, and the GPU tests and benchmarks for a host with no network."""

import argparse
import contextlib
import importlib.metadata
import os
import re
import shutil
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from binaries import BUILD, PLUGINS, ROOT, bundle_libraries, install, move_plugins, run

LIMIT = 50 << 20
PARTS = ["services", "cache_service", "compile_worker", "checkpoint_stager", "device_agent"]
SOURCES = [
    "pyproject.toml",
    "bench/gpu*.py",
    "bench/on_gpu/*.py",
    "bench/checkpointing/__init__.py",
    *(f"bench/checkpointing/{name}.py" for name in ("machine", "savers", "training", "workload")),
    *(f"bench/{name}.py" for name in ("private_home", "report", "running_job")),
    "examples/kernels/*.*",
    "examples/kernels/vulkan/*.*",
    "tests/python/conftest.py",
    "tests/python/support/**/*.py",
    "tests/python/support/device/kernels.cu",
    "tests/python/device_agent/conftest.py",
    "tests/python/device_agent/vulkan/conftest.py",
    "tests/python/device_agent/vulkan/test_vulkan_examples.py",
    "tests/python/device_agent/vulkan/test_vulkan_kernels.py",
    "tests/python/device_agent/gpu/*.py",
    "tests/python/checkpoint/save/test_cuda_staging.py",
]


def build(*targets: str) -> None:
    run("cmake", "--build", BUILD, "--parallel", str(os.cpu_count()), "--target", *targets)


@contextlib.contextmanager
def built_beside(torch: Path | None) -> Iterator[None]:
    """Configures the build for another PyTorch, since the agent runs models with only one."""
    if torch is None:
        yield
        return
    run("cmake", BUILD, f"-DSTOKER_TORCH={torch.absolute()}")
    try:
        yield
    finally:
        run("cmake", BUILD, "-USTOKER_TORCH")
        build("device_agent/all")


def add_programs(bundle: Path) -> None:
    build(
        *(f"{part}/all" for part in [*PARTS, "python"]), "conformance_tests", "cuda_runtime_double"
    )
    programs, site = install(bundle.parent / "prefix")
    programs.rename(bundle / "bin")
    site.rename(bundle / "python")
    move_plugins(programs.parent, bundle)
    for name in ("conformance_tests", "conformance_kernels.h", "conformance_kernels.comp"):
        shutil.copy(BUILD / "bin" / name, bundle / "bin")
    shutil.copy(shutil.which("bwrap") or "bwrap", bundle / "bin")
    for double in ("cuda-double", "cuda-runtime-double"):
        folder = bundle / BUILD.relative_to(ROOT) / double  # The tests look for them there.
        folder.mkdir(parents=True)
        shutil.copy(BUILD / double / "libcuda.so.1", folder)


def add_python(bundle: Path, version: str) -> None:
    # PyTorch finds Stoker through its entry point.
    installed = importlib.metadata.distribution("stoker")
    record = bundle / f"python/stoker-{installed.version}.dist-info"
    record.mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (record / name).write_text(installed.read_text(name) or "")
    if version == sysconfig.get_python_version():
        return
    # For another version of Python, the module is built for the stable ABI, so that Python need not
    # be installed here. The part of nanobind that depends on the version comes as a wheel.
    build("stoker_native_abi3")
    next(bundle.glob("python/stoker/_native.*.so")).unlink()
    shutil.copy(BUILD / "python/_native.abi3.so", bundle / "python/stoker")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
    run(*pip, "--python-version", version, "--target", bundle / "python", "nanobind-backend==1.*")


def is_elf(file: Path) -> bool:
    with file.open("rb") as contents:
        return contents.read(4) == b"\x7fELF"


def add_libraries(bundle: Path) -> None:
    """Bundles the libraries under a relative search path, which the host's programs never use."""
    libraries = bundle / "libraries"
    ours = [*filter(is_elf, bundle.glob("bin/*")), *bundle.glob("python/stoker/*.so")]
    ours += (bundle / PLUGINS).rglob("*.so")
    bundle_libraries({file: [os.path.relpath(libraries, file.parent)] for file in ours}, libraries)


def add_suite(bundle: Path) -> None:
    for file in (file for pattern in SOURCES for file in ROOT.glob(pattern)):
        copy = bundle / file.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    shutil.copy(ROOT / "scripts/gpu_suite.py", bundle / "run")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-bundle", description=__doc__)
    parser.add_argument("--python", default="3.12", metavar="VERSION", help="the GPU host's Python")
    parser.add_argument(
        "--torch", type=Path, metavar="FOLDER", help="a `torch` package of the GPU host's version"
    )
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build/stoker-gpu.tar.gz")
    options = parser.parse_args()
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", options.python):
        parser.error("--python takes a version from 3.11 on, such as 3.12")
    if options.torch and not (options.torch / "lib/libtorch_cpu.so").exists():
        parser.error(f"--torch takes a folder such as site-packages/torch, not {options.torch}")
    if options.output.is_dir() or not options.output.parent.is_dir():
        parser.error(f"--output takes a file in a folder that exists, not {options.output}")

    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "stoker-gpu")
        bundle.mkdir()
        with built_beside(options.torch):
            add_programs(bundle)
        add_python(bundle, options.python)
        add_libraries(bundle)
        add_suite(bundle)
        with tarfile.open(options.output, "w:gz", compresslevel=3) as archive:
            archive.add(bundle, bundle.name)
    size = options.output.stat().st_size
    print(f"{options.output}: {size / 2**20:.1f} MiB, for Python {options.python}")
    if size >= LIMIT:
        sys.exit(f"gpu-bundle: that is over the limit of {LIMIT >> 20} MiB")


if __name__ == "__main__":
    main()
