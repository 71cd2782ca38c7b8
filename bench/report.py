"""Compares the benchmarks' samples with their targets, and formats the results as Markdown."""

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
    """What a part of a benchmark found: a table of its samples, and its rows of the summary."""

    details: str
    checks: list[Check]


def count(text: str) -> int:
    """The type of an option that says how many times to do something."""
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def interleaved(contenders: Sequence[_T], rounds: int) -> Iterator[_T]:
    """Yields each contender once a round. The order rotates, so that none is always first."""
    for number in range(rounds):
        first = number % len(contenders)
        yield from (*contenders[first:], *contenders[:first])


def duration(seconds: float) -> str:
    if seconds < 1e-4:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds:.3f} s"


def spread(samples: Sequence[float]) -> str:
    return f"{statistics.median(samples):.3f} ({min(samples):.3f} to {max(samples):.3f})"


def at_most(
    what: str, ours: Sequence[float], peer: str, theirs: Sequence[float], limit: float | None
) -> Check:
    """Checks that our median time is at most `limit` times the peer's. None sets no target."""
    mine, other = statistics.median(ours), statistics.median(theirs)
    check = Check(
        what, duration(mine), f"{duration(other)}, {peer}", f"{mine / other:#.3g}x as long"
    )
    if limit is None:
        return check
    return check._replace(target=f"at most {limit:g}", holds=mine <= limit * other)


def faster(
    what: str, ours: Sequence[float], peer: str, theirs: Sequence[float], least: float | None
) -> Check:
    """Checks that we are at least `least` times as fast as the peer. None sets no target."""
    mine, other = statistics.median(ours), statistics.median(theirs)
    check = Check(
        what, duration(mine), f"{duration(other)}, {peer}", f"{other / mine:.3g}x as fast"
    )
    if least is None:
        return check
    return check._replace(target=f"at least {least:g}x", holds=other >= least * mine)


def under(what: str, figure: float, limit: float, unit: str) -> Check:
    return Check(what, "", "", f"{figure:.3g} {unit}", f"under {limit:g}", figure < limit)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def marked(figure: str, holds: bool | None) -> str:
    """Returns the figure, in bold if it misses its target."""
    return f"**{figure}**" if holds is False else figure


def summary(checks: Iterable[Check]) -> str:
    return table(
        ["", "Stoker", "Compared with", "Result", "Target"],
        [[*check[:3], marked(check.ratio, check.holds), check.target] for check in checks],
    )
