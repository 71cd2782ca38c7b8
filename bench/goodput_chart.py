"""Draws time lost as one stacked bar for each contender."""

from pathlib import Path

import matplotlib as mpl
from goodput_accounting import CAUSES
from matplotlib.figure import Figure

COLOURS = ["#999999", "#e69f00", "#0072b2", "#56b4e9", "#009e73"]


def draw(losses: dict[str, dict[str, float]], title: str, target: Path) -> None:
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    edges = [0.0] * len(losses)
    for cause, colour in zip(CAUSES, COLOURS, strict=True):
        widths = [lost[cause] for lost in losses.values()]
        bars = axes.barh(list(losses), widths, left=edges, color=colour, label=cause, height=0.6)
        edges = [edge + width for edge, width in zip(edges, widths, strict=True)]
    axes.bar_label(bars, [f"{edge:.0f} s" for edge in edges], padding=4)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.1 * max(edges))
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=len(CAUSES), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stoker"}):
        figure.savefig(target, metadata={"Date": None})
