"""Samples, targets, and their Markdown."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")


class Check(NamedTuple):
    """One row of the summary. `holds` is None for a figure that has no target."""

    what: str
    figure: str
    peer: str
    ratio: str
    target: str = ""
    holds: bool | None = None


class Section(NamedTuple):
    details: str
    checks: list[Check]


def interleaved(contenders: Sequence[_T], rounds: int) -> Iterator[_T]:
    """Every contender once a round, and each round starts with another."""
    for number in range(rounds):
        first = number % len(contenders)
        yield from (*contenders[first:], *contenders[:first])


def spread(samples: Sequence[float]) -> str:
    return f"{statistics.median(samples):.3f} ({min(samples):.3f} to {max(samples):.3f})"


def at_most(
    what: str, ours: Sequence[float], peer: str, theirs: Sequence[float], limit: float | None
) -> Check:
    mine, other = statistics.median(ours), statistics.median(theirs)
    check = Check(what, f"{mine:.3f} s", f"{other:.3f} s, {peer}", f"{mine / other:.2f} of it")
    if limit is None:
        return check
    return check._replace(target=f"at most {limit:g}", holds=mine <= limit * other)


def faster(
    what: str, ours: Sequence[float], peer: str, theirs: Sequence[float], least: float | None
) -> Check:
    mine, other = statistics.median(ours), statistics.median(theirs)
    check = Check(what, f"{mine:.3f} s", f"{other:.3f} s, {peer}", f"{other / mine:.1f}x faster")
    if least is None:
        return check
    return check._replace(target=f"at least {least:g}x", holds=other >= least * mine)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(checks: Iterable[Check]) -> str:
    verdicts = {True: "yes", False: "**no**", None: ""}
    return table(
        ["", "Stoker", "Compared with", "Ratio", "Target", "Holds"],
        [[*check[:5], verdicts[check.holds]] for check in checks],
    )
