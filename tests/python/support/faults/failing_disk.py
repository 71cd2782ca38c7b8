"""Makes reads or writes beneath one folder fail, in the processes that preload a small library."""

import mmap
import os
import subprocess
from pathlib import Path

FOREVER = 1 << 30
_KINDS = {"read": 1, "write": 2, "hold": 3}
_KIND, _SPARED, _FAILED, _STRUCK, _GIVER = range(5)


def build_library(folder):
    library = folder / "failing_disk.so"
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def environment(library, root, orders):
    """For a process whose files beneath `root` are to obey `FailingDisk(orders)`."""
    orders.write_bytes(bytes(20))
    return {
        "LD_PRELOAD": str(library),
        "FAILING_DISK_ROOT": str(root),
        "FAILING_DISK_ORDERS": str(orders),
    }


class FailingDisk:
    def __init__(self, orders):
        with open(orders, "r+b") as file:
            self._orders = memoryview(mmap.mmap(file.fileno(), 0)).cast("i")
        self._orders[_GIVER] = os.getpid()

    @property
    def struck(self):
        """How many calls have failed or been held since the last order."""
        return self._orders[_STRUCK]

    def fail(self, kind, spared, failed):
        """Of the next calls that "read" or "write", `spared` succeed and then `failed` fail."""
        self._orders[_SPARED], self._orders[_FAILED], self._orders[_STRUCK] = spared, failed, 0
        self._orders[_KIND] = _KINDS[kind]

    def hold_data(self):
        """Stalls whoever writes a step's data file."""
        self.fail("hold", 0, 0)

    def heal(self):
        self._orders[_KIND] = 0
