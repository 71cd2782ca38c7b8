"""Where the daemons and the `stoker` command that belong to this package are."""

import os
from pathlib import Path


def directory() -> bytes:
    """Returns the `bin` folder of the prefix that holds this package. Empty means: search PATH."""
    for prefix in Path(__file__).parents:
        if (prefix / "bin" / "stoker-cache").is_file():
            return os.fsencode(prefix / "bin")
    return b""
