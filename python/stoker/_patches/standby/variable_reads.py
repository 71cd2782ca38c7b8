"""Notes which environment variables a standby's libraries read as they are imported.

A standby cannot be used if one of those has changed since. Python has no hook for this, so
`os.environ` is given a subclass while the standby warms up.
"""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from stoker._patches.patch import Patch

PATCH = Patch(__name__, tested_with="Python 3.11", without_it="keeps no standby", quiet=True)


@contextlib.contextmanager
def noting_reads(note: Callable[[bytes], None]) -> Iterator[None]:
    plain: Any = type(os.environ)
    # A copy, as for a child process, lists the names and then reads each. That tells nothing.
    being_copied: collections.deque[object] = collections.deque()

    class Noting(plain):  # type: ignore[misc]
        def __iter__(self) -> Iterator[object]:
            names = list(super().__iter__())
            being_copied.clear()
            being_copied.extend(names)
            return iter(names)

        def __getitem__(self, name: Any) -> Any:
            if not (being_copied and being_copied.popleft() == name):
                being_copied.clear()
                note(os.fsencode(name))
            return super().__getitem__(name)

    os.environ.__class__ = os.environb.__class__ = Noting
    try:
        yield
    finally:
        os.environ.__class__ = os.environb.__class__ = plain
