"""Shows a storage writer the arguments of `dcp.async_save` before DCP has begun to plan.

DCP gives a writer the path, the planner and the group only on its own thread, and its items only
after its collectives. To copy before those, the writer reads the arguments from the stack.
"""

import inspect
from typing import Any

from stoker._patches.patch import Mismatch, Patch

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="has `dcp.async_save` wait for DCP's planning before the copy",
    minor=True,
)

_MODULE = "torch.distributed.checkpoint.state_dict_saver"
_NAMES = (
    "checkpoint_id",
    "storage_writer",
    "planner",
    "process_group",
    "async_checkpointer_type",
    "no_dist",
    "use_collectives",
)


@PATCH.installer(_MODULE)
def check(module: Any) -> None:
    if not set(_NAMES) <= inspect.signature(module.async_save).parameters.keys():
        raise Mismatch("async_save takes other parameters")


def of_async_save() -> dict[str, Any] | None:
    """Returns the arguments of the `async_save` that this thread is in, if it is in one."""
    frame = inspect.currentframe() if PATCH.is_on() else None
    while frame is not None:
        if frame.f_code.co_name == "async_save" and frame.f_globals["__name__"] == _MODULE:
            return {name: frame.f_locals[name] for name in _NAMES}
        frame = frame.f_back
    return None
