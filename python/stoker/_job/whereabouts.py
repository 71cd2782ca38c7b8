"""Tells from a thread's Python stack what it may be waiting for.

services/cli/supervisor/signs_of_life.cpp decides what each place means for a hang.
"""

import os
import re
import sys
from types import FrameType

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_STOKER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# A thread that stands still in one of these files waits for its peers or its device.
_COLLECTIVE = re.compile(
    r"/torch/(distributed/(distributed_c10d|_functional_collectives|fsdp/|pipelining/|tensor/"
    r"|algorithms/|utils)|nn/parallel/distributed|cuda/|xpu/|accelerator/)"
)


def place_of(thread: int) -> str:
    """Returns "collective", "backward", "loader", "stoker", "timed wait", "debugger" or "own"."""
    stack: list[FrameType] = []
    frame = sys._current_frames().get(thread)
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    files = [frame.f_code.co_filename for frame in stack]
    if _STANDARD_LIBRARY + "bdb.py" in files or _STANDARD_LIBRARY + "pdb.py" in files:
        return "debugger"
    at = next((at for at, file in enumerate(files) if not _is_standard(file)), None)
    if at is None:
        return "own"
    if _COLLECTIVE.search(files[at]):
        return "collective"
    if "/torch/autograd/" in files[at]:
        return "backward"
    # The loaders of PyTorch and of torchdata both wait for their workers in a method of this name.
    if stack[at].f_code.co_name == "_try_get_data":
        return "loader"
    if files[at].startswith(_STOKER):
        return "stoker"
    # The waits of threads, queues, processes and asyncio all end in one of these two files.
    if os.path.basename(files[0]) in ("threading.py", "selectors.py") and at > 0:
        timeout = stack[0].f_locals.get("timeout")
        if isinstance(timeout, int | float) and timeout > 0:
            return "timed wait"
    return "own"


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
