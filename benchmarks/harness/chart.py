"""The ratios that have a limit, as a chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib import figure, ticker

from harness.figures import Figure

MET, MISSED, INK = "#0072b2", "#d55e00", "#333333"


def draw(figures: Sequence[Figure], path: Path) -> None:
    """A line for each limit: the median ratio, its quartiles, and the limit, on a log scale."""
    shown = [f for f in figures if f.limit is not None] or figures
    # Text stays text, and ids are fixed, so that the file is small and its diffs are too.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        chart = figure.Figure(figsize=(8, 1 + 0.2 * len(shown)), layout="constrained")
        axes = chart.add_subplot(xscale="log", xlabel="Ours over the peer's (lower is better)")
        axes.axvline(1, color="#999999", linewidth=0.8)
        for label, colour, missed in ("limit met", MET, False), ("limit missed", MISSED, True):
            if lines := {y: f for y, f in enumerate(shown) if f.missed == missed}:
                low, high = zip(*(f.quartiles for f in lines.values()), strict=True)
                axes.hlines(list(lines), low, high, colour)
                ratios = [f.ratio for f in lines.values()]
                axes.plot(ratios, list(lines), "o", color=colour, markersize=4, label=label)
        limits = {y: f.limit for y, f in enumerate(shown) if f.limit is not None}
        axes.plot(list(limits.values()), list(limits), "|", color=INK, markersize=9, label="limit")
        axes.set_yticks(range(len(shown)), [f"{f.row} on {f.ours} / {f.peer}" for f in shown])
        axes.set_ylim(len(shown) - 0.4, -0.6)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.grid(color="#eeeeee")
        axes.set_axisbelow(True)
        axes.spines[:].set_visible(False)
        chart.legend(loc="outside upper right", ncols=3, frameon=False)
        chart.savefig(path, metadata={"Date": None})
