"""Opens a step that the client library has chosen for a restore to try."""

from stoker import Unsupported
from stoker._checkpoint.ranks import Ranks
from stoker._checkpoint.restore.tree import Source
from stoker._native import checkpoint as native

from .merging import PerRank
from .snapshot import SnapshotSource
from .stock import StockSource


def open_step(step: native.Step, ranks: Ranks, per_rank: PerRank) -> Source:
    if step.status != "foreign":
        return SnapshotSource(step, ranks.rank, ranks.size, per_rank)
    if step.path.startswith("s3://"):
        raise Unsupported(f"{step.path} was written by stock DCP; copy it to a directory first")
    return StockSource(step.path)
