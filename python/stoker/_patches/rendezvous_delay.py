"""Spares a torchrun of one node the random wait before its rendezvous.

The wait, of up to 0.3 s, keeps many nodes from reaching the store at once. It would be paid at
every restart.
"""

from collections.abc import Callable
from typing import Any

from stoker._patches.patch import Patch, expect, replaced

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="restarts torchrun up to 0.3 s later",
    minor=True,
)


@PATCH.installer("torch.distributed.elastic.rendezvous.dynamic_rendezvous")
def install(module: Any) -> None:
    handler = module.DynamicRendezvousHandler
    meet: Callable[[Any], Any] = expect(handler.next_rendezvous, "self")
    delay = expect(module._delay, "seconds")

    def delay_unless_random(seconds: float | tuple[float, float]) -> None:
        if not isinstance(seconds, tuple):
            delay(seconds)

    def next_rendezvous(self: Any) -> Any:
        with replaced(
            module, "_delay", delay_unless_random if self.settings.max_nodes == 1 else delay
        ):
            return meet(self)

    handler.next_rendezvous = next_rendezvous
