"""Has `os.getppid` in a promoted standby give its launcher, as it would in a new process.

The standby's real parent is `stoker run`.
"""

import os

from stoker._patches.patch import Patch

PATCH = Patch(__name__, tested_with="Python 3.11", without_it="keeps no standby", quiet=True)


def adopt_parent(launcher: int) -> None:
    real, own = os.getppid, os.getpid()

    def getppid() -> int:
        is_adopted = os.getpid() == own and os.path.exists(f"/proc/{launcher}")
        return launcher if is_adopted else real()

    if launcher != real():
        os.getppid = getppid
