"""Opens a step that the client library has chosen for a restore to try."""

import contextlib
from collections.abc import Callable

from stoker import Unsupported
from stoker._checkpoint.ranks import Ranks
from stoker._checkpoint.restore.tree import Source
from stoker._checkpoint.state.pickling import Trust
from stoker._native import checkpoint as native

from .merging import PerRank
from .snapshot import Merged, SnapshotSource
from .stock import StockSource


def merge_once(
    step: native.Step, ranks: Ranks, per_rank: PerRank, make_trust: Callable[[], Trust]
) -> Merged | None:
    """If another number of ranks saved the step, rank 0 joins their trees for the whole job.

    This is a collective.
    """
    if step.status == "foreign" or ranks.size in (1, step.world_size):
        return None

    def merge() -> Merged | None:
        if ranks.rank != 0:
            return None
        with contextlib.closing(SnapshotSource(step, 0, ranks.size, per_rank)) as source:
            return source.merge(make_trust())

    return ranks.broadcast(ranks.together(merge))


def open_step(step: native.Step, ranks: Ranks, per_rank: PerRank, merged: Merged | None) -> Source:
    if step.status != "foreign":
        return SnapshotSource(step, ranks.rank, ranks.size, per_rank, merged)
    if step.path.startswith("s3://"):
        raise Unsupported(f"{step.path} was written by stock DCP; copy it to a directory first")
    return StockSource(step.path)
