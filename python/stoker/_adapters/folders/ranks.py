"""The ranks that save or load a folder together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from stoker import Error

_T = TypeVar("_T")


class Ranks:
    """Either this process alone, or every rank of the default group, which all make each call.

    A *leader* looks after a folder for itself and for the ranks that follow it, up to the next
    leader. There is one in all, or one on each node if nodes save to their own disks.
    """

    def __init__(self, *, together: bool = False, is_leader: bool = True) -> None:
        self.size = dist.get_world_size() if together and dist.is_initialized() else 1
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.is_leader = is_leader
        # These ranks share this one's folder. It is known once there has been an exchange.
        self.sharing = range(1)

    def exchange(self, action: Callable[[], _T]) -> list[_T]:
        """Runs `action` on every rank, and returns all their results.

        If it raises on one rank, it raises on all, so that none is left waiting in a collective.
        """
        if self.size == 1:
            return [action()]
        try:
            own: Any = action()
        except (Error, OSError) as error:
            own = error
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, (self.is_leader, own))
        leaders = [rank for rank, (is_leader, _) in enumerate(gathered) if is_leader]
        self.sharing = range(
            max((rank for rank in leaders if rank <= self.rank), default=0),
            min((rank for rank in leaders if rank > self.rank), default=self.size),
        )
        for _, outcome in gathered:
            if isinstance(outcome, Exception):
                raise outcome
        return [outcome for _, outcome in gathered]

    def on_leaders(self, action: Callable[[], _T]) -> _T:
        """Runs `action` on the leaders, and returns the first one's result to every rank."""
        results = self.exchange(lambda: [action()] if self.is_leader else [])
        return next(result[0] for result in results if result)
