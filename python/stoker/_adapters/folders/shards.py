"""A Distributed Checkpoint that is one part of a folder, as FSDP's weights are."""

from typing import Any, NamedTuple

from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

from stoker._adapters.dcp_direct import Declined, Request, StagedPart, stage_directly
from stoker._adapters.dcp_groups import groups

from .commit import SECONDS_FOR_OTHER_RANKS


class StagedShards(NamedTuple):
    part: StagedPart

    def wait(self) -> None:
        try:
            self.part.wait()
        except Exception:
            groups.retract(self.part.assignment)
            raise


def stage(state_dict: dict[str, Any], path: str) -> StagedShards | None:
    """Every rank calls this. It returns None on all of them if any cannot plan the save."""
    request = Request(path, state_dict, DefaultSavePlanner(), overwrite=True)
    try:
        part = stage_directly(lambda: request, None, SECONDS_FOR_OTHER_RANKS)
    except Declined:
        return None
    # The optimizer's shards follow at once. In a new attempt they would wait for these.
    groups.confirm(part.assignment)
    return StagedShards(part)
