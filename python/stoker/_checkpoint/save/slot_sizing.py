"""Estimates how large a state's saves will be after a few steps, so that slots are made early."""

from stoker._checkpoint.state import optimizers
from stoker._checkpoint.state.shards import ShardFinder
from stoker._checkpoint.state.survey import Survey
from stoker._checkpoint.state.tensors import is_dense

from . import tensor_roles
from .layout import RankSet, spread

# The first is for the objects that a survey does not look into. The second is for the framing and
# description of each tensor.
_HEADROOM = 1 << 18
_RECORD_BYTES = 2048


def estimate(survey: Survey, rank: int, world_size: int, shards: ShardFinder) -> tuple[int, int]:
    """The bytes that this rank must stage now, and a guess at them once optimizers have stepped."""
    replicas = tensor_roles.replicas(survey.modules, survey.optimizers) if world_size > 1 else set()
    copies: dict[int, int] = {}
    for optimizer in survey.optimizers:
        if not vars(optimizer).get("state"):
            stepped = map(id, optimizers.parameters(optimizer))
            copies |= dict.fromkeys(stepped, optimizers.expected_copies(optimizer))

    least, total = 0, survey.value_bytes + _HEADROOM
    everyone = tuple(range(world_size))
    shared: list[tuple[int, RankSet]] = []
    for identity, tensor in survey.tensors.items():
        if is_dense(tensor):
            size, holders = tensor.nbytes, everyone if identity in replicas else (rank,)
        else:
            found = shards.find(tensor, ())
            size, holders = sum(piece.nbytes for _, piece in found.pieces), found.replicas
        least += size // max(1, len(holders))
        # A new optimizer will add tensors of the parameter's size, and a count of steps.
        sizes = [size] * (1 + copies[identity]) + [0] if identity in copies else [size]
        if len(holders) > 1:
            shared += ((each, holders) for each in sizes)
        else:
            total += sum(sizes) + _RECORD_BYTES * len(sizes)
    shared.sort(reverse=True)
    writers = zip(shared, spread(shared), strict=True)
    total += sum(size + _RECORD_BYTES for (size, _), writer in writers if writer == rank)
    return least, total
