"""Restores a state from one step: opens it, matches it, reads its tensors and applies the rest."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stoker import InvalidArgument
from stoker._checkpoint.ranks import Ranks
from stoker._checkpoint.state.changes import read_back_warning
from stoker._checkpoint.state.origins import Origins
from stoker._checkpoint.state.pickling import Trust
from stoker._native import checkpoint as native

from .matcher import Matcher
from .sources import opening
from .sources.merging import PerRank
from .tree import Source


class Options(NamedTuple):
    """The arguments of `Checkpointer.restore` that say how a step is to be read."""

    weights_only: bool = True
    per_rank: PerRank = None
    cast: bool = False
    partial: bool = False


class Outcome(NamedTuple):
    restored_from: str | None
    missing: list[str]
    warnings: tuple[str, ...] = ()


def restore_step(
    step: native.Step,
    state: Any,
    origins: Origins,
    options: Options,
    ranks: Ranks,
    before_overwriting: Callable[[], None],
) -> Outcome:
    """Every rank calls this for the same step. If a stage fails on one rank, it raises on all."""

    def make_trust() -> Trust:
        trust = Trust(options.weights_only)
        trust.vouch(state)
        return trust

    merged = opening.merge_once(step, ranks, options.per_rank, make_trust)
    with contextlib.ExitStack() as cleanup:

        def open_and_match() -> Restoration:
            source = opening.open_step(step, ranks, options.per_rank, merged)
            cleanup.callback(source.close)
            restoration = Restoration(source, state, origins, options)
            cleanup.callback(restoration.close)
            restoration.match(step.path)
            return restoration

        restoration = ranks.together(open_and_match)
        if options.partial or options.per_rank == "skip":
            # If this step turned out to be damaged half way, the next one that is tried might not
            # overwrite all that this one had.
            ranks.together(restoration.verify)
        before_overwriting()
        ranks.together(restoration.read)
        ranks.together(restoration.apply)
        return restoration.outcome()


class Restoration:
    """The stages of a restore on one rank, in the order in which they are called."""

    def __init__(self, source: Source, state: Any, origins: Origins, options: Options) -> None:
        self._matcher = Matcher(
            source,
            state,
            origins,
            weights_only=options.weights_only,
            cast=options.cast,
            partial=options.partial,
        )

    def match(self, name: str) -> None:
        """Raises with every way in which the checkpoint `name` does not fit. Changes nothing."""
        self._build = self._matcher.match_state()
        if problems := self._matcher.problems:
            if all(each.endswith(": in the checkpoint, but not in the state") for each in problems):
                problems[-1] += "; to leave out what the state lacks, pass partial=True"
            raise InvalidArgument(
                f"{name} does not fit the state, so nothing was restored:\n  "
                + "\n  ".join(problems)
            )

    def verify(self) -> None:
        """Checks the checksums of what is bound for the state's own tensors. Changes nothing."""
        self._matcher.destinations.check()

    def read(self) -> None:
        """Overwrites the state's tensors, and reads the others into new memory."""
        self._matcher.destinations.read()

    def apply(self) -> None:
        """Changes the containers, and hands each object with loading code its state dict."""
        with torch.no_grad():
            self._build()
            for build in self._matcher.last:
                build()

    def outcome(self) -> Outcome:
        guessed = self._matcher.policy.guessed
        warnings = (read_back_warning(guessed),) if guessed else ()
        return Outcome(self._matcher.source.origin, self._matcher.missing, warnings)

    def close(self) -> None:
        """Lets go of the state's values at once.

        The matcher and its builds refer to each other. Until a garbage collection, the next saves
        would take the values that they hold for ones that the run still uses.
        """
        vars(self._matcher).clear()
