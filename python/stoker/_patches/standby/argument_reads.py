"""Calls back when a library reads `sys.argv` as a standby imports it.

`python -m`, a child of `multiprocessing` and some scripts set the arguments only after the point
where a standby waits. Python has no hook for a read, so the attribute is taken away for a while.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from stoker._patches.patch import Patch

PATCH = Patch(__name__, tested_with="Python 3.11", without_it="keeps no standby", quiet=True)


@contextlib.contextmanager
def withholding_arguments(on_read: Callable[[], NoReturn]) -> Iterator[None]:
    def find_missing(name: str) -> NoReturn:
        if name == "argv":
            on_read()
        raise AttributeError(f"module 'sys' has no attribute {name!r}")

    attributes = vars(sys)
    arguments = attributes.pop("argv")
    attributes["__getattr__"] = find_missing
    try:
        yield
    finally:
        del attributes["__getattr__"]
        attributes.setdefault("argv", arguments)
