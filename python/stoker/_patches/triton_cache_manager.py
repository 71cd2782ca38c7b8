"""Puts Stoker behind Triton's cache folder, unless the user has a manager of their own.

Setting `TRITON_CACHE_MANAGER` would do the same, but would also reach child processes whose Python
lacks Stoker. `_compile/triton_files.py` does the work.
"""

import os
from typing import Any

from stoker._patches.patch import Patch

PATCH = Patch(
    __name__,
    tested_with="Triton 3.8",
    without_it="does not share Triton's launchers and autotuning results",
)


@PATCH.installer("triton")
def install(triton: Any) -> None:
    from stoker._compile.triton_files import SharedFiles

    if "TRITON_CACHE_MANAGER" not in os.environ and triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = SharedFiles
