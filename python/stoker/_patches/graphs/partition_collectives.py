"""Keeps ranks that partition a graph together from deadlocking over gloo.

Under the Python dispatcher, a collective holds the GIL while it waits for the lock on gloo's queue.
Gloo's worker holds that lock while it waits for the GIL, to free the tensors of the collective
before. The fault is PyTorch's, but Stoker makes it likelier: such ranks skip the autograd cache,
and so make these collectives at every start.
"""

from typing import Any

from stoker._patches.patch import Patch

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="cannot keep `_sync_decision_cross_ranks` from deadlocking over gloo",
)


@PATCH.installer("torch._functorch.partitioners")
def install(partitioners: Any) -> None:
    from torch._dispatch.python import no_python_dispatcher

    agree = partitioners._sync_decision_cross_ranks

    def agree_outside_dispatcher(*arguments: Any, **named: Any) -> Any:
        with no_python_dispatcher():
            return agree(*arguments, **named)

    partitioners._sync_decision_cross_ranks = agree_outside_dispatcher
