"""Stages a DCP checkpoint without DCP's planning, whose collectives take seconds on many ranks.

For the default planner, all that the ranks must settle before the copy is their attempt, and which
of them writes each item that several have. They do that through the job's store. The stagers check
the rest when they commit.
"""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.stateful import Stateful

import stoker
from stoker._checkpoint import signals
from stoker._checkpoint.meeting import Meeting
from stoker._checkpoint.ranks import describe_error, world
from stoker._native import checkpoint as native
from stoker._patches import dcp_future

from .dcp_groups import Assignment, groups
from .dcp_parts import check_is_new, check_timeout, stage_part
from .paths import AnyPath, local

# A signal handler that raised would cancel the save, so handlers wait this long for the ranks.
_SECONDS_BEFORE_HANDLERS = 2.0


class Request(NamedTuple):
    """What one rank is to save. `planner` must be one that nothing else uses."""

    path: str
    state_dict: dict[str, Any]
    planner: DefaultSavePlanner
    overwrite: bool


class StagedPart(NamedTuple):
    """One rank's part of a save, or the error that kept it from being staged."""

    assignment: Assignment | None
    save: native.Save | Exception

    def wait(self) -> None:
        """Returns once the whole checkpoint is durable, or raises why it is not."""
        save = self.save
        if failure := save if isinstance(save, Exception) else signals.outcome_of(save, None):
            raise failure


class Declined(Exception):
    """A rank could not plan the save, so no rank has staged anything. Its cause says why."""


class _Offer(NamedTuple):
    process_id: str
    # Each item's key and offsets, as text, which costs rank 0 far less to compare than tuples do.
    names: list[str]
    sizes: list[int]


def stage_directly(request: Callable[[], Request], group: Any, timeout: float) -> StagedPart:
    """Every rank of `group` calls this. If `request` raises on any, all raise `Declined`."""
    rank, size = world() if group is None else (dist.get_rank(group), dist.get_world_size(group))
    offer: _Offer | tuple[str, str]
    try:
        path, state_dict, planner, overwrite = request()
        if not overwrite:
            check_is_new(path)
        planner.set_up_planner(state_dict, is_coordinator=rank == 0)
        plan = planner.create_local_plan()
        names = [f"{item.index.fqn} {list(item.index.offset or ())}" for item in plan.items]
        sizes = [item.tensor_storage_size() or 1 for item in plan.items]
        offer = _Offer(groups.process_id, names, sizes)
    except Exception as error:
        offer = describe_error(error)

    def assign(offers: list[Any]) -> Any:
        for other, each in enumerate(offers):
            if not isinstance(each, _Offer):
                return getattr(stoker, each[0])(f"on rank {other}: " * (size > 1) + each[1])
        # A plain tuple, since unpickling an `Assignment` has an effect.
        first = groups.assign([each.process_id for each in offers])[0]
        return first and tuple(first), _share_out(offers, planner.dedup_save_to_lowest_rank)

    with signals.Hold() as hold:

        def let_handlers_run(waited: float) -> None:
            if waited > _SECONDS_BEFORE_HANDLERS:
                hold.run_handlers()

        if size == 1:
            decision = assign([offer])
        else:
            meeting = Meeting(_meeting_name(group), rank, size, timeout, let_handlers_run)
            decision = meeting.decide(offer, assign)
        if isinstance(decision, Exception):
            raise Declined from decision
        attempt, shares = decision
        assignment = Assignment(*attempt)._replace(rank=rank) if attempt else None
        own = [item for item, is_own in zip(plan.items, shares[rank], strict=True) if is_own]
        try:
            writer = groups.writer(assignment, timeout)
            save = stage_part(hold, writer, path, dataclasses.replace(plan, items=own), planner)
        except Exception as error:
            return StagedPart(assignment, error)
    return StagedPart(assignment, save)


def _meeting_name(group: Any) -> str:
    if group is None:
        return "async_save"
    members = repr(dist.get_process_group_ranks(group)).encode()
    return f"async_save/{hashlib.sha256(members).hexdigest()[:16]}"


def _share_out(offers: list[_Offer], to_lowest_rank: bool) -> list[bytearray]:
    """Gives each item to one of the ranks that have it, and flags each rank's own items."""
    counts = collections.Counter(name for offer in offers for name in offer.names)
    shares = [bytearray(counts[name] == 1 for name in offer.names) for offer in offers]
    loads = [sum(itertools.compress(o.sizes, own)) for o, own in zip(offers, shares, strict=True)]
    holders = collections.defaultdict(list)
    for rank, offer in enumerate(offers):
        for position, name in enumerate(offer.names):
            if not shares[rank][position]:
                holders[name].append((rank, position, offer.sizes[position]))
    for copies in holders.values():
        rank, position, size = (
            copies[0] if to_lowest_rank else min(copies, key=lambda c: loads[c[0]])
        )
        shares[rank][position] = True
        loads[rank] += size
    return shares


def async_save(
    state_dict: Mapping[str, Any],
    path: AnyPath,
    *,
    process_group: Any = None,
    overwrite: bool = True,
    timeout: float = 600.0,
) -> futures.Future[None]:
    """Saves what `dcp.async_save` would with the default planner, and uses no collective.

    So it needs no gloo group. It returns once this rank's part survives the process, and its future
    ends once the checkpoint is durable. A state that cannot be planned raises on every rank.

    Args:
        process_group: The ranks that save together, which by default are all.
        overwrite: With False, a checkpoint that exists is an error.
        timeout: Seconds that a written part waits for the other ranks' before the save fails.
    """
    check_timeout(timeout)

    def request() -> Request:
        state = {k: v.state_dict() if isinstance(v, Stateful) else v for k, v in state_dict.items()}
        return Request(local(path), state, DefaultSavePlanner(), overwrite)

    futures.wait(groups.last_direct_save)
    try:
        part = stage_directly(request, process_group, timeout)
    except Declined as declined:
        raise declined.__cause__ or declined from None

    def finish() -> None:
        dcp_future.watch()
        part.wait()
        groups.confirm(part.assignment)

    thread = futures.ThreadPoolExecutor(1, "stoker-dcp")
    groups.last_direct_save = [thread.submit(finish)]
    thread.shutdown(wait=False)
    return groups.last_direct_save[0]
