#!/usr/bin/env python3
"""Runs Stoker's GPU suite from an unpacked bundle. It prints and saves each result as it comes."""

import argparse
import contextlib
import ctypes
import importlib.util
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

BUNDLE = Path(__file__).resolve().parent
PYTHON, STOKER = BUNDLE / "bin/python", BUNDLE / "bin/stoker"
DOUBLES = BUNDLE / "build/release"
TESTS = BUNDLE / "tests/python"
GPU_TESTS = TESTS / "device_agent/gpu"
VALIDATION_LAYER = "vulkan/explicit_layer.d/VkLayer_khronos_validation.json"

# The default parts are in order of importance, since the last may find the time used up.
BENCHMARKS = ["resume", "overlap", "restore", "compile", "restart"]
DEFAULT_PARTS = [*BENCHMARKS, "agent", "launches", "conformance", "staging"]
OTHER_PARTS = ["models", "triton", "products", "vulkan", "shaders"]
# The other benchmarks compile kernels, which the double of the CUDA runtime cannot run.
RUNTIME_DOUBLE_PARTS = ["overlap", "restore"]
RUNTIME_DOUBLE_STARTUP = """
import torch
from support.cuda_runtime import kernels
kernels.install()
for name in ("flash", "mem_efficient", "cudnn"):  # These kernels have no twin on the host.
    getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)
"""
# No part gets more than this share of the time, unless fewer parts are run than would fill it.
PARTS_THAT_FILL_THE_TIME = 3

BENCHMARK_LINE = re.compile(r"(passed|failed|met|missed|measured|rehearsed|skipped): (.*)")
# These are the lines in which pytest and GoogleTest give one test's outcome.
TEST_LINES = [
    re.compile(r"(?P<name>\S+::.+?) (?P<outcome>PASSED|FAILED|ERROR|SKIPPED)\b.*"),
    re.compile(r"\[ +(?P<outcome>OK|FAILED|SKIPPED) +\] (?P<name>.+) \(\d+ ms\)"),
]
SKIP_REASON = re.compile(r"SKIPPED \[\d+\] \S+ (.*)")
PR_SET_CHILD_SUBREAPER = 36


class Results:
    """Prints each result, and writes it to results.txt. All other output goes to output.log."""

    def __init__(self, folder: Path) -> None:
        self._results = (folder / "results.txt").open("w", buffering=1)
        self._log = (folder / "output.log").open("w", buffering=1)
        self._last_lines: deque[str] = deque(maxlen=25)
        self._reasons: set[tuple[str, str]] = set()
        self.counts: dict[str, Counter[str]] = {}

    def say(self, text: str) -> None:
        for file in (sys.stdout, self._results, self._log):
            print(text, file=file, flush=True)

    def begin(self, part: str) -> None:
        self.counts[part] = Counter()
        self._last_lines.clear()

    def add(self, part: str, verdict: str, text: str) -> None:
        kind = {"failed": "failed", "missed": "failed", "skipped": "skipped"}.get(verdict, "passed")
        self.counts[part][kind] += 1
        self.say(f"{part}: {verdict}: {text}")

    def add_ending(self, part: str, text: str) -> None:
        self.add(part, "failed", "\n    ".join([text, *self._last_lines]))

    def read(self, part: str, lines: Iterable[str]) -> None:
        for line in map(str.rstrip, lines):
            print(line, file=self._log)
            self._last_lines.append(line[:200])
            if found := BENCHMARK_LINE.fullmatch(line):
                self.add(part, found[1], found[2])
            elif found := next(filter(None, (each.fullmatch(line) for each in TEST_LINES)), None):
                if found["outcome"] in ("FAILED", "ERROR"):
                    self.add(part, "failed", found["name"])
                else:
                    self.counts[part]["skipped" if found["outcome"] == "SKIPPED" else "passed"] += 1
            elif (found := SKIP_REASON.fullmatch(line)) and (part, found[1]) not in self._reasons:
                self._reasons.add((part, found[1]))
                self.say(f"{part}: some tests were skipped: {found[1]}")


def pytest(*files: Path) -> list[str | Path]:
    options = ["-p", "no:cacheprovider", "-v", "-rs", "--tb=short", "--full"]
    return [PYTHON, "-m", "pytest", *options, *files]


def command_of(part: str, benchmark_options: Sequence[str]) -> list[str | Path]:
    # The agent's back end depends on memory outliving an executor, so that is tested first.
    names = ("test_cuda_isolation.py", "test_cuda_models.py", "test_triton_caching.py")
    first, models, triton = (GPU_TESTS / name for name in names)
    others = sorted(set(GPU_TESTS.glob("test_*.py")) - {first, models, triton})
    conformance = BUNDLE / "bin/conformance_tests"
    has_layer = any(Path(root, VALIDATION_LAYER).exists() for root in ("/etc", "/usr/share"))
    validation = ":VulkanValidation.*" if has_layer else ""
    commands: dict[str, list[str | Path]] = {
        "agent": pytest(first, *others),
        "conformance": [conformance, "--gtest_filter=*/cuda"],
        "staging": pytest(TESTS / "checkpoint/save/test_cuda_staging.py"),
        "models": pytest(models),
        "triton": pytest(triton),
        "vulkan": [conformance, f"--gtest_filter=*/vulkan{validation}"],
        "shaders": pytest(TESTS / "device_agent/vulkan"),
    }
    return commands.get(part) or [PYTHON, BUNDLE / "bench/gpu.py", part, *benchmark_options]


def kill_descendants() -> None:
    """Daemons and other orphans are among them, since this process is their reaper."""
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        # One that is stuck in a driver cannot be killed, and must not hold up the suite.
        if psutil.wait_procs(processes, timeout=5)[1]:
            return


def run_limited(
    part: str, command: Sequence[str | Path], seconds: float, scratch: Path, results: Results
) -> None:
    """Runs a part on a stack and in a folder of its own, and leaves nothing of it behind."""
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        variables = os.environ | {"TMPDIR": folder, "STOKER_HOME": f"{folder}/home"}
        process = subprocess.Popen(
            ["env", *command],  # A program that is missing then fails like any other.
            cwd=BUNDLE,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        reader = threading.Thread(target=results.read, args=(part, process.stdout), daemon=True)
        reader.start()
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            kill_descendants()
        reader.join(timeout=5)
    if status is None:
        results.add_ending(part, f"stopped after the {seconds:.0f} s that it had")
    elif not results.counts[part].total() or (status != 0 and not results.counts[part]["failed"]):
        results.add_ending(part, f"ended too soon, with exit status {status}")


def make_environment() -> None:
    """Turns the bundle into a virtual environment with Stoker, and then this Python's packages."""
    venv.create(BUNDLE, symlinks=True)
    packages = [str(BUNDLE / "python"), *(each for each in sys.path if each.endswith("-packages"))]
    site = BUNDLE / f"lib/python{sysconfig.get_python_version()}/site-packages"
    (site / "bundle.pth").write_text(f"import site; [*map(site.addsitedir, {packages!a})]\n")
    # A standby imports only what lies in site-packages itself, so each package is linked there too.
    for entry in (each for folder in reversed(packages) for each in Path(folder).glob("*")):
        if entry.suffix != ".pth" and entry.name != "__pycache__":
            (site / entry.name).unlink(missing_ok=True)
            (site / entry.name).symlink_to(entry)
    # The agent looks for libtorch in lib/*/site-packages beside its own program.
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        link = BUNDLE / "lib/host/site-packages"
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(Path(torch.origin).parents[1])
    for name in [name for name in os.environ if name.startswith("STOKER_")]:
        if name != "STOKER_NVRTC":
            del os.environ[name]
    os.environ["PATH"] = f"{BUNDLE / 'bin'}:{os.environ['PATH']}"
    # With no CUDA toolkit, Stoker looks for NVRTC among this environment's packages.
    os.environ["VIRTUAL_ENV"] = sys.prefix
    os.environ["PYTHONUNBUFFERED"] = "1"


def use_driver_double(scratch: Path) -> None:
    search = [str(DOUBLES / "cuda-double"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, search))
    os.environ["CUDA_DOUBLE_FOLDER"] = str(scratch)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)


def use_runtime_double(scratch: Path) -> None:
    """Has every Python process see GPUs whose operators compute on the host."""
    (scratch / "sitecustomize.py").write_text(RUNTIME_DOUBLE_STARTUP)
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (scratch, TESTS)))
    # LD_PRELOAD cannot name a path that has a space, so the library is found by its name.
    os.environ["LD_LIBRARY_PATH"] = str(DOUBLES / "cuda-runtime-double")
    os.environ["LD_PRELOAD"] = "libcuda.so.1"


def describe_host(scratch: Path) -> str:
    script = (
        "import importlib.metadata as m, os, platform, stoker\n"
        "print(f'Stoker {stoker.__version__} in {os.path.realpath(stoker.__path__[0])}')\n"
        "print('Python', platform.python_version(), *platform.libc_ver(), platform.release())\n"
        "print(*(f'{name} {m.version(name)}' for name in ('torch', 'transformers', 'pytest')))"
    )
    text = ""
    variables = os.environ | {"STOKER_HOME": str(scratch / "home")}
    for command in ([str(PYTHON), "-c", script], [str(STOKER), "devices"]):
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        kill_descendants()
        if done.returncode != 0:
            sys.exit(f"{done.stderr}This bundle does not run here. Was it packed for this Python?")
        text += done.stdout
    return text


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(DEFAULT_PARTS + OTHER_PARTS)}")
    add("--rehearse", action="store_true", help="use no GPU and a tiny model, and give no figures")
    add("--as-cuda", action="store_true", help="rehearse the checkpoints on the runtime's double")
    add("--gigabytes", type=float, default=10, help="the size of the job's state (10)")
    add("--seconds", type=float, default=460, help="the time for all parts together (460)")
    add("--output", type=Path, default=BUNDLE / "results", help="the folder for the results")
    add("--scratch", type=Path, help="a folder on the disk to write checkpoints to (TMPDIR)")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*DEFAULT_PARTS, *OTHER_PARTS}:
        parser.error(f"there is no part {min(unknown)}; --help lists them")
    if options.as_cuda:
        options.parts = options.parts or RUNTIME_DOUBLE_PARTS
        if not options.rehearse or set(options.parts) - set(RUNTIME_DOUBLE_PARTS):
            parser.error(f"--as-cuda is for --rehearse, of {' and '.join(RUNTIME_DOUBLE_PARTS)}")
    if not (options.gigabytes > 0 and options.seconds > 0):
        parser.error("--gigabytes and --seconds take numbers above zero")
    try:
        for folder in filter(None, (options.output, options.scratch)):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    return options


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    parts = list(dict.fromkeys(options.parts or DEFAULT_PARTS))
    longest = options.seconds / min(len(parts), PARTS_THAT_FILL_THE_TIME)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = Results(options.output)
    with tempfile.TemporaryDirectory(dir=options.scratch, ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).absolute()
        make_environment()
        job = ["--device=cuda", f"--gigabytes={options.gigabytes}"]
        if options.rehearse:
            results.say("A rehearsal, on the CPU and on doubles of CUDA. No GPU is measured.")
            use_driver_double(scratch)
            job = ["--device=cpu", "--gigabytes=0"]
        results.say(host := describe_host(scratch))
        if not re.search(r"^cuda:0\b", host, re.MULTILINE) and set(parts) - {"vulkan", "shaders"}:
            results.say("There is no usable NVIDIA GPU. --rehearse runs the suite without one.")
            return 1
        if options.as_cuda:
            use_runtime_double(scratch)
            job = ["--device=cuda", "--gigabytes=0"]
        for part in parts:
            results.begin(part)
            start = time.monotonic()
            if (seconds := min(longest, deadline - start)) <= 0:
                results.add(part, "failed", "no time was left for it")
                continue
            command = command_of(part, [*job, f"--notes={scratch}", f"--seconds={seconds}"])
            run_limited(part, command, seconds, scratch, results)
            counts = [f"{results.counts[part][x]} {x}" for x in ("passed", "failed", "skipped")]
            results.say(f"{part}: {', '.join(counts)}, in {time.monotonic() - start:.0f} s\n")
    failed = [part for part, counts in results.counts.items() if counts["failed"]]
    results.say(f"Failed: {', '.join(failed) or 'nothing'}. All output is in {options.output}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
