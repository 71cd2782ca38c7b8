#!/usr/bin/env python3
"""Runs Stoker's GPU tests and benchmarks from an unpacked bundle, and prints one report."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

BUNDLE = Path(__file__).resolve().parent
PYTHON = BUNDLE / "bin/python"
LOGS = BUNDLE / "logs"
GPU_TESTS = BUNDLE / "tests/python/device_agent/gpu"
VALIDATION_LAYER = "vulkan/explicit_layer.d/VkLayer_khronos_validation.json"
PART_SECONDS = 300


@dataclass
class Part:
    """One part of the suite, with the counts and messages that the report gives for it."""

    name: str
    passed: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    seconds: float = 0

    def run(self, *command: str | Path) -> str:
        """Runs a command under the time limit, logs its output and returns it.

        A bad exit status counts as a failure, unless a failed test already explains it.
        """
        log = LOGS / f"{self.name}.log"
        with log.open("w") as output:
            limited = ["timeout", "--kill-after=10", str(PART_SECONDS), *command]
            done = subprocess.run(limited, cwd=BUNDLE, stdout=output, stderr=output, check=False)
        text = log.read_text(errors="replace")
        self._count(LOGS / f"{self.name}.xml")
        if done.returncode != 0 and not self.failures:
            self.failures.append(f"exit status {done.returncode}:\n{text[-2000:]}")
        return text

    def _count(self, junit: Path) -> None:
        for case in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
            if problems := case.findall("failure") + case.findall("error"):
                message = problems[0].get("message", "")[:1000]
                self.failures.append(f"{case.get('name')}: {message}")
            elif (skip := case.find("skipped")) is not None:
                self.skipped[skip.get("message", "").strip().rpartition("\n")[2]] += 1
            else:
                self.passed += 1

    def pytest(self, *files: Path) -> None:
        options = ["-v", "--full", "--timeout=120", f"--junitxml={LOGS / self.name}.xml"]
        self.run(PYTHON, "-m", "pytest", "-p", "no:cacheprovider", *options, *files)


def agent(part: Part) -> None:
    # The back end depends on memory outliving an executor, so that is tested first.
    first = GPU_TESTS / "test_cuda_isolation.py"
    others = set(GPU_TESTS.glob("test_*.py")) - {first, *GPU_TESTS.glob("test_triton*.py")}
    part.pytest(first, *sorted(others))


def conformance(part: Part) -> None:
    output = f"--gtest_output=xml:{LOGS / part.name}.xml"
    part.run(BUNDLE / "bin/conformance_tests", "--gtest_filter=*/cuda", output)


def staging(part: Part) -> None:
    part.pytest(BUNDLE / "tests/python/checkpoint/save/test_cuda_staging.py")


def triton(part: Part) -> None:
    part.pytest(*GPU_TESTS.glob("test_triton*.py"))


def has_vulkan(part: Part) -> bool:
    """Whether there is a Vulkan device. Notes a skip, or the device, which may be only lavapipe."""
    stoker = BUNDLE / "bin/stoker"
    found = json.loads(subprocess.check_output([stoker, "devices", "--json"]))
    subprocess.run([stoker, "down"], capture_output=True, check=False)
    if reason := found["absent"].get("vulkan"):
        part.skipped[reason] += 1
    part.figures += [
        f"on {each['model']}" for each in found["devices"] if each["name"] == "vulkan:0"
    ]
    return not reason


def vulkan(part: Part) -> None:
    if not has_vulkan(part):
        return
    tests = "*/vulkan"
    if any(Path(root, VALIDATION_LAYER).exists() for root in ("/etc", "/usr/share")):
        tests += ":VulkanValidation.*"
    else:
        part.skipped["validation needs the package vulkan-validationlayers"] += 1
    output = f"--gtest_output=xml:{LOGS / part.name}.xml"
    part.run(BUNDLE / "bin/conformance_tests", f"--gtest_filter={tests}", output)


def shaders(part: Part) -> None:
    if has_vulkan(part):
        part.pytest(BUNDLE / "tests/python/device_agent/vulkan")


def speed(part: Part) -> None:
    for line in part.run(PYTHON, "bench/gpu.py").splitlines():
        verdict, _, text = line.partition(": ")
        if verdict == "skipped":
            part.skipped[text] += 1
        elif verdict in ("met", "missed", "measured"):
            part.figures.append(line)
            part.passed += verdict != "missed"
            part.failures += [line] if verdict == "missed" else []


PARTS: dict[str, Callable[[Part], None]] = {
    each.__name__: each for each in (agent, conformance, staging, triton, vulkan, shaders, speed)
}


def prepare(double: bool, scratch: str) -> None:
    """Turns the bundle into a virtual environment with Stoker, and then this Python's packages."""
    venv.create(BUNDLE, symlinks=True)
    packages = [str(BUNDLE / "python"), *(each for each in sys.path if each.endswith("-packages"))]
    site = BUNDLE / f"lib/python{sysconfig.get_python_version()}/site-packages"
    (site / "bundle.pth").write_text(f"import site; [*map(site.addsitedir, {packages!a})]\n")
    LOGS.mkdir(exist_ok=True)
    for old in LOGS.iterdir():
        old.unlink()
    for name in [name for name in os.environ if name.startswith("STOKER_")]:
        if name != "STOKER_NVRTC":
            del os.environ[name]
    os.environ["STOKER_HOME"] = scratch
    os.environ["PATH"] = f"{BUNDLE / 'bin'}:{os.environ['PATH']}"
    # With no CUDA toolkit, Stoker looks for NVRTC among this environment's packages.
    os.environ["VIRTUAL_ENV"] = sys.prefix
    if double:
        search = [str(BUNDLE / "cuda-double"), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, search))
        os.environ["CUDA_DOUBLE_FOLDER"] = scratch
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)


def describe_host() -> str:
    script = (
        "import importlib.metadata as m, platform, stoker\n"
        "print(f'Stoker {stoker.__version__} in {stoker.__path__[0]}')\n"
        "print('Python', platform.python_version(), *platform.libc_ver(), end=' ')\n"
        "print('torch', m.version('torch'))"
    )
    text = ""
    stoker = str(BUNDLE / "bin/stoker")
    for command in ([str(PYTHON), "-c", script], [stoker, "devices"], [stoker, "down"]):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{done.stderr}This bundle does not run here. Was it packed for this Python?")
        text += done.stdout if command[1] != "down" else ""
    return text


def report(host: str, parts: list[Part]) -> None:
    print(f"\n{host}\n{'':<12}{'passed':>8}{'failed':>8}{'skipped':>8}{'seconds':>9}")
    rows = {p.name: [p.passed, len(p.failures), p.skipped.total(), round(p.seconds)] for p in parts}
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    for name, row in rows.items():
        print("{:<12}{:>8}{:>8}{:>8}{:>9}".format(name, *row))
    print()
    for part in parts:
        for reason, count in part.skipped.items():
            print(f"{part.name}: skipped {count}: {reason}")
        for line in part.figures:
            print(f"{part.name}: {line}")
        for failure in part.failures:
            print(f"{part.name}: FAILED {failure}")
    print(f"The whole output is in {LOGS}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--double", action="store_true", help="use the stand-in for the driver")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; there are {', '.join(PARTS)}")
    parts = [Part(name) for name in dict.fromkeys(options.parts or PARTS)]
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.double, scratch)
        host = describe_host()
        for part in parts:
            start = time.monotonic()
            PARTS[part.name](part)
            part.seconds = time.monotonic() - start
            # Each result is also printed at once, in case the run is cut short before its report.
            print(f"{part.name}: {part.passed} passed", *part.failures, sep="\n", file=sys.stderr)
    report(host, parts)
    return 1 if any(part.failures for part in parts) else 0


if __name__ == "__main__":
    sys.exit(main())
