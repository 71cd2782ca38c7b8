"""Formats the benchmarks' results as Markdown, and compares them with their targets.

The tables are for the manual. The targets are for contributors, and go to standard error.
"""

import statistics
import sys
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


def in_words(mine: float, other: float, less: str = "faster", more: str = "slower") -> str:
    """Compares our cost with another, as in "3% slower" or "4.2 times faster"."""
    if min(mine, other) <= 0:  # A difference of two timings can come out so.
        return "too small to compare"
    word, factor = (less, other / mine) if mine < other else (more, mine / other)
    if factor < 1.005:
        return "the same"
    if factor < 1.5:
        return f"{factor - 1:.0%} {word}"
    return f"{factor:.{1 if factor < 20 else 0}f} times {word}"


def _compared(what: str, mine: float, peer: str, other: float) -> Check:
    return Check(what, duration(mine), f"{duration(other)}, {peer}", in_words(mine, other))


def at_most(
    what: str, ours: Sequence[float], peer: str, theirs: Sequence[float], limit: float | None
) -> Check:
    """Checks that our median time is at most `limit` times the peer's. None sets no target."""
    mine, other = statistics.median(ours), statistics.median(theirs)
    check = _compared(what, mine, peer, other)
    if limit is None:
        return check
    return check._replace(target=f"at most {limit:g} times as long", holds=mine <= limit * other)


def faster(
    what: str, ours: Sequence[float], peer: str, theirs: Sequence[float], least: float | None
) -> Check:
    """Checks that we are at least `least` times as fast as the peer. None sets no target."""
    mine, other = statistics.median(ours), statistics.median(theirs)
    check = _compared(what, mine, peer, other)
    if least is None:
        return check
    return check._replace(target=f"at least {least:g} times faster", holds=other >= least * mine)


def under(what: str, figure: float, limit: float, unit: str) -> Check:
    return Check(what, "", "", f"{figure:.3g} {unit}", f"under {limit:g}", figure < limit)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def judged(check: Check) -> str:
    """Returns the check's result, and says on standard error whether it meets its target."""
    if check.holds is not None:
        verdict = "met" if check.holds else "MISSED"
        print(f"{verdict}: {check.what}: {check.ratio}; target: {check.target}", file=sys.stderr)
    return check.ratio


def summary(checks: Iterable[Check]) -> str:
    return table(
        ["", "Stoker", "Compared with", "Result"], [[*check[:3], judged(check)] for check in checks]
    )
