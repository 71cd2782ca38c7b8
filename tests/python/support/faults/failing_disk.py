"""Makes reads or writes beneath one folder fail, in the processes that preload a small library."""

import mmap
import os
import subprocess
from pathlib import Path

FOREVER = 1 << 30
_KINDS = {"read": 1, "write": 2, "hold": 3}
_KIND, _SPARED, _FAILED, _STRUCK, _CONTROLLER = range(5)


def build_library(folder):
    library = folder / "failing_disk.so"
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def environment(library, root, control):
    """Returns the variables under which a process's files in `root` obey `FailingDisk(control)`."""
    control.write_bytes(bytes(20))
    return {
        "LD_PRELOAD": str(library),
        "FAILING_DISK_ROOT": str(root),
        "FAILING_DISK_CONTROL": str(control),
    }


class FailingDisk:
    """Sets the faults through `control`, a small file that every affected process has mapped."""

    def __init__(self, control):
        with open(control, "r+b") as file:
            self._control = memoryview(mmap.mmap(file.fileno(), 0)).cast("i")
        self._control[_CONTROLLER] = os.getpid()

    @property
    def struck(self):
        """How many calls have failed or been held since the fault was last set."""
        return self._control[_STRUCK]

    def fail(self, kind, spared, failed):
        """Of the next calls that "read" or "write", `spared` succeed and then `failed` fail."""
        self._control[_SPARED], self._control[_FAILED], self._control[_STRUCK] = spared, failed, 0
        self._control[_KIND] = _KINDS[kind]

    def hold_data(self):
        """Stalls whoever writes a step's data file."""
        self.fail("hold", 0, 0)

    def heal(self):
        self._control[_KIND] = 0
