"""A folder of sources for stoker-c++ to build, and readers of what it reports doing."""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path

from support.private_stack import BIN, descendants

SHARED = ["-shared", "-fPIC"]


def returning(expression, before=""):
    """Returns the source of a function `value()` that returns the expression."""
    return f'{before}\nextern "C" long value() {{ return {expression}; }}\n'


def doubling(leaf, levels):
    """Returns macros that each use the one before twice, and so expand to 2**levels leaves."""
    lines = [f"#define M{i + 1} M{i} M{i}" for i in range(levels)]
    return "\n".join([f"#define M0 {leaf}", *lines, f"M{levels}", ""])


# With LEAN the compiler uses little memory on these sources. ENDLESS never finishes, and SLOW takes
# long enough for a test to act while it builds.
LEAN = "-ftrack-macro-expansion=0"
ENDLESS = doubling("", 60)
SLOW = returning(1, doubling("", 23))


def metric(stack, name):
    return stack.metrics("compile")[f"stoker_compile_{name}"]


def value_of(library):
    # A copy is loaded, because dlopen would return the old library for a path that it has seen.
    copy = shutil.copy(library, f"{library}.{uuid.uuid4().hex}")
    function = ctypes.CDLL(copy).value
    function.restype = ctypes.c_long
    return function()


def source_files_in(binary):
    """Returns the files that a debugger would open for the lines of an object or a library."""
    symbols = subprocess.check_output(["nm", "--defined-only", "-l", binary], text=True)
    places = (line.partition("\t")[2] for line in symbols.splitlines())
    return {place.rpartition(":")[0] for place in places if place.startswith("/")}


def python_workers(stack):
    return [pid for pid, name in descendants(stack.pid("compile")).items() if "python" in name]


class Project:
    def __init__(self, stack, folder, files=None):
        self.stack = stack
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.run_log = self.folder / "run.log"
        self.env = {"STOKER_RUN_LOG": str(self.run_log)}
        self.write(files or {})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(text.encode())

    def run(self, *command, **options):
        return self.stack.run(*command, cwd=self.folder, env=self.env, **options)

    def cxx(self, *arguments, **options):
        return self.run(BIN / "stoker-c++", *arguments, **options)

    def start(self, name, *flags):
        return subprocess.Popen(
            [BIN / "stoker-c++", *SHARED, name, "-o", f"{name}.so", *flags],
            cwd=self.folder,
            env=self.stack.env | self.env,
            stderr=subprocess.PIPE,
            text=True,
        )

    def build(self, *flags, source="k.cpp"):
        """Builds the source. Returns how it was built, and what its `value()` returns."""
        self.cxx(*SHARED, source, *flags, "-o", "k.so")
        return self.results()[-1], value_of(self.folder / "k.so")

    def script(self, name, text):
        self.write({name: f"#!/bin/sh\n{text}\n"})
        os.chmod(self.folder / name, 0o755)
        return str(self.folder / name)

    def dependencies(self, name):
        """Returns the files that a dependency file lists."""
        rule = (self.folder / name).read_text().replace("\\\n", " ").splitlines()[0]
        return {(self.folder / word).resolve() for word in shlex.split(rule.partition(":")[2])}

    def patched_compiler(self, name):
        """Makes a GCC that differs from the system's by a few bytes, and returns its driver."""
        driver = self.folder / name / "bin/g++"
        driver.parent.mkdir(parents=True)
        for part in ("lib", "libexec", "include"):
            (self.folder / name / part).symlink_to(f"/usr/{part}")
        driver.write_bytes(Path(shutil.which("g++")).read_bytes() + b"patched")
        driver.chmod(0o755)
        return driver

    def records(self, kind="cxx"):
        lines = self.run_log.read_text().splitlines() if self.run_log.exists() else []
        return [record for record in map(json.loads, lines) if record["kind"] == kind]

    def results(self, kind="cxx"):
        return [record["result"] for record in self.records(kind)]
