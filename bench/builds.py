"""Builds through `stoker-c++`: a CUDA extension beside plain nvcc, and hits beside ccache's.

Usage: .venv/bin/python bench/builds.py [--rows extension hits] [--rounds N]

It needs nvcc, Clang and ccache, and no GPU. The row `extension` compiles torch/extension.h twice,
which takes minutes.
"""

import argparse
import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import report
from private_home import STOKER, Home, private_home

EXTENSION = """
#include <torch/extension.h>
__global__ void scale(float* x, float by) { x[threadIdx.x] *= by; }
void run(torch::Tensor x, float by) { scale<<<1, x.numel()>>>(x.data_ptr<float>(), by); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", &run); }
"""
LOAD = """
import time
from torch.utils.cpp_extension import load
start = time.perf_counter()
load("scale", ["scale.cu"], build_directory="build").run
print(time.perf_counter() - start)
"""
SMALL = "#include <algorithm>\n#include <map>\n#include <string>\n"
LARGE = "#include <ATen/core/Tensor.h>\n"
#: For each row of hits, the compiler, the source's name and what the source starts with.
SOURCES = {
    "GCC, three standard headers": ("g++", "unit.cpp", SMALL),
    "GCC, ATen's Tensor": ("g++", "unit.cpp", LARGE),
    "Clang, three standard headers": ("clang++", "unit.cpp", SMALL),
    "Clang, ATen's Tensor": ("clang++", "unit.cpp", LARGE),
    "nvcc, cuda_fp16.h": ("nvcc", "unit.cu", "#include <cuda_fp16.h>\n"),
    "nvcc, a Thrust vector": ("nvcc", "unit.cu", "#include <thrust/device_vector.h>\n"),
}
TORCH_HEADERS = Path(sysconfig.get_path("purelib"), "torch/include")
#: Neither cache trusts the date of a file that is newer than this many seconds.
SETTLING_TIME = 2.5


def load_extension(folder: Path, stack: Home, *, through_stoker: bool) -> tuple[float, int]:
    """Builds and imports it in a new folder. Returns the seconds, and Stoker's compiler runs."""
    (folder / "build").mkdir(parents=True)
    (folder / "scale.cu").write_text(EXTENSION)
    prefix = [str(STOKER), "run", "--json", "--"] if through_stoker else []
    done = subprocess.run(
        [*prefix, sys.executable, "-c", LOAD],
        cwd=folder,
        env=stack.environment | {"TORCH_CUDA_ARCH_LIST": "9.0", "CCACHE_DISABLE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    if not through_stoker:
        return float(done.stdout), 0
    counts = json.loads(done.stderr.splitlines()[-1])["kernels"]
    if sum(counts.values()) != 2:
        raise RuntimeError(f"the compile and the link did not both go through Stoker: {counts}")
    return float(done.stdout), 2 - counts["hits"]


def extension_checks(plain: float, miss: float, hit: float, runs: int) -> list[report.Check]:
    return [
        report.at_most("A CUDA extension, a miss", [miss], "plain nvcc", [plain], 1.05),
        report.faster("The same, in a new folder", [hit], "plain nvcc", [plain], 20),
        report.Check("Its compiler runs there", "", "", str(runs), "0", runs == 0),
    ]


def extension(scratch: Path, stack: Home) -> list[report.Check]:
    plain, _ = load_extension(scratch / "plain", stack, through_stoker=False)
    miss, _ = load_extension(scratch / "first", stack, through_stoker=True)
    hit, runs = load_extension(scratch / "second", stack, through_stoker=True)
    return extension_checks(plain, miss, hit, runs)


def hits(row: str, folder: Path, stack: Home, rounds: int) -> report.Check:
    compiler, name, start = SOURCES[row]
    for part in ("src", "include", "build"):
        (folder / part).mkdir(parents=True)
    (folder / "include/unit.h").write_text("inline int twice(int x) { return 2 * x; }\n")
    source = folder / "src" / name
    source.write_text(f"{start}#include <unit.h>\nint four() {{ return twice(2); }}\n")
    time.sleep(SETTLING_TIME)
    command = [compiler, "-std=c++20", "-g", f"-I{folder}/include", f"-I{TORCH_HEADERS}"]
    command += ["-MD", "-MF", "unit.d", "-c", str(source), "-o", "unit.o"]
    stoker_log, ccache_log = folder / "stoker.log", folder / "ccache.log"
    environment = stack.environment | {
        "STOKER_RUN_LOG": str(stoker_log),
        "CCACHE_DIR": str(folder / "ccache"),
        "CCACHE_STATSLOG": str(ccache_log),
    }
    launchers = [str(STOKER.with_name("stoker-c++")), "ccache"]
    samples = defaultdict(list)
    for launcher in report.interleaved(launchers, rounds + 1):
        began = time.perf_counter()
        subprocess.run([launcher, *command], cwd=folder / "build", env=environment, check=True)
        samples[launcher].append(time.perf_counter() - began)
    counted = (
        stoker_log.read_text().count('"hit"'),
        ccache_log.read_text().count("direct_cache_hit"),
    )
    if counted != (rounds, rounds):
        raise RuntimeError(f"of {rounds} builds by {compiler}, Stoker and ccache hit {counted}")
    ours, theirs = (samples[launcher][1:] for launcher in launchers)
    return report.at_most(f"A hit: {row}", ours, "ccache", theirs, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    rows = ["extension", "hits"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--rounds", type=report.count, default=50, help="of hits")
    arguments = parser.parse_args()
    if missing := [name for name in ("g++", "clang++", "nvcc", "ccache") if not shutil.which(name)]:
        sys.exit(f"This benchmark needs {', '.join(missing)} on PATH")

    checks = []
    with tempfile.TemporaryDirectory() as scratch, private_home() as stack:
        if "extension" in arguments.rows:
            checks += extension(Path(scratch), stack)
        if "hits" in arguments.rows:
            for number, row in enumerate(SOURCES):
                checks.append(hits(row, Path(scratch, str(number)), stack, arguments.rounds))
    print(report.summary(checks))


if __name__ == "__main__":
    main()
