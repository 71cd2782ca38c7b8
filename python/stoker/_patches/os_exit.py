"""Lets a failed save fail a forked child of `multiprocessing`.

Such a child ends by calling `os._exit`, which runs no exit handler, and so nothing else could turn
its status of 0 into 1.
"""

import os

from stoker._patches.patch import Patch

# It has no installer, since `os._exit` is a documented function that there is no need to check.
PATCH = Patch(
    __name__,
    tested_with="Python 3.11",
    without_it="cannot fail a child of multiprocessing whose save failed",
)


def turn_success_into_failure() -> None:
    leave = os._exit
    os._exit = lambda status: leave(status or 1)
