"""The figures as Markdown, and the machine that they come from."""

from __future__ import annotations

import os
import platform
import re
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from harness.figures import Figure
from harness.rows import Unit

LIBRARIES = (
    "numpy",
    "torch",
    "jax",
    "mlx",
    "dask",
    "llvmlite",
    "autograd",
    "keras",
    "transformers",
    "onnxruntime",
)
SCALES = {
    "seconds": [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "bytes": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")],
}


def amount(value: float, unit: Unit) -> str:
    rounded = float(f"{value:.3g}")
    scale, name = next((s for s in SCALES[unit] if rounded >= s[0]), SCALES[unit][-1])
    return f"{rounded / scale:.3g} {name}"


def table(figures: Sequence[Figure]) -> str:
    lines = [
        "| Work | Ours on | Peer | Ours | Theirs | Bound | Ratio | Quartiles | Limit |",
        "|---|---|---|--:|--:|--:|--:|--:|---|",
    ]
    previous = None
    for f in figures:
        cells = (
            f.title if f.title != previous else "",
            f.ours,
            f.peer,
            amount(f.our_cost, f.unit),
            amount(f.peer_cost, f.unit),
            amount(f.bound, f.unit) if f.bound and f.title != previous else "",
            f"{f.ratio:.2f}",
            "{:.2f}-{:.2f}".format(*f.quartiles),
            "" if f.limit is None else f"{f.limit:g}, {'**missed**' if f.missed else 'met'}",
        )
        lines.append(f"| {' | '.join(cells)} |")
        previous = f.title
    return "\n".join(lines)


def verdict(figures: Sequence[Figure]) -> str:
    limited = sum(f.limit is not None for f in figures)
    misses = [
        f"- Missed: {f.row} on {f.ours} is {f.ratio:.3g} x {f.peer}, and the limit is {f.limit:g}."
        for f in figures
        if f.missed
    ]
    return "\n".join([f"Limits met: {limited - len(misses)} of {limited}.", *misses])


def geometric_means(figures: Sequence[Figure], prefix: str, limit: float) -> list[str]:
    """For the rows whose names start with `prefix`, a line for each of our sides."""
    lines, chosen = [], [f for f in figures if f.row.startswith(prefix)]
    for side in dict.fromkeys(f.ours for f in chosen):
        ratios = [f.ratio for f in chosen if f.ours == side]
        mean = statistics.geometric_mean(ratios)
        outcome = f"the limit of {limit:g} is {'**missed**' if mean > limit else 'met'}"
        lines.append(
            f"The geometric mean of {len(ratios)} {prefix} rows on {side} is {mean:.2f}: {outcome}."
        )
    return lines


def machine() -> str:
    """The processor, any limits on threads, and the versions of the libraries."""
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    facts = [f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"]
    facts += [f"{name}={n}" for name, n in os.environ.items() if name.endswith("_NUM_THREADS")]
    facts.append(f"Python {platform.python_version()}")
    for name in LIBRARIES:
        facts += [f"{name} {found.version}" for found in metadata.distributions(name=name)][:1]
    return ", ".join(facts)
